//! A heap in a file. A program finds its data there at once in the next run, with no serialising,
//! and after any crash it is as of one commit or the next.
//!
//! ```
//! use farlane_pool::{Map, Options, Pool, Text};
//!
//! # fn main() -> farlane_pool::Result<()> {
//! # let directory = tempfile::tempdir().unwrap();
//! # let path = directory.path().join("index.pool");
//! let mut pool = Pool::open(path, &Options::new().create(true))?;
//! let ages: Map<Text, u32> = pool.root_or_insert("ages", /* layout version */ 1, Map::new)?;
//! ages.insert(&mut pool, "ada", 36)?;
//! pool.commit()?;
//! assert_eq!(ages.get(&pool, "ada")?, Some(36));
//! # Ok(())
//! # }
//! ```
//!
//! # Where to start
//!
//! | To | Use |
//! |---|---|
//! | keep data | [`Pool`], [`Vector`], [`Text`], [`Map`] |
//! | keep structures of your own | [`stored!`], [`Ref`] |
//! | read another process's pool, on any lane | [`Offer`], [`RemotePool`], [`Source`] |
//! | look into a pool, also one of C or C++ | [`info`], [`check`], [`snapshot`] |
//!
//! # Modules
//!
//! `typed` is this interface, over an `image`: a private mapping (`space`) with a `heap` and
//! `names` in it. A commit finds its pages with `dirty`, and gives them to the `journal`, which
//! writes the blocks of `format` to a `disk` when `turns` allows.

#[cfg(target_endian = "big")]
compile_error!("a pool's words are little-endian");

mod audit;
mod dirty;
mod disk;
mod error;
mod format;
mod heap;
#[allow(missing_docs, reason = "public only as hidden `parts`")]
mod image;
mod inspect;
mod journal;
pub mod limits;
#[allow(missing_docs, reason = "public only as hidden `parts`")]
mod names;
mod options;
mod remote;
mod source;
mod space;
mod turns;
mod typed;

pub use audit::Dangling;
pub use error::{Error, Result};
pub use format::Kind;
pub use inspect::{Info, Report, RootInfo, check, info, snapshot};
pub use options::Options;
pub use remote::{Offer, RemotePool, View};
pub use source::Source;
pub use typed::{Entries, Key, Map, Pool, Ref, Shape, Stored, Text, Vector};

/// For farlane's C library. This is no part of the public interface, and changes in any release.
#[doc(hidden)]
pub mod parts {
    pub use crate::image::{Image, Written};
    pub use crate::names::Named;
    pub use crate::space::{SLOT, TAGS, ZONE};
}
