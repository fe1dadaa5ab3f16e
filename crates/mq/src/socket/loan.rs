//! Building a large part where its receivers will read it.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::{Core, Socket};
use crate::kind::Sends;
use crate::pipe::Buffer;
use crate::{Flags, Result};

/// The next part of a socket's message, to fill and [send](Self::send). See [`Socket::loan`].
pub struct Loan<'a> {
    core: &'a mut Core,
    buffer: Buffer,
}

impl<R: Sends> Socket<R> {
    /// Lends `len` bytes for the next part. It waits for room as a send does.
    ///
    /// From [`LOAN_FROM`](crate::limits::LOAN_FROM) bytes up, peers on shm read the part in this very
    /// memory, however many they are. They alone can see it, and may do so before it is sent. It holds
    /// zeros, or an earlier part for exactly the same peers.
    ///
    /// Memory is reused only where the peers are known beforehand. So on a ROUTER send the identity
    /// first, and on a PUB the topic, as a part of its own.
    pub fn loan(&mut self, len: usize) -> Result<Loan<'_>> {
        self.loan_with(len, Flags::empty())
    }

    /// As [`loan`](Self::loan), with [`Flags::DONT_WAIT`] or without.
    pub fn loan_with(&mut self, len: usize, flags: Flags) -> Result<Loan<'_>> {
        self.core.buffer(len, flags).map(|buffer| Loan::new(&mut self.core, buffer))
    }
}

impl<'a> Loan<'a> {
    pub(crate) fn new(core: &'a mut Core, buffer: Buffer) -> Self {
        Self { core, buffer }
    }

    /// Sends it as the last part of its message.
    pub fn send(self) -> Result<()> {
        self.send_with(Flags::empty())
    }

    /// Sends it, with flags.
    pub fn send_with(mut self, flags: Flags) -> Result<()> {
        let (buffer, more) = (&mut self.buffer, flags.contains(Flags::MORE));
        self.core.sending(flags, |pattern, occasion| pattern.send_buffer(buffer, more, occasion))
    }
}

impl Core {
    pub(crate) fn buffer(&mut self, len: usize, flags: Flags) -> Result<Buffer> {
        let buffer = self.sending(flags, |pattern, occasion| pattern.buffer(len, occasion));
        buffer.inspect_err(|_| self.drop_buffer())
    }

    fn drop_buffer(&mut self) {
        if let Ok(mut engine) = self.engine() {
            engine.pattern.drop_buffer();
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.core.drop_buffer();
    }
}

impl Deref for Loan<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer.part
    }
}

impl DerefMut for Loan<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.buffer.bytes_mut()
    }
}

impl fmt::Debug for Loan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Loan({} bytes)", self.len())
    }
}
