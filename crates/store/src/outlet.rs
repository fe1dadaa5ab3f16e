//! Messages on their way out, gathered from records and held while the peer gives no credit.

use std::collections::VecDeque;

use farlane_fabric::{ConnectionId, Error, Poller};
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
        self.pass_on(poller, to, &control::encode(message));
    }

    /// Sends a whole message, after all that was added before.
    #[inline]
    pub fn pass_on(&mut self, poller: &mut Poller, to: ConnectionId, message: &[u8]) {
        self.send(poller, to);
        if self.held > 0 || !offer(poller, to, message) {
            self.open.extend_from_slice(message);
            self.seal();
        }
    }

    /// Sends as much as there is credit for. Call it again when the connection is ready.
    #[inline]
    pub fn send(&mut self, poller: &mut Poller, to: ConnectionId) {
        while let Some(sent) = self.sealed.pop_front_if(|message| offer(poller, to, message)) {
            self.held -= sent.len() + OVERHEAD;
        }
        if !self.open.is_empty() && self.held == 0 && offer(poller, to, &self.open) {
            self.open.clear();
        }
        self.seal();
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

/// False if the message must be offered again. Whatever else goes wrong ends the connection,
/// which the poller then reports.
#[inline]
fn offer(poller: &mut Poller, to: ConnectionId, message: &[u8]) -> bool {
    match poller.send(to, message) {
        Ok(()) => {}
        Err(Error::Full) => return false,
        Err(_) => poller.abort(to),
    }
    true
}
