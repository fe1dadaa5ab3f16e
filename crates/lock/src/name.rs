//! What a lock is called.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use siphasher::sip::SipHasher24;

use crate::limits::MAX_NAME;
use crate::{Error, Result};

/// A lock's name: any text, or a 64-bit id, which is the faster.
///
/// An id is the name that is its own decimal digits, so `42` and `"42"` are one lock, and `"042"` is
/// another. Names are compared whole, and never by a hash.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(pub(crate) Spelling);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Spelling {
    Id(u64),
    Text(Arc<str>),
}

impl Name {
    /// Refuses one that is empty, over [`MAX_NAME`] bytes, or has a control character.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match &self.0 {
            Spelling::Text(text) if !(1..=MAX_NAME).contains(&text.len()) => Err(Error::Invalid(
                format!(
                    "a lock's name has from 1 to {MAX_NAME} bytes, and this one has {}",
                    text.len()
                )
                .into(),
            )),
            Spelling::Text(text) if text.contains(char::is_control) => Err(Error::Invalid(
                format!("a lock's name cannot hold a control character, as {text:?} does").into(),
            )),
            _ => Ok(()),
        }
    }

    /// What stands for it in an operation: its id or its hash, and its text.
    #[inline]
    pub(crate) fn on_wire(&self) -> (u64, &str) {
        match &self.0 {
            Spelling::Id(id) => (*id, ""),
            Spelling::Text(text) => (SipHasher24::new().hash(text.as_bytes()), text),
        }
    }

    pub(crate) fn with_text<T>(&self, read: impl FnOnce(&str) -> T) -> T {
        match &self.0 {
            Spelling::Id(id) => read(&id.to_string()),
            Spelling::Text(text) => read(text),
        }
    }
}

impl From<u64> for Name {
    #[inline]
    fn from(id: u64) -> Self {
        Self(Spelling::Id(id))
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        let is_plain = text == "0" || text.starts_with(|first| matches!(first, '1'..='9'));
        Self(
            text.parse()
                .ok()
                .filter(|_| is_plain)
                .map_or_else(|| Spelling::Text(text.into()), Spelling::Id),
        )
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let name = Self::from(String::deserialize(from)?);
        name.check().map(|()| name).map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.with_text(|text| f.pad(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_ids_own_digits_name_it() {
        assert_eq!([Name::from("42"), "0".into()], [42.into(), 0.into()]);
        for text in ["042", "+42", "42 ", "00", "18446744073709551616"] {
            assert!(matches!(Name::from(text).0, Spelling::Text(_)), "{text}");
        }
    }
}
