//! ZMTP with no I/O and no clock: bytes and times go in, and bytes and verdicts come out.

mod curve;
mod decoder;
mod handshake;
mod heart;

pub(crate) use curve::Cipher;
pub(crate) use decoder::{Body, Decoder, Frame};
pub(crate) use handshake::{Handshake, Step};
pub(crate) use heart::{Beat, Heart};
