//! CURVE's keys, and Z85.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use farlane_mq::{Key, Keypair};

use crate::abi::{Array, Errno, Result, Text, answer, status};

type Room = Array<MaybeUninit<u8>>;

/// The crate also takes a padded form, and lets a group of five overflow. Z85 itself does neither.
fn decode(text: &str) -> Result<Vec<u8>> {
    let is_exact = |bytes: &Vec<u8>| {
        !bytes.is_empty() && bytes.len().is_multiple_of(4) && z85::encode(bytes) == text
    };
    z85::decode(text).ok().filter(is_exact).ok_or(Errno::INVAL)
}

pub fn parse(text: &str) -> Result<Key> {
    decode(text)?.try_into().map(Key).or(Err(Errno::INVAL))
}

fn put(room: Room, bytes: &[u8]) -> Result<*mut u8> {
    // SAFETY: each of these calls is documented to need room for all that it gives.
    Ok(unsafe { room.slice_mut(bytes.len()) }?.write_copy_of_slice(bytes).as_mut_ptr())
}

fn put_text(room: Room, bytes: &[u8]) -> Result<*mut u8> {
    put(room, (z85::encode(bytes) + "\0").as_bytes())
}

#[unsafe(no_mangle)]
extern "C" fn zmq_z85_encode(room: Room, bytes: Array<u8>, len: usize) -> *mut u8 {
    answer(|| {
        Errno::INVAL.unless(len.is_multiple_of(4))?;
        // SAFETY: the length is the array's.
        put_text(room, unsafe { bytes.slice(len) }?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_z85_decode(room: Room, text: Text) -> *mut u8 {
    answer(|| put(room, &decode(text.get()?)?))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_curve_keypair(public: Room, secret: Room) -> c_int {
    status(|| {
        let keys = Keypair::generate();
        put_text(public, &keys.public.0).and_then(|_| put_text(secret, &keys.secret.0)).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_curve_public(public: Room, secret: Text) -> c_int {
    status(|| put_text(public, &Keypair::from_secret(parse(secret.get()?)?).public.0).map(drop))
}
