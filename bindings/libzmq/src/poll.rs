//! `zmq_poll`.

use std::ffi::{c_int, c_long, c_short};
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::Ordering;

use farlane_mq::{self as mq, Item, Ready};

use crate::abi::{Array, Errno, Result, answer, millis};
use crate::handle::Handle;
use crate::socket::{Claim, Socket};

/// `zmq_pollitem_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PollItem {
    pub socket: Handle<Socket>,
    pub fd: RawFd,
    pub wanted: c_short,
    pub found: c_short,
}

impl PollItem {
    /// The two have the same values.
    fn wanted(&self) -> Ready {
        Ready::from_bits_truncate(self.wanted.cast_unsigned())
    }

    /// As in `poll(2)`, a negative descriptor is passed over.
    fn descriptor(&self) -> Option<BorrowedFd<'static>> {
        // SAFETY: it is only polled, which reports a closed one.
        (self.socket.is_null() && self.fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(self.fd) })
    }
}

/// Each socket once, with all that any item wants of it.
fn claim_all(items: &[PollItem]) -> Result<Vec<(Claim, Ready)>> {
    let mut claims: Vec<(Claim, Ready)> = Vec::with_capacity(items.len());
    for item in items.iter().filter(|item| !item.socket.is_null()) {
        let place = &item.socket.get()?.place;
        match claims.get_mut(place.load(Ordering::Relaxed)) {
            Some((claim, wanted)) if claim.handle.address() == item.socket.address() => {
                *wanted |= item.wanted()
            }
            _ => {
                claims.push((Claim::new(item.socket)?, item.wanted()));
                place.store(claims.len() - 1, Ordering::Relaxed);
            }
        }
    }
    Ok(claims)
}

/// Fills in what each item has found, and says how many have found something.
pub fn poll(items: &mut [PollItem], timeout: c_long) -> Result<c_int> {
    items.iter_mut().for_each(|item| item.found = 0);
    let mut claims = claim_all(items)?;
    let first_descriptor = claims.len();
    let sockets = claims.iter_mut().map(|(claim, wanted)| Item::socket(&mut claim.socket, *wanted));
    let descriptors =
        items.iter().filter_map(|it| Some(Item::descriptor(it.descriptor()?, it.wanted())));
    let mut polled: Vec<_> = sockets.chain(descriptors).collect();
    mq::poll(&mut polled, millis(timeout))?;

    let (mut descriptors, mut count) = (polled[first_descriptor..].iter(), 0);
    for item in items {
        let found = match item.socket.get() {
            Ok(socket) => polled[socket.place.load(Ordering::Relaxed)].ready() & item.wanted(),
            Err(_) => item
                .descriptor()
                .and_then(|_| descriptors.next())
                .map(Item::ready)
                .unwrap_or_default(),
        };
        item.found = found.bits().cast_signed();
        count += c_int::from(!found.is_empty());
    }
    Ok(count)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_poll(items: Array<PollItem>, count: c_int, timeout: c_long) -> c_int {
    answer(|| {
        let count = count.try_into().or(Err(Errno::INVAL))?;
        // SAFETY: the count is the array's.
        poll(unsafe { items.slice_mut(count) }?, timeout)
    })
}
