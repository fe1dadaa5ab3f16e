//! Messages on their way out, gathered from records and held while the peer gives no credit.

use std::collections::VecDeque;

use farlane_fabric::{ConnectionId, Error, Poller, Result};
use serde::Serialize;

use crate::limits::MAX_REQUEST_MESSAGE;
use crate::wire::control;

/// What keeping a message takes besides its bytes.
const OVERHEAD: usize = 64;

#[derive(Default)]
pub(crate) struct Outlet {
    /// Whole messages, and the memory that they take.
    sealed: VecDeque<Vec<u8>>,
    held: usize,
    /// The message that records are being added to.
    open: Vec<u8>,
}

impl Outlet {
    /// Adds a record, and gives the room for the `carried` bytes that follow its head.
    #[inline]
    pub fn record(&mut self, head: &[u8], carried: usize) -> &mut [u8] {
        if self.open.len() + head.len() + carried > MAX_REQUEST_MESSAGE {
            self.seal();
        }
        self.open.extend_from_slice(head);
        let start = self.open.len();
        self.open.resize(start + carried, 0);
        &mut self.open[start..]
    }

    /// Sends a control message, after all that was added before.
    pub fn say(&mut self, poller: &mut Poller, to: ConnectionId, message: &impl Serialize) {
        self.seal();
        self.open.extend(control::encode(message));
        self.seal();
        self.send(poller, to);
    }

    /// Sends a whole message that is another's, and copies it only if it has to wait.
    #[inline]
    pub fn pass_on(
        &mut self,
        message: &[u8],
        send: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<()> {
        if self.held > 0 || !is_taken(send(message))? {
            self.open.extend_from_slice(message);
            self.seal();
        }
        Ok(())
    }

    /// Sends as much as there is credit for. Call it again when the connection is ready. Whatever
    /// else goes wrong ends the connection, which the poller then reports.
    #[inline]
    pub fn send(&mut self, poller: &mut Poller, to: ConnectionId) {
        if self.send_with(|message| poller.send(to, message)).is_err() {
            poller.abort(to);
        }
    }

    #[inline]
    pub fn send_with(&mut self, mut send: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        while let Some(message) = self.sealed.front()
            && is_taken(send(message))?
        {
            self.held -= message.len() + OVERHEAD;
            self.sealed.pop_front();
        }
        if !self.open.is_empty() && self.held == 0 && is_taken(send(&self.open))? {
            self.open.clear();
        }
        self.seal();
        Ok(())
    }

    /// The memory of the whole messages that have not gone.
    #[inline]
    pub fn held(&self) -> usize {
        self.held
    }

    #[inline]
    fn seal(&mut self) {
        if !self.open.is_empty() {
            self.held += self.open.len() + OVERHEAD;
            self.sealed.push_back(self.open.to_vec());
            self.open.clear();
        }
    }
}

/// False if the message must be offered again.
#[inline]
fn is_taken(sent: Result<()>) -> Result<bool> {
    match sent {
        Err(Error::Full) => Ok(false),
        sent => sent.map(|()| true),
    }
}
