//! The draft calls besides the pollers. A program that links one must not reach another libzmq with
//! this one's pointers, so each is here. Those for draft sockets fail as they do on any other socket.

use std::ffi::{c_char, c_int};

use crate::abi::{Array, Errno, Text, status};
use crate::context::Context;
use crate::handle::Handle;
use crate::monitor::zmq_socket_monitor;
use crate::socket::Socket;
use crate::zmq;

/// Calls that give -1 with `ENOTSUP`, whatever their arguments.
macro_rules! absent {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            status(|| Err(Errno::NOTSUP))
        }
    )*};
}

absent!(
    zmq_join,
    zmq_leave,
    zmq_msg_set_group,
    zmq_msg_set_routing_id,
    zmq_ppoll,
    zmq_socket_get_peer_state,
    zmq_socket_monitor_pipes_stats
);

#[unsafe(no_mangle)]
extern "C" fn zmq_connect_peer() -> u32 {
    status(|| Err(Errno::NOTSUP));
    0
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_routing_id() -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_group() -> *const c_char {
    c"".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn zmq_ctx_set_ext(
    context: Handle<Context>,
    option: c_int,
    value: Array<u8>,
    len: usize,
) -> c_int {
    status(|| {
        // SAFETY: the length is the array's.
        let value = unsafe { value.slice(len) }?.try_into().or(Err(Errno::INVAL))?;
        context.get()?.set(option, c_int::from_ne_bytes(value))
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_ctx_get_ext(
    context: Handle<Context>,
    option: c_int,
    room: Option<&mut c_int>,
    len: Option<&usize>,
) -> c_int {
    status(|| {
        let room = room.filter(|_| len == Some(&size_of::<c_int>())).ok_or(Errno::INVAL)?;
        context.get()?.get(option).map(|value| *room = value)
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_socket_monitor_versioned(
    socket: Handle<Socket>,
    endpoint: Text,
    events: u64,
    version: c_int,
    kind: c_int,
) -> c_int {
    match (events.try_into(), version, kind) {
        (Ok(events), 1, zmq::PAIR) => zmq_socket_monitor(socket, endpoint, events),
        _ => status(|| Err(Errno::NOTSUP)),
    }
}
