//! `libfarlane.so`. Its header is generated from here, so these comments speak C.

#![allow(non_camel_case_types, reason = "they are C's names")]
#![allow(clippy::missing_safety_doc, reason = "the header's first lines are the contract")]

mod calls;
mod connection;
mod lock;
mod region;
mod volume;
