//! Finds the pages that were written, with no help from the code that wrote them.
//!
//! A write to a private mapping leaves an anonymous copy of the page, which the kernel's page map
//! tells from the file's own. That takes no `userfaultfd`, signal handler or privilege, and sees
//! what system calls write too.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use zerocopy::IntoBytes;

use crate::format::IMAGE;
use crate::space::Mapping;

/// `struct pm_scan_arg` of `linux/fs.h`.
#[derive(Default)]
#[repr(C)]
struct Scan {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

const PAGEMAP_SCAN: rustix::ioctl::Opcode = rustix::ioctl::opcode::read_write::<Scan>(b'f', 16);

/// This process's page map, if it may have it.
pub struct PageMap(Option<File>);

impl PageMap {
    pub fn open() -> Self {
        Self(File::open("/proc/self/pagemap").ok())
    }

    /// Ranges of offsets, in order, outside which the image is as in the file.
    pub fn written(&self, mapping: &Mapping) -> Vec<Range<u64>> {
        let base = mapping.base();
        let whole = base + IMAGE..base + mapping.len();
        let found = self
            .0
            .as_ref()
            .and_then(|map| scan(map, whole.clone()).or_else(|_| read(map, whole.clone())).ok());
        let found = found.unwrap_or_else(|| vec![whole]);
        found.into_iter().map(|range| range.start - base..range.end - base).collect()
    }
}

/// From Linux 6.7. It skips what was never touched, a whole page table at a time.
fn scan(map: &File, addresses: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    const FILE: u64 = 1 << 2;
    const PRESENT: u64 = 1 << 3;
    const SWAPPED: u64 = 1 << 4;
    let (mut found, mut batch, mut start) = (Vec::new(), [[0u64; 3]; 256], addresses.start);
    while start < addresses.end {
        let mut scan = Scan {
            size: size_of::<Scan>() as u64,
            start,
            end: addresses.end,
            vec: batch.as_mut_ptr().expose_provenance() as u64,
            vec_len: batch.len() as u64,
            category_inverted: FILE,
            category_mask: FILE,
            category_anyof_mask: PRESENT | SWAPPED,
            ..Scan::default()
        };
        // SAFETY: the kernel writes to `scan`, and to `batch` within the length that it is told.
        let count = unsafe { libc::ioctl(map.as_raw_fd(), PAGEMAP_SCAN as _, &raw mut scan) };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        batch[..count].iter().for_each(|&[start, end, _]| add(&mut found, start..end));
        start = scan.walk_end;
    }
    Ok(found)
}

/// On any kernel. It reads a word for each page of the pool.
fn read(map: &File, addresses: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    const FILE: u64 = 1 << 61;
    const SWAPPED: u64 = 1 << 62;
    const PRESENT: u64 = 1 << 63;
    let page = rustix::param::page_size() as u64;
    let (mut found, mut batch, end) = (Vec::new(), vec![0u64; 8192], addresses.end / page);
    for first in (addresses.start / page..end).step_by(batch.len()) {
        let count = batch.len().min((end - first) as usize);
        map.read_exact_at(batch[..count].as_mut_bytes(), first * 8)?;
        for (number, &flags) in (first..).zip(&batch[..count]) {
            if flags & (PRESENT | SWAPPED) != 0 && flags & FILE == 0 {
                add(&mut found, number * page..(number + 1) * page);
            }
        }
    }
    Ok(found)
}

fn add(ranges: &mut Vec<Range<u64>>, range: Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end >= range.start => last.end = last.end.max(range.end),
        _ => ranges.push(range),
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn both_ways_find_what_was_written_and_not_what_was_read() {
        let (page, file) = (rustix::param::page_size() as u64, tempfile::tempfile().unwrap());
        let len = IMAGE + 4000 * page;
        file.set_len(len).unwrap();
        let mut mapping = Mapping::anywhere(len).unwrap();
        mapping.show(file.as_fd(), 0..len).unwrap();
        assert!(mapping.bytes(0..len).iter().all(|&byte| byte == 0));
        let written: Vec<_> = (IMAGE..len).step_by(3 * page as usize).collect();
        written.iter().for_each(|&offset| mapping.set_word(offset, 1).unwrap());

        let expected: Vec<_> = written.iter().map(|&offset| offset..offset + page).collect();
        let (map, base) = (PageMap::open(), mapping.base());
        assert_eq!(map.written(&mapping), expected);
        let by_reading = read(map.0.as_ref().unwrap(), base + IMAGE..base + len).unwrap();
        assert!(by_reading.iter().map(|it| it.start - base..it.end - base).eq(expected));
    }
}
