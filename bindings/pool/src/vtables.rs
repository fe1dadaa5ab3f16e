//! Knows a vtable by its address, as the Itanium C++ ABI lays it out: the word before it points at
//! a `type_info`, which has one of three vtables itself, and then a name.

use std::ffi::CStr;
use std::ops::Range;
use std::{ptr, slice};

use crate::loaded;

const TYPE_INFOS: [&CStr; 3] = [
    c"_ZTVN10__cxxabiv117__class_type_infoE",
    c"_ZTVN10__cxxabiv120__si_class_type_infoE",
    c"_ZTVN10__cxxabiv121__vmi_class_type_infoE",
];

/// The loaded objects at one moment.
pub struct Vtables {
    segments: Vec<Range<u64>>,
    type_infos: Vec<u64>,
}

impl Vtables {
    pub fn now() -> Self {
        let type_infos: Vec<_> =
            TYPE_INFOS.into_iter().filter_map(loaded::symbol).map(|it| it.start + 16).collect();
        let objects = if type_infos.is_empty() { Vec::new() } else { loaded::objects() };
        let mut segments: Vec<_> = objects.into_iter().flat_map(|object| object.segments).collect();
        segments.sort_by_key(|segment| segment.start);
        Self { segments, type_infos }
    }

    /// The symbol of the vtable that an object has if it begins with this address.
    #[inline]
    pub fn name_at(&self, address: u64) -> Option<Vec<u8>> {
        let span = self.segments.first()?.start..self.segments.last()?.end;
        if !address.is_multiple_of(8) || !span.contains(&address) {
            return None;
        }
        let type_info = self.word(address - 8)?;
        self.type_infos.iter().find(|&&it| Some(it) == self.word(type_info))?;
        let name = CStr::from_bytes_until_nul(self.rest(self.word(type_info + 8)?)?).ok()?;
        // A type of one file only has a star first.
        Some([b"_ZTV", name.to_bytes().strip_prefix(b"*").unwrap_or(name.to_bytes())].concat())
    }

    fn word(&self, address: u64) -> Option<u64> {
        self.rest(address)?.first_chunk().copied().map(u64::from_ne_bytes)
    }

    /// From an address to the end of its segment.
    fn rest(&self, address: u64) -> Option<&[u8]> {
        let segment = self.segments.get(self.segments.partition_point(|it| it.end <= address))?;
        let (start, len) = (ptr::with_exposed_provenance(address as usize), segment.end - address);
        // SAFETY: the segment is mapped and readable, and the program's threads are quiet.
        segment.contains(&address).then(|| unsafe { slice::from_raw_parts(start, len as usize) })
    }
}
