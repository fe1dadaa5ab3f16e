//! A zero-copy data plane for Linux: share memory, messages and disks between processes and hosts.
//!
//! ```
//! use farlane::{Domain, Rights};
//!
//! # fn main() -> farlane::Result<()> {
//! let domain = Domain::new()?;
//! let region = domain.register(b"weights".to_vec(), Rights::REMOTE_READ)?;
//! let published = domain.publish("far://127.0.0.1:0/model", &region)?;
//!
//! // In any other process:
//! let timeout = std::time::Duration::from_secs(5);
//! let mut model = Domain::new()?.open(&published.address().to_string(), timeout)?;
//! let mut bytes = [0; 7];
//! model.read_at(0, &mut bytes)?;
//! assert_eq!(&bytes, b"weights");
//! # Ok(())
//! # }
//! ```
//!
//! This crate re-exports [`farlane_fabric`], whose documentation is the place to start. The
//! feature `tokio` adds async calls, and the features `mq`, `store`, `lock` and `pool` add ZeroMQ's
//! sockets, volumes, locks and heaps in files, as modules of those names; `switch` adds the XDP
//! switch of locks, and takes clang. The default feature `command` builds the `farlane` command; a
//! library user turns it off with `default-features = false`.

pub use farlane_fabric::*;
#[cfg(feature = "lock")]
pub use farlane_lock as lock;
#[cfg(feature = "mq")]
pub use farlane_mq as mq;
#[cfg(feature = "pool")]
pub use farlane_pool as pool;
#[cfg(feature = "store")]
pub use farlane_store as store;
