//! Going through all the blocks of a heap.

use std::cell::LazyCell;
use std::ops::Range;

use super::{AFTER_FREE, ALIGN, Block, CLASSES, FIRST, HEADER, HEADS, OCCUPIED, PEAK, USED};
use super::{class, end, mark, overwritten};
use crate::Result;
use crate::format::PAGE;
use crate::space::Mapping;

fn for_each_block(memory: &Mapping, mut visit: impl FnMut(Block) -> Result<()>) -> Result<()> {
    let (mut at, end) = (FIRST, end(memory)?);
    while at < end {
        let block = Block::read(memory, at)?;
        visit(block)?;
        at = block.next();
    }
    Ok(())
}

fn for_each_free(memory: &Mapping, of_class: u64, mut visit: impl FnMut(Block)) -> Result<()> {
    let (mut previous, mut at) = (0, memory.word(HEADS + 8 * of_class)?);
    while at != 0 {
        let block = Block::read(memory, at)?;
        // The link back also rules out a circle.
        if !block.is_free() || class(block.size) != of_class || memory.word(at + 8)? != previous {
            return Err(overwritten(at));
        }
        visit(block);
        (previous, at) = (at, memory.word(at)?);
    }
    Ok(())
}

/// Visits what is allocated, in order.
pub fn for_each_object(memory: &Mapping, mut visit: impl FnMut(Range<u64>)) -> Result<()> {
    for_each_block(memory, |block| {
        if !block.is_free() {
            visit(block.payload());
        }
        Ok(())
    })
}

/// Ranges of whole pages, in order, whose contents do not matter.
pub fn free_pages(memory: &Mapping) -> Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut add =
        |start: u64, end: u64| ranges.push(start.next_multiple_of(PAGE)..end - end % PAGE);
    for class in class(PAGE)..CLASSES {
        for_each_free(memory, class, |block| add(block.at + 16, block.next() - 2 * HEADER))?;
    }
    // Beyond the peak, pages must stay zeros.
    add(end(memory)?, memory.word(PEAK)?);
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    Ok(ranges)
}

/// Tells whether an offset lies in an object, by the header before it. Where that is too far to
/// look, the offset is in a large block, and the free ones of those are listed.
pub fn occupancy(memory: &Mapping) -> impl FnMut(u64) -> bool {
    const FARTHEST: u64 = 4 * PAGE;
    let (mut known, free) =
        ((0..0, false), LazyCell::new(|| free_pages(memory).unwrap_or_default()));
    move |offset| {
        if !known.0.contains(&offset) {
            let is_marked = |&at: &u64| {
                at >= FIRST && memory.word(at - HEADER).is_ok_and(|it| it >> 48 == mark(at) >> 48)
            };
            let places = (offset.saturating_sub(FARTHEST) / ALIGN..=offset / ALIGN).rev();
            known = match places
                .map(|it| it * ALIGN)
                .filter(is_marked)
                .find_map(|at| Block::read(memory, at).ok())
            {
                Some(block) if offset < block.next() => (block.at..block.next(), !block.is_free()),
                _ if !(FIRST..end(memory).unwrap_or(0)).contains(&offset) => return false,
                _ => {
                    let is_near = |it: &Range<u64>| (it.start..it.end + PAGE).contains(&offset);
                    (offset..offset + 8, !free.iter().any(is_near))
                }
            };
        }
        known.1
    }
}

/// Verifies every invariant, and counts the objects.
pub fn check(memory: &Mapping) -> Result<u64> {
    let (mut objects, mut used, mut unlisted, mut is_after_free) = (0, 0, 0i64, false);
    for_each_block(memory, |block| {
        let is_sound = (block.flags & AFTER_FREE != 0) == is_after_free
            && !(block.is_free()
                && (is_after_free || memory.word(block.next() - 2 * HEADER)? != block.size));
        is_after_free = block.is_free();
        if is_after_free {
            unlisted += 1;
        } else {
            (objects, used) = (objects + 1, used + block.size);
        }
        is_sound.then_some(()).ok_or_else(|| overwritten(block.at))
    })?;
    for class in 0..CLASSES {
        for_each_free(memory, class, |_| unlisted -= 1)?;
        let is_occupied = memory.word(OCCUPIED + class / 64 * 8)? >> (class % 64) & 1 == 1;
        if is_occupied != (memory.word(HEADS + 8 * class)? != 0) {
            return Err(overwritten(OCCUPIED));
        }
    }
    let adds_up = !is_after_free && unlisted == 0 && used == memory.word(USED)?;
    adds_up.then_some(objects).ok_or_else(|| overwritten(USED))
}
