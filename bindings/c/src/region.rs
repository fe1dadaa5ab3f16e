//! Memory that peers can reach.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr;

use farlane_fabric::{Domain, Publication, Region, Rights};
use farlane_failure::{Result, Status};

use crate::calls::{c_text, farlane_text, give, given, only, room, time};

/// Peers may read the region.
pub const FARLANE_READ: u32 = 2;
/// Peers may write it.
pub const FARLANE_WRITE: u32 = 4;
/// Peers may use atomics on it.
pub const FARLANE_ATOMIC: u32 = 8;

/// A region's key works only on connections of its domain.
pub struct farlane_domain(pub(crate) Domain);

/// Memory that peers can reach, by offsets from its first byte.
pub struct farlane_region {
    region: Region,
    descriptor: CString,
}

/// A region at an address.
pub struct farlane_publication {
    publication: Publication,
    address: CString,
}

/// Makes an empty domain.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_domain_new(
    domain: Option<&mut MaybeUninit<Box<farlane_domain>>>,
) -> Status {
    give(domain, || Ok(Box::new(farlane_domain(Domain::new()?))))
}

/// What was made in it stays. Like every call that frees, this takes NULL too.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_domain_free(domain: Option<Box<farlane_domain>>) {
    drop(domain);
}

fn make(
    (domain, rights): (Option<&farlane_domain>, u32),
    place: Option<&mut MaybeUninit<Box<farlane_region>>>,
    make: impl FnOnce(&Domain, Rights) -> Result<Region>,
) -> Status {
    give(place, || {
        let rights = only(rights, FARLANE_READ | FARLANE_WRITE | FARLANE_ATOMIC)?;
        let region = make(&given(domain)?.0, Rights::from_bits_truncate(rights as u8))?;
        Ok(Box::new(farlane_region { descriptor: c_text(region.descriptor()), region }))
    })
}

/// Makes a region of zeros. Peers on this host map it, so this is the fast kind.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_region_allocate(
    domain: Option<&farlane_domain>,
    length: usize,
    rights: u32,
    region: Option<&mut MaybeUninit<Box<farlane_region>>>,
) -> Status {
    make((domain, rights), region, |domain, rights| Ok(domain.allocate(length, rights)?))
}

/// Makes a region of the program's own memory, which must last until the region is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farlane_region_register(
    domain: Option<&farlane_domain>,
    bytes: *mut c_void,
    length: usize,
    rights: u32,
    region: Option<&mut MaybeUninit<Box<farlane_region>>>,
) -> Status {
    make((domain, rights), region, |domain, rights| {
        // SAFETY: the caller keeps the memory until the region is revoked.
        Ok(domain.register(unsafe { room(bytes, length) }?, rights)?)
    })
}

/// Makes a region of a whole file, which must not be truncated meanwhile. It may be closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farlane_region_map_file(
    domain: Option<&farlane_domain>,
    fd: c_int,
    rights: u32,
    region: Option<&mut MaybeUninit<Box<farlane_region>>>,
) -> Status {
    make((domain, rights), region, |domain, rights| {
        // SAFETY: the caller keeps it open for the call.
        let file = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) });
        let file = file.ok_or_else(|| Status::Invalid.because("the file is not open"))?;
        Ok(domain.map_file(file, rights)?)
    })
}

/// Where its bytes are.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_region_bytes(region: Option<&farlane_region>) -> *mut c_void {
    region.map_or(ptr::null_mut(), |it| it.region.as_ptr().cast())
}

/// How many they are.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_region_length(region: Option<&farlane_region>) -> usize {
    region.map_or(0, |it| it.region.len())
}

/// The text that a peer gives to farlane_connection_import. It is a secret, and lasts as the region does.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_region_descriptor(region: Option<&farlane_region>) -> *const c_char {
    region.map_or(ptr::null(), |it| it.descriptor.as_ptr())
}

/// Revokes it. From then on no peer changes memory that this process can see.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_region_free(region: Option<Box<farlane_region>>) {
    drop(region);
}

/// Lets peers farlane_open a region at an address, such as "far:///inbox". They are served whatever
/// this process is doing.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_publish(
    domain: Option<&farlane_domain>,
    address: farlane_text,
    region: Option<&farlane_region>,
    publication: Option<&mut MaybeUninit<Box<farlane_publication>>>,
) -> Status {
    give(publication, || {
        let publication = given(domain)?.0.publish(address.get()?, &given(region)?.region)?;
        Ok(Box::new(farlane_publication { address: c_text(publication.address()), publication }))
    })
}

/// What peers should open, with any port of 0 filled in.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_publication_address(
    publication: Option<&farlane_publication>,
) -> *const c_char {
    publication.map_or(ptr::null(), |it| it.address.as_ptr())
}

/// Waits for any peer's next notification.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_publication_wait(
    publication: Option<&mut farlane_publication>,
    timeout: i64,
    value: Option<&mut MaybeUninit<u64>>,
) -> Status {
    give(value, || Ok(given(publication)?.publication.wait_timeout(time(timeout))?.value))
}

/// Frees its address, and closes its connections.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_publication_free(publication: Option<Box<farlane_publication>>) {
    drop(publication);
}
