//! One process reads and writes another's memory, and the bytes move once.
//!
//! An address says where the peer is. The lane is negotiated, and the program is the same on all.
//!
//! ```
//! # use std::time::Duration;
//! use farlane_fabric::{Domain, Rights};
//!
//! # fn main() -> farlane_fabric::Result<()> {
//! let domain = Domain::new()?;
//! let region = domain.allocate(4096, Rights::REMOTE_WRITE)?;
//! let mut inbox = domain.publish("far://127.0.0.1:0/inbox", &region)?;
//!
//! // In any other process:
//! let mut remote = Domain::new()?.open(&inbox.address().to_string(), Duration::from_secs(5))?;
//! remote.write_at(0, b"hello")?;
//! remote.notify(5)?;
//!
//! let length = inbox.wait()?.value;
//! assert_eq!(region.to_vec(..length as usize)?, b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! # Where to start
//!
//! | To | Use |
//! |---|---|
//! | offer memory | [`Domain`], [`Region`], [`Window`], [`Descriptor`] |
//! | reach one region with plain calls | [`Domain::publish`], [`Domain::open`] |
//! | exchange messages with plain calls | [`Domain::listen`], [`Domain::connect`] |
//! | admit peers on a network | the module [`auth`], [`Peer`], [`Domain::tenant`] |
//! | do either in async code | the module `tokio`, behind the feature of that name |
//! | serve many peers, or keep many operations in flight | [`Poller`], [`Op`], [`Event`] |
//!
//! # Modules
//!
//! From the top down: `blocking` and `tokio` wrap a `poller`, which runs handshakes (`setup`) and
//! open connections (`session`). A session speaks the frames of `wire` over one of the `lanes`,
//! and checks keys in `region`. A handshake checks credentials in `auth`. Beneath all are
//! `memory` and `sys`.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("farlane runs on 64-bit Linux only");

mod address;
pub mod auth;
mod blocking;
pub mod counters;
mod domain;
mod error;
mod event;
mod info;
#[allow(missing_docs, reason = "public only as hidden `parts`")]
mod interrupt;
mod lanes;
pub mod limits;
mod memory;
mod op;
mod options;
#[doc(hidden)]
pub mod parts;
mod poller;
mod region;
mod session;
mod setup;
#[allow(missing_docs, reason = "public only as hidden `parts`")]
mod sys;
#[cfg(feature = "tokio")]
pub mod tokio;
mod wire;

pub use address::{Address, DEFAULT_PORT, NODE};
pub use blocking::{Connection, Listener, Notification, Publication, Remote};
pub use domain::Domain;
pub use error::{Error, Result};
pub use event::{Completion, ConnectionId, Event, Events, ListenerId, Outcome};
pub use info::{Info, Peer};
pub use lanes::verbs::{RdmaGid, RdmaPort, rdma_ports};
pub use lanes::{Capabilities, Lane};
pub use memory::{Buffer, Message};
pub use op::{Block, Local, Op, Rejected};
pub use options::Options;
pub use poller::{Batch, Detached, Idle, Poller, Polls, Waker};
pub use region::{Addressing, Descriptor, Import, LocalKey, MemoryKind, Region, RegionBuilder};
pub use region::{RemoteKey, Rights, Unpinned, Window, Word};
pub use setup::runtime_directory;

/// Makes a property test run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(7460), failure_persistence: None, ..Config::default() }
}
