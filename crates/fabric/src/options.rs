//! The settings of a connection.

use std::time::Duration;

use crate::limits::{
    CREDIT_BYTES, CREDIT_MESSAGES, MAX_CREDIT_BYTES, MAX_CREDIT_MESSAGES, MAX_GREETING,
    MAX_MESSAGE, SILENCE, TICK,
};
use crate::wire::handshake::Terms;
use crate::{Error, Peer, RemoteKey, Result};

/// Settings for one connection, or for all that a listener accepts.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) timeout: Option<Duration>,
    pub(crate) terms: Terms,
    /// A connection is reported only once something arrives on it, so that peers can come and
    /// go without a trace while the program never polls.
    pub(crate) quiet: bool,
    /// Connections start [paused](crate::Poller::pause).
    pub(crate) paused: bool,
    pub(crate) any_name: bool,
    pub(crate) relay: bool,
    pub(crate) checks_tenants: bool,
    pub(crate) behalf: Option<Peer>,
    /// The key that the greeting offers, which every admitted peer may use.
    pub(crate) published: Option<RemoteKey>,
}

impl Default for Options {
    fn default() -> Self {
        let terms = Terms {
            credit_messages: CREDIT_MESSAGES,
            credit_bytes: CREDIT_BYTES,
            max_message: MAX_MESSAGE as u64,
            silence_ms: SILENCE.as_millis() as u64,
            greeting: Vec::new(),
            read_only: false,
        };
        Self {
            timeout: None,
            terms,
            quiet: false,
            paused: false,
            any_name: false,
            relay: false,
            checks_tenants: false,
            behalf: None,
            published: None,
        }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long to wait for a listener to appear; by default for ever. Zero means one attempt.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Bytes that an admitted peer finds in [`Info::greeting`](crate::Info::greeting), such as
    /// a descriptor.
    pub fn greeting(mut self, greeting: impl Into<Vec<u8>>) -> Self {
        self.terms.greeting = greeting.into();
        self
    }

    /// How much the peer may send beyond what the program has taken. The last message may pass
    /// `bytes`, so a connection holds at most `bytes` plus [`max_message`](Self::max_message).
    pub fn credit(mut self, messages: u32, bytes: u64) -> Self {
        (self.terms.credit_messages, self.terms.credit_bytes) = (messages, bytes);
        self
    }

    /// The largest message that the peer may send; by default [`MAX_MESSAGE`].
    pub fn max_message(mut self, bytes: usize) -> Self {
        self.terms.max_message = bytes as u64;
        self
    }

    /// How long a peer on the network may say nothing; by default [`SILENCE`], and at least 1 s.
    pub fn silence(mut self, silence: Duration) -> Self {
        self.terms.silence_ms = u64::try_from(silence.as_millis()).unwrap_or(u64::MAX);
        self
    }

    /// Makes a listener that has a local name accept whatever name a peer asks for, as one
    /// without a name does. [`Info::name`](crate::Info::name) says which it was.
    #[doc(hidden)]
    pub fn any_name(mut self, any: bool) -> Self {
        self.any_name = any;
        self
    }

    /// For both connections of a process that [offers](crate::RegionBuilder::reexport) one peer's
    /// memory to another, and must not copy it.
    ///
    /// On shm, an import keeps its file open, so that the next peer can map it too. On tcp, even
    /// the smallest transfer goes straight between the socket and the region, at the cost of a
    /// system call or two for each frame; and the answer to a small write waits to go with the
    /// next message, until the poller finds the connection idle.
    #[doc(hidden)]
    pub fn relay(mut self, relay: bool) -> Self {
        self.relay = relay;
        self
    }

    /// Makes a listener admit every tenant, for a program that asks [`Peer::access`] before it
    /// does anything for one. Otherwise a tenant needs a permit for the listener's name.
    pub fn checks_tenants(mut self, checks: bool) -> Self {
        self.checks_tenants = checks;
        self
    }

    /// For a connection that is made for another peer: the listener allows only what both this
    /// end's credential and that peer's do, and ends the connection if either is revoked.
    #[doc(hidden)]
    pub fn on_behalf_of(mut self, peer: &Peer) -> Self {
        self.behalf = Some(peer.clone());
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        let terms = &self.terms;
        Error::at_most("bytes in a greeting", terms.greeting.len(), MAX_GREETING)?;
        Error::at_most("bytes in a message", terms.max_message as usize, MAX_MESSAGE)?;
        Error::at_most(
            "messages of credit",
            terms.credit_messages as usize,
            MAX_CREDIT_MESSAGES as usize,
        )?;
        Error::at_most("bytes of credit", terms.credit_bytes as usize, MAX_CREDIT_BYTES as usize)?;
        if terms.credit_messages == 0 || terms.credit_bytes == 0 {
            return Err(Error::invalid("credit must allow at least one message and one byte"));
        }
        if Duration::from_millis(terms.silence_ms) < TICK * 4 {
            return Err(Error::invalid("the silence that a peer is allowed must be at least 1 s"));
        }
        Ok(())
    }
}
