//! A string.

use std::borrow::Cow;
use std::cmp::Ordering;

use crate::{Error, Key, Pool, Result, Source, Vector};

crate::stored! {
    /// A string in a pool. It is a reference, so its copies are the same string.
    #[derive(Debug)]
    pub struct Text {
        bytes: Vector<u8>,
    }
}

impl Text {
    /// One that holds `text`.
    pub fn new(pool: &mut Pool, text: &str) -> Result<Self> {
        let this = Self { bytes: Vector::new(pool)? };
        this.push_str(pool, text).inspect_err(|_| _ = this.free(pool)).map(|()| this)
    }

    /// Its text: borrowed from a local pool, or copied from a remote one.
    pub fn get(self, source: &impl Source) -> Result<Cow<'_, str>> {
        let text = match self.bytes.items(source)? {
            Cow::Borrowed(bytes) => str::from_utf8(bytes).ok().map(Cow::Borrowed),
            Cow::Owned(bytes) => String::from_utf8(bytes).ok().map(Cow::Owned),
        };
        text.ok_or_else(|| {
            Error::damaged("a string is not UTF-8, as after a use of a freed object")
        })
    }

    /// Adds text at the end.
    pub fn push_str(self, pool: &mut Pool, text: &str) -> Result<()> {
        self.bytes.extend(pool, text.as_bytes())
    }

    /// Makes it empty.
    pub fn clear(self, pool: &mut Pool) -> Result<()> {
        self.bytes.truncate(pool, 0)
    }

    /// Gives its bytes back.
    pub fn free(self, pool: &mut Pool) -> Result<()> {
        self.bytes.free(pool)
    }
}

impl Key for Text {
    type Query = str;

    fn store(query: &str, pool: &mut Pool) -> Result<Self> {
        Self::new(pool, query)
    }

    fn compare(self, query: &str, source: &impl Source) -> Result<Ordering> {
        Ok((*self.bytes.items(source)?).cmp(query.as_bytes()))
    }

    fn release(self, pool: &mut Pool) -> Result<()> {
        self.free(pool)
    }
}
