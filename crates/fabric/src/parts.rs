//! What the fabric is built from, for farlane's own services that run an event loop themselves.
//!
//! This is no part of the public interface. It changes in any release, and farlane's crates depend
//! on each other's exact version.

pub use crate::auth::keyring::{refuse, revoked};
pub use crate::counters::sampling::{Sampler, Stopwatch};
pub use crate::counters::table::{Counters, Labels};
pub use crate::interrupt::{is_asked, shorten, watched};
pub use crate::lanes::shm::{LOAN_FROM, Ring};
pub use crate::memory::{Mapping, MemoryFile, Pages};
pub use crate::poller::baton::{Baton, Held};
pub use crate::poller::idle::{Spinner, spin_for};
pub use crate::poller::lobby::{Warnings, origin};
pub use crate::poller::post::Mailbox;
pub use crate::poller::timers::Timers;
pub use crate::poller::watchdog::{Bell, HOLD, Watchdog};
pub use crate::setup::{Caller, Doorway, Meeting};
pub use crate::sys::backoff::Backoff;
pub use crate::sys::cache::prefetch_to_write;
pub use crate::sys::fork::{Generation, PrivateFd};
pub use crate::sys::reactor::{Alarm, Flag, Reactor, timespec};
pub use crate::sys::socket::{accept, stream, unacknowledged};
pub use crate::sys::{lock, random, replace_file, spawn_quiet};
