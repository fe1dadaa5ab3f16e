//! The data plane's arrays, as `bpf/state.h` declares them, mapped into this process.
//!
//! The programs change them at any time, so every access is to one atomic word.

use std::marker::PhantomData;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};

use aya::maps::Map;
use memmap2::{MmapOptions, MmapRaw};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::During;
use crate::limits::MAX_SWITCH_NAME;
use crate::wire::note::CLASSES;
use crate::{Error, Result};

/// What the first word of a lock or a seat may be, besides zero.
pub const IDLE: u64 = 1;
pub const BUSY: u64 = 2;
pub const CLOSED: u64 = 3;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Slot {
    pub transaction: u64,
    pub number: u64,
    pub rank: u64,
    pub session: u32,
    pub seat: u16,
    pub mode: u8,
    pub priority: u8,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Key {
    pub lock: u64,
    pub server: u32,
    pub name_len: u32,
}

// SAFETY: it has no padding, and any bytes are one, as its derives check.
unsafe impl aya::Pod for Key {}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Lock {
    pub word: u64,
    pub requests: u64,
    pub peak: u64,
    pub length: u64,
    pub left: u32,
    pub size: u32,
    pub head: u32,
    pub holders: u32,
    pub writers: u32,
    pub untold: u32,
    pub count: u64,
    pub last: u64,
    pub arrivals: u64,
    pub key: Key,
    pub name: [u8; MAX_SWITCH_NAME],
    pub access: [u8; CLASSES / 4],
    pub unused: [u64; 4],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Meter {
    pub here: u64,
    pub there: u64,
    pub limit: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Seat {
    pub word: u64,
    pub secret: [u8; 16],
    pub session: u32,
    pub server: u32,
    pub account: u32,
    pub class: u32,
    pub sequence: u64,
    pub released: u64,
    pub floor: u64,
    pub claims: Meter,
    pub spent: u64,
    pub answered: u64,
    pub passed: u64,
    pub halved: u64,
    pub finished: u64,
    pub route: [u64; 7],
    pub unused: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Account {
    pub claims: Meter,
    pub interval: u64,
    pub paid_at: u64,
    pub unused: [u64; 3],
}

/// One word of an entry: `word!(array[index], Type.field)`.
macro_rules! word {
    ($array:ident $(. $path:ident)* [$index:expr], $entry:ident . $($field:ident).+) => {{
        let array: &$crate::switch::layout::Array<$entry> = &$array $(. $path)*;
        array.word($index, std::mem::offset_of!($entry, $($field).+))
    }};
}
pub(super) use word;

pub struct Array<T> {
    memory: MmapRaw,
    entries: PhantomData<T>,
}

impl<T: FromBytes + IntoBytes + Immutable> Array<T> {
    pub fn map(map: Option<&Map>) -> Result<Self> {
        let Some(Map::Array(map)) = map else { unreachable!("the program has these arrays") };
        let info = map.info().map_err(|error| Error::System(error.to_string().into()))?;
        assert_eq!(info.value_size() as usize, size_of::<T>(), "the two layouts differ");
        let len = info.max_entries() as usize * size_of::<T>();
        let memory = MmapOptions::new().len(len).map_raw(&map.fd().as_fd());
        Ok(Self { memory: memory.during("map the switch's memory")?, entries: PhantomData })
    }

    fn words(&self, index: u32) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned to a page, is this long, and lasts as long as `self`. A map of
        // the kernel cannot shrink, and atomics may be changed by others.
        let all = unsafe {
            std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / 8)
        };
        &all[index as usize * size_of::<T>() / 8..][..size_of::<T>() / 8]
    }

    pub fn word(&self, index: u32, offset: usize) -> &AtomicU64 {
        &self.words(index)[offset / 8]
    }

    /// Its words agree with each other only if the entry is taken or closed.
    pub fn load(&self, index: u32) -> T {
        let mut entry = T::new_zeroed();
        for (bytes, word) in
            entry.as_mut_bytes().as_chunks_mut().0.iter_mut().zip(self.words(index))
        {
            *bytes = word.load(Ordering::Acquire).to_ne_bytes();
        }
        entry
    }

    /// The first word is stored last, so an entry that it opens is whole.
    pub fn store(&self, index: u32, entry: &T) {
        for (bytes, word) in entry.as_bytes().as_chunks().0.iter().zip(self.words(index)).rev() {
            word.store(u64::from_ne_bytes(*bytes), Ordering::Release);
        }
    }
}
