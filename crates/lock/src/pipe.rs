//! Notes on a connection: a line of JSON each, cut into messages anywhere.

use farlane_fabric::{ConnectionId, Poller};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// What every listener for locks takes in one message.
const MESSAGE: usize = 32 << 10;

/// The bytes of a note, and of all that wait to be sent. A listing of a switch's every slot fits.
const BACKLOG: usize = 128 << 20;

pub(crate) struct Pipe {
    pub connection: ConnectionId,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
}

/// The other end says what makes no sense, or does not read.
pub(crate) struct Broken;

impl Pipe {
    pub fn new(connection: ConnectionId) -> Self {
        Self { connection, inbox: Vec::new(), outbox: Vec::new() }
    }

    /// Sends these after any that are waiting, as far as there is credit.
    #[inline]
    pub fn send(
        &mut self,
        notes: &mut Vec<impl Serialize>,
        poller: &mut Poller,
    ) -> Result<(), Broken> {
        if notes.is_empty() && self.outbox.is_empty() {
            return Ok(());
        }
        for note in notes.drain(..) {
            serde_json::to_writer(&mut self.outbox, &note).expect("notes are plain data");
            self.outbox.push(b'\n');
        }
        let sent =
            self.outbox.chunks(MESSAGE).take_while(|it| poller.send(self.connection, it).is_ok());
        self.outbox.drain(..sent.map(<[u8]>::len).sum::<usize>());
        if self.outbox.len() > BACKLOG { Err(Broken) } else { Ok(()) }
    }

    #[cfg(feature = "switch")]
    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    /// The notes that this message completes.
    pub fn receive<T: DeserializeOwned>(&mut self, message: &[u8]) -> Result<Vec<T>, Broken> {
        let mut notes = Vec::new();
        for piece in message.split_inclusive(|&byte| byte == b'\n') {
            self.inbox.extend_from_slice(piece);
            if piece.ends_with(b"\n") {
                notes.push(
                    serde_json::from_slice(&std::mem::take(&mut self.inbox)).or(Err(Broken))?,
                );
            }
        }
        if self.inbox.len() > BACKLOG { Err(Broken) } else { Ok(notes) }
    }
}
