//! The bytes of ZMTP 3, of what farlane adds to it, and of SOCKS.

pub(crate) mod command;
pub(crate) mod frame;
pub(crate) mod greeting;
pub(crate) mod metadata;
pub(crate) mod socks;

/// Takes a string that has one byte of length before it.
pub(crate) fn take_short<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = bytes.split_off_first()?;
    bytes.split_off(..usize::from(*len))
}

/// Adds one, cut to the 255 bytes that fit.
pub(crate) fn put_short(bytes: &mut Vec<u8>, text: &[u8]) {
    let len = text.len().min(255);
    bytes.push(len as u8);
    bytes.extend_from_slice(&text[..len]);
}
