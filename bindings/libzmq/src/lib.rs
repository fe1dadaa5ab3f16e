//! `libzmq.so.5`: the C interface of libzmq 4.3, on [`farlane_mq`]. `include/zmq.h` declares it.
//!
//! ```sh
//! farlane run -- python app.py
//! ```
//!
//! C is the only caller, and is held to libzmq's manual: a pointer is null, or points to what the
//! manual says. The types in `abi` and `handle` carry that promise, so that most calls are safe code.
//!
//! | Module | Has |
//! |---|---|
//! | `context`, `socket`, `message` | the three things that a program holds |
//! | `options`, `transfer`, `monitor` | what it does with a socket |
//! | `poll`, `poller`, `proxy` | what it does with several |
//! | `keys`, `timers`, `utilities` | helpers that need no socket |
//! | `drafts` | the rest of the draft interface, so that no call falls through to another library |

mod abi;
mod context;
mod drafts;
mod handle;
mod keys;
mod message;
mod monitor;
mod options;
mod poll;
mod poller;
mod proxy;
mod socket;
mod timers;
mod transfer;
mod utilities;

/// The header's numbers, less their `ZMQ_`.
#[allow(dead_code)]
mod zmq {
    include!(concat!(env!("OUT_DIR"), "/constants.rs"));
}
