//! CURVE's keys, and their form as text.

use std::fmt;
use std::str::FromStr;

use farlane_fabric::parts::random;

use crate::{Error, Result};

/// A Curve25519 key, public or secret. As text it is 40 characters of Z85.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(pub [u8; 32]);

/// A secret key and its public one.
#[derive(Clone)]
pub struct Keypair {
    /// What peers are given.
    pub public: Key,
    /// What is kept.
    pub secret: Key,
}

impl Keypair {
    /// A new pair, from the kernel's random bytes.
    pub fn generate() -> Self {
        Self::from_secret(Key(random()))
    }

    /// The pair that a secret key belongs to.
    pub fn from_secret(secret: Key) -> Self {
        Self { public: Key(crypto_box::SecretKey::from(secret.0).public_key().to_bytes()), secret }
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = z85::decode(text.trim()).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or_else(|| Error::invalid("a CURVE key is 40 characters of Z85"))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&z85::encode(self.0))
    }
}

/// It may be a secret one.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

impl fmt::Debug for Keypair {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Keypair({})", self.public)
    }
}
