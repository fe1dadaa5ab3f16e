//! Volumes.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use farlane_failure::{Result, Status};
use farlane_store::{Medium, Node, Options, Volume};

use crate::calls::{call, farlane_text, give, given, items, only, room, time};

/// The volume is in the node's memory, and ends with the node.
pub const FARLANE_IN_MEMORY: u32 = 1;

/// A disk at a node. Its ranges start and end at multiples of 512, or at its end.
pub struct farlane_volume(Volume);

fn node(address: &farlane_text) -> Result<Node> {
    Ok(Node::connect(address.get()?, &Options::new())?)
}

/// Makes a volume of zeros at a node, which on this host is "far:///".
#[unsafe(no_mangle)]
pub extern "C" fn farlane_volume_create(
    address: farlane_text,
    name: farlane_text,
    size: u64,
    flags: u32,
) -> Status {
    call(|| {
        let medium =
            if only(flags, FARLANE_IN_MEMORY)? == 0 { Medium::File } else { Medium::Memory };
        Ok(node(&address)?.create(name.get()?, size, medium).map(drop)?)
    })
}

/// Deletes one, unless it is open or fenced.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_volume_remove(address: farlane_text, name: farlane_text) -> Status {
    call(|| Ok(node(&address)?.remove(name.get()?)?))
}

/// From now on, only whoever has opened it with that lock's highest token can change it.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_volume_fence(
    address: farlane_text,
    name: farlane_text,
    lock: farlane_text,
) -> Status {
    call(|| Ok(node(&address)?.fence(name.get()?, lock.get()?).map(drop)?))
}

/// Opens one, such as "far:///disk", with the token of its lock or 0.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_volume_open(
    address: farlane_text,
    token: u64,
    timeout: i64,
    volume: Option<&mut MaybeUninit<Box<farlane_volume>>>,
) -> Status {
    give(volume, || {
        let options = Options::new().timeout(time(timeout));
        let options = if token == 0 { options } else { options.token(token) };
        Ok(Box::new(farlane_volume(Volume::open(address.get()?, &options)?)))
    })
}

/// Its length in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_volume_size(volume: Option<&farlane_volume>) -> u64 {
    volume.map_or(0, |it| it.0.info().size)
}

/// Fills the bytes from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farlane_volume_read(
    volume: Option<&mut farlane_volume>,
    offset: u64,
    bytes: *mut c_void,
    length: usize,
) -> Status {
    // SAFETY: the caller gives so many bytes.
    call(|| Ok(given(volume)?.0.read_at(offset, unsafe { room(bytes, length) }?)?))
}

/// Copies the bytes into it. They are durable after the next flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farlane_volume_write(
    volume: Option<&mut farlane_volume>,
    offset: u64,
    bytes: *const c_void,
    length: usize,
) -> Status {
    // SAFETY: the caller gives so many bytes.
    call(|| Ok(given(volume)?.0.write_at(offset, unsafe { items(bytes.cast(), length) }?)?))
}

/// Makes a range read as zeros, and gives its room back.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_volume_trim(
    volume: Option<&mut farlane_volume>,
    offset: u64,
    length: u64,
) -> Status {
    call(|| Ok(given(volume)?.0.trim(offset..offset.saturating_add(length))?))
}

/// Makes every earlier write durable.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_volume_flush(volume: Option<&mut farlane_volume>) -> Status {
    call(|| Ok(given(volume)?.0.flush()?))
}

/// Closes it. This is no flush.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_volume_free(volume: Option<Box<farlane_volume>>) {
    drop(volume);
}
