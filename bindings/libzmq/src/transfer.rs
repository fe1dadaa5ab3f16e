//! Sending and receiving.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use farlane_mq::limits::LOAN_FROM;
use farlane_mq::{Flags, Message};

use crate::abi::{Array, Errno, Result, answer};
use crate::handle::Handle;
use crate::message::Msg;
use crate::socket::{Claim, Socket, State};

/// `struct iovec`.
#[repr(C)]
struct Piece<T> {
    start: T,
    len: usize,
}

/// The two have the same values.
#[inline(always)]
fn flags(bits: c_int) -> Flags {
    Flags::from_bits_truncate(bits as u8)
}

#[inline(always)]
fn size(len: usize) -> c_int {
    len.try_into().unwrap_or(c_int::MAX)
}

impl State {
    #[inline(always)]
    fn send(&mut self, bytes: &[u8], flags: Flags) -> Result<c_int> {
        self.call(|socket| socket.send_with(bytes, flags)).map(|()| size(bytes.len()))
    }

    /// Receives a part, and shows it to `read`.
    #[inline(always)]
    fn receive<T>(&mut self, flags: Flags, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.socket.recv_into(&mut self.part, flags).map_err(|error| self.fail(error))?;
        self.has_more = self.part.more();
        let result = read(&self.part);
        // A large one may be a loan, or bytes of the program's that it waits to have back.
        if self.part.len() > usize::from(u8::MAX) {
            self.part = Message::new();
        }
        Ok(result)
    }
}

#[unsafe(no_mangle)]
extern "C" fn zmq_send(socket: Handle<Socket>, bytes: Array<u8>, len: usize, bits: c_int) -> c_int {
    // SAFETY: the length is the array's.
    answer(|| Claim::new(socket)?.send(unsafe { bytes.slice(len) }?, flags(bits)))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_send_const(
    socket: Handle<Socket>,
    bytes: Array<u8>,
    len: usize,
    bits: c_int,
) -> c_int {
    if len < LOAN_FROM {
        return zmq_send(socket, bytes, len, bits);
    }
    answer(|| {
        let mut claim = Claim::new(socket)?;
        // SAFETY: the length is the array's, and the program has said that it lasts.
        let part = Message::from_owner(unsafe { bytes.slice(len) }?);
        claim.call(|socket| socket.send_message(&part, flags(bits))).map(|()| size(len))
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_send(
    message: Option<&mut Msg>,
    socket: Handle<Socket>,
    bits: c_int,
) -> c_int {
    answer(|| {
        let (mut claim, message) = (Claim::new(socket)?, Msg::check(message)?);
        claim.call(|socket| socket.send_message(&message.part, flags(bits)))?;
        // Releasing the program's bytes runs its code, which may call on this socket.
        drop(claim);
        let len = message.part.len();
        message.clear();
        Ok(size(len))
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_sendmsg(socket: Handle<Socket>, message: Option<&mut Msg>, bits: c_int) -> c_int {
    zmq_msg_send(message, socket, bits)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_sendiov(
    socket: Handle<Socket>,
    pieces: Array<Piece<Array<u8>>>,
    count: usize,
    bits: c_int,
) -> c_int {
    answer(|| {
        let mut claim = Claim::new(socket)?;
        // SAFETY: the count is the array's.
        let pieces = unsafe { pieces.slice(count) }.or(Err(Errno::INVAL))?;
        let (last, earlier) = pieces.split_last().ok_or(Errno::INVAL)?;
        // SAFETY: each length is its array's.
        let mut send =
            |it: &Piece<Array<u8>>, flags| claim.send(unsafe { it.start.slice(it.len) }?, flags);
        earlier.iter().try_for_each(|piece| send(piece, flags(bits)).map(drop))?;
        send(last, flags(bits) - Flags::MORE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_recv(
    socket: Handle<Socket>,
    room: Array<MaybeUninit<u8>>,
    len: usize,
    bits: c_int,
) -> c_int {
    answer(|| {
        // SAFETY: the length is the array's.
        let (mut claim, room) = (Claim::new(socket)?, unsafe { room.slice_mut(len) }?);
        claim.receive(flags(bits), |part| {
            let len = len.min(part.len());
            room[..len].write_copy_of_slice(&part[..len]);
            size(part.len())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_recv(
    message: Option<&mut Msg>,
    socket: Handle<Socket>,
    bits: c_int,
) -> c_int {
    answer(|| {
        let (mut claim, message) = (Claim::new(socket)?, Msg::check(message)?);
        // Its peer may be waiting to have the last part back.
        if message.part.len() >= LOAN_FROM {
            message.clear();
        }
        let received = claim.call(|socket| socket.recv_into(&mut message.part, flags(bits)));
        received.inspect_err(|_| message.clear())?;
        message.own();
        claim.has_more = message.part.more();
        Ok(size(message.part.len()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_recvmsg(socket: Handle<Socket>, message: Option<&mut Msg>, bits: c_int) -> c_int {
    zmq_msg_recv(message, socket, bits)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_recviov(
    socket: Handle<Socket>,
    room: Array<MaybeUninit<Piece<*mut u8>>>,
    count: Option<&mut usize>,
    bits: c_int,
) -> c_int {
    answer(|| {
        let (mut claim, count) =
            (Claim::new(socket)?, count.filter(|it| **it > 0).ok_or(Errno::INVAL)?);
        // SAFETY: the count is the array's.
        let room = unsafe { room.slice_mut(*count) }.or(Err(Errno::INVAL))?;
        *count = 0;
        for piece in room {
            piece.write(claim.receive(flags(bits), duplicate)?.ok_or(Errno::NOMEM)?);
            *count += 1;
            if !claim.has_more {
                break;
            }
        }
        Ok(size(*count))
    })
}

/// A copy for the program to `free`.
fn duplicate(bytes: &[u8]) -> Option<Piece<*mut u8>> {
    let len = bytes.len();
    // SAFETY: any size may be asked for.
    let start = std::ptr::NonNull::new(unsafe { libc::malloc(len.max(1)) })?.cast().as_ptr();
    // SAFETY: it is new, and has room.
    unsafe { bytes.as_ptr().copy_to_nonoverlapping(start, len) };
    Some(Piece { start, len })
}
