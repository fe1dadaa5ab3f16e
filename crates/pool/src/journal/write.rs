//! Gathers pages into few writes.

use std::io;

use xxhash_rust::xxh3::xxh3_64;
use zerocopy::IntoBytes;

use crate::disk::Disk;
use crate::format::{Commit, Entry, PAGE, Record, Sealed};

/// A record up to this long is one durable write.
const PIECE: usize = 1 << 20;

/// Writes pages of `memory` to the same offsets of the file.
pub fn in_place(
    disk: &mut impl Disk,
    memory: &[u8],
    pages: impl Iterator<Item = u64>,
) -> io::Result<()> {
    let mut pages = pages.peekable();
    while let Some(start) = pages.next() {
        let mut end = start + PAGE;
        while pages.next_if_eq(&end).is_some() {
            end += PAGE;
        }
        disk.write(start, &memory[start as usize..end as usize])?;
    }
    Ok(())
}

/// Writes a record durably. `fetch` gives the page for an offset.
pub fn record<D: Disk>(
    disk: &mut D,
    start: u64,
    salt: u64,
    commit: Commit,
    entries: &[Entry],
    mut fetch: impl FnMut(&D, u64, &mut [u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (pages, checksum) = (entries.len() as u64, xxh3_64(entries.as_bytes()));
    let mut piece = Vec::with_capacity(PIECE.min(Record::len(entries.len()) as usize));
    piece.extend(Sealed::new(Record { commit, pages, checksum }, salt).as_bytes());
    piece.extend(entries.as_bytes());
    piece.resize(Record::head_len(pages) as usize, 0);

    let mut at = start;
    for entry in entries {
        if piece.len() >= PIECE {
            disk.write(at, &piece)?;
            at += piece.len() as u64;
            piece.clear();
        }
        let filled = piece.len();
        piece.resize(filled + PAGE as usize, 0);
        fetch(disk, entry.offset, &mut piece[filled..])?;
    }
    if at == start {
        disk.write_durably(at, &piece)
    } else {
        disk.write(at, &piece).and_then(|()| disk.sync())
    }
}
