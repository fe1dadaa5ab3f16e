//! Bytes and who keeps them alive: raw spans, mappings, buffers and received messages.

mod buffer;
mod heap;
#[allow(missing_docs, reason = "public only as hidden `parts`")]
mod mapping;
mod message;
#[allow(missing_docs, reason = "public only as hidden `parts`")]
mod span;

pub use buffer::Buffer;
pub(crate) use heap::Heap;
pub(crate) use mapping::is_sealed;
pub use mapping::{Mapping, MemoryFile, Pages};
pub use message::Message;
pub(crate) use message::{Loan, Receipt};
pub(crate) use span::Gather;
pub use span::Span;
