//! What clients and servers exchange. `docs/lock-protocol.md` specifies it.
//!
//! The `control` messages open a session over the fabric. Its `op`s then go in that connection's
//! messages, or in `datagram`s. A server and its switch exchange `note`s.

pub(crate) mod control;
pub(crate) mod datagram;
pub(crate) mod note;
pub(crate) mod op;

const VERSION: u8 = 1;
