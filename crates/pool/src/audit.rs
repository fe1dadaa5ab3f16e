//! Finds pointers that would dangle in the next run. It changes nothing.
//!
//! Memory has no types, so this goes by value: a word dangles if it is an address that a writer
//! had mapped, other than its pinned pools. Each writer leaves its addresses in the pool for that.

use std::ops::Range;

use crate::error::During;
use crate::heap::AUDIT;
use crate::image::Image;
use crate::source::Memory;
use crate::space::ZONE;
use crate::{Kind, Result};

/// The ranges of about twenty runs are kept, newest first.
const RANGES: usize = 96;
/// Mappings closer than this count as one, and each range has this much room to grow.
const NEAR: u64 = 16 << 20;
/// Lower addresses cannot be told from everyday numbers.
const LOWEST: u64 = 1 << 32;

/// A word that looks like a pointer which no later run can follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Dangling {
    /// The offset of its object in the pool.
    pub object: u64,
    /// Its own offset.
    pub offset: u64,
    /// The address that it holds.
    pub value: u64,
}

/// What this process has mapped, in order.
fn mapped(kind: Kind) -> Result<Vec<Range<u64>>> {
    let maps = std::fs::read("/proc/self/maps").during("read /proc/self/maps")?;
    let mut ranges = Vec::<Range<u64>>::new();
    for line in String::from_utf8_lossy(&maps).lines() {
        let mut numbers = line.split(['-', ' ']).map(|it| u64::from_str_radix(it, 16));
        let (Some(Ok(start)), Some(Ok(end))) = (numbers.next(), numbers.next()) else { continue };
        let lasts = kind == Kind::Pinned && ZONE.contains(&start);
        match ranges.last_mut() {
            _ if lasts || !(LOWEST..1 << 56).contains(&start) => {}
            Some(last) if start - last.end < NEAR => last.end = end,
            _ => ranges.push(start..end),
        }
    }
    Ok(ranges)
}

impl Image {
    fn recorded(&self) -> Result<Vec<Range<u64>>> {
        let pairs = self.items::<[u64; 2]>(AUDIT, RANGES as u64)?;
        Ok(pairs.iter().map(|&[start, end]| start..end).filter(|it| !it.is_empty()).collect())
    }

    /// Adds this process's addresses to those in the pool, for audits in other processes, and gives them.
    pub fn record_addresses(&mut self) -> Result<Vec<Range<u64>>> {
        let (old, mut new) = (self.recorded()?, mapped(self.identity().kind())?);
        let all = new.iter().map(|it| it.start..it.end + NEAR).collect();
        let holds =
            |outer: &Range<u64>, it: &Range<u64>| outer.start <= it.start && it.end <= outer.end;
        new.retain(|range| !old.iter().any(|it| holds(it, range)));
        new.iter_mut().for_each(|it| *it = it.start - NEAR..it.end + NEAR);
        if !new.is_empty() {
            let kept = old.iter().filter(|range| !new.iter().any(|it| holds(it, range)));
            let mut ranges = new.iter().chain(kept).map(|range| [range.start, range.end]);
            self.items_mut(AUDIT, RANGES as u64)?.fill_with(|| ranges.next().unwrap_or_default());
        }
        Ok(all)
    }

    /// Visits the words that dangle. With `own`, this process is the writer.
    pub fn audit(&self, own: bool, mut visit: impl FnMut(Dangling)) -> Result<()> {
        let (kind, mut ranges) = (self.identity().kind(), self.recorded()?);
        if own {
            ranges.extend(mapped(kind)?);
        }
        let span = ranges.iter().cloned().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        let (span, symbols) = (span.unwrap_or_default(), self.symbols()?);
        self.for_each_object(|object, words| {
            for (offset, &value) in (object..).step_by(8).zip(words) {
                let is_address =
                    span.contains(&value) && ranges.iter().any(|it| it.contains(&value));
                if is_address && !symbols.iter().any(|symbol| symbol.at == offset) {
                    visit(Dangling { object, offset, value });
                }
            }
        })
    }
}
