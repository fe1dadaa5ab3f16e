//! The settings of a socket.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use crate::limits::{MARK, MAX_IDENTITY, MAX_MESSAGE, RECEIVE_BYTES, SEND_BYTES};
use crate::{Error, Key, Keypair, Result};

/// A socket's settings, with libzmq's defaults. Change them with
/// [`Socket::configure`](crate::Socket::configure).
///
/// Those that shape a connection, from `identity` down, hold for the binds and connects that come
/// after. The others hold at once. A time of `None` means for ever.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The messages that wait here for one peer before a send waits or drops; 0 for no mark.
    pub send_mark: usize,
    /// The messages that wait here from one peer, which is a farlane peer's credit; 0 for no mark.
    pub receive_mark: usize,
    /// The bytes that wait here for one peer, plus one message.
    pub send_bytes: usize,
    /// The bytes that wait here from all peers together, plus one message. Inproc is not counted.
    pub receive_bytes: usize,
    /// How long a send waits for room.
    pub send_timeout: Option<Duration>,
    /// How long a receive waits for a message.
    pub receive_timeout: Option<Duration>,
    /// How long unsent messages are kept trying after the socket is dropped.
    pub linger: Option<Duration>,
    /// A signal ends a wait with [`Error::Interrupted`].
    pub interruptible: bool,
    /// Keep only the newest message for and from each peer. It suits messages of one part, and
    /// holds for PUB, SUB, PUSH, PULL and DEALER.
    pub conflate: bool,

    /// ROUTER: a message for nobody is an error, and one for a full peer waits. Else both are dropped.
    pub mandatory: bool,
    /// ROUTER: a peer with an identity that is taken replaces the earlier one. Else it is refused.
    pub handover: bool,
    /// ROUTER, DEALER, REQ: send each new peer an empty message.
    pub probe: bool,
    /// ROUTER, STREAM: what to call the peer of the next connect, which uses this up.
    pub peer_identity: Option<Vec<u8>>,
    /// STREAM: receive an empty message when a peer comes or goes.
    pub notify: bool,
    /// REQ: a new request may abandon the last one.
    pub relaxed: bool,
    /// REQ: number the requests, and take only the reply to the last.
    pub correlate: bool,
    /// PUB, XPUB: wait for a full subscriber. Else it misses the message.
    pub no_drop: bool,
    /// PUB, XPUB, SUB: a topic picks the messages that do not start with it.
    pub invert: bool,
    /// XPUB: receive every subscription, and not only the first to its topic.
    pub every_subscription: bool,
    /// XPUB: receive every cancellation, and not only the last of its topic.
    pub every_cancellation: bool,
    /// XPUB: subscriptions do nothing until [granted](crate::Socket::grant).
    pub manual: bool,
    /// XPUB: the first message for each new subscriber, unless it is empty.
    pub welcome: Vec<u8>,

    /// What a ROUTER calls this socket. If it is empty, the ROUTER makes one up.
    pub identity: Vec<u8>,
    /// How peers are admitted, and whether messages are encrypted.
    pub security: Security,
    /// What the [ZAP handler](crate::zap) is told. NULL asks it only if this is not empty.
    pub zap_domain: String,
    /// The longest part that a peer may send.
    pub max_part: usize,
    /// Queue nothing for an endpoint until it is connected.
    pub immediate: bool,
    /// Move from ZMTP to a faster lane where the peer can. `FARLANE_LANE=tcp` overrules it.
    pub moves: bool,
    /// The pause before connecting again; `None` not to.
    pub reconnect: Option<Duration>,
    /// If this is longer than `reconnect`, the pause doubles up to it.
    pub reconnect_max: Duration,
    /// How long one attempt to connect may take, if less than the kernel allows.
    pub connect_timeout: Option<Duration>,
    /// How long a peer has for its handshake.
    pub handshake_timeout: Option<Duration>,
    /// How often peers are pinged; `None` not to.
    pub heartbeat: Option<Duration>,
    /// How long a pinged peer may stay silent, if not `heartbeat`. Zero means for ever.
    pub heartbeat_timeout: Option<Duration>,
    /// How long the peer is asked to bear this end's silence; zero not to ask.
    pub heartbeat_ttl: Duration,
    /// What is asked of the kernel for `tcp://` and `ipc://`.
    pub network: Network,
}

/// Settings of the kernel's sockets. `None` leaves the kernel's default.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Network {
    /// `*` binds IPv6 as well as IPv4, and names resolve to either.
    pub ipv6: bool,
    /// The connections that may wait to be accepted; by default as many as the kernel allows.
    pub backlog: Option<i32>,
    /// `SO_SNDBUF`. It also bounds what is queued beyond the send mark.
    pub send_buffer: Option<usize>,
    /// `SO_RCVBUF`.
    pub receive_buffer: Option<usize>,
    /// The IP type of service.
    pub type_of_service: u8,
    /// `SO_BINDTODEVICE`, unless it is empty.
    pub device: String,
    /// `SO_KEEPALIVE`.
    pub keepalive: Option<bool>,
    /// `TCP_KEEPIDLE`.
    pub keepalive_idle: Option<Duration>,
    /// `TCP_KEEPINTVL`.
    pub keepalive_interval: Option<Duration>,
    /// `TCP_KEEPCNT`.
    pub keepalive_count: Option<u32>,
    /// `TCP_USER_TIMEOUT`.
    pub retransmit_timeout: Option<Duration>,
    /// The SOCKS5 proxy through which `tcp://` connects, as `[SOURCE:PORT;]HOST:PORT`, unless it is
    /// empty. Such a connection never moves.
    pub socks: String,
    /// The file of an `ipc://` endpoint stays when its socket goes, unless its name was `*`.
    pub leaves_file: bool,
    /// Which of the connections that a bind accepts are kept.
    pub filter: Option<Filter>,
}

/// Judges a connection by its kernel socket, before a byte is read. The socket waits meanwhile.
#[derive(Clone)]
pub struct Filter(pub(crate) Arc<dyn Fn(BorrowedFd) -> bool + Send + Sync>);

impl Filter {
    /// One that keeps a connection if `admits` says so.
    pub fn new(admits: impl Fn(BorrowedFd) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(admits))
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Filter(..)")
    }
}

/// One of ZMTP's mechanisms, and this end's side of it. Either side may bind.
#[derive(Clone, Default)]
#[non_exhaustive]
pub enum Security {
    /// Anyone may connect, unless a ZAP handler objects.
    #[default]
    Null,
    /// A ZAP handler judges each peer's name and password. Without one, nobody is admitted.
    PlainServer,
    /// Gives a name and a password, unencrypted.
    PlainClient {
        /// The name.
        name: Vec<u8>,
        /// The password.
        password: Vec<u8>,
    },
    /// Encrypts for anyone who knows the public key, unless a ZAP handler objects to theirs.
    CurveServer(Keypair),
    /// Encrypts for the one server that has the key.
    CurveClient {
        /// This end's keys.
        keys: Keypair,
        /// The server's public key.
        server: Key,
    },
}

impl Security {
    /// The mechanism's name in ZMTP and ZAP.
    pub fn mechanism(&self) -> &'static str {
        match self {
            Self::Null => "NULL",
            Self::PlainServer | Self::PlainClient { .. } => "PLAIN",
            Self::CurveServer(_) | Self::CurveClient { .. } => "CURVE",
        }
    }

    pub(crate) fn is_server(&self) -> bool {
        matches!(self, Self::PlainServer | Self::CurveServer(_))
    }
}

impl fmt::Debug for Security {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.mechanism())
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            send_mark: MARK,
            receive_mark: MARK,
            send_bytes: SEND_BYTES,
            receive_bytes: RECEIVE_BYTES,
            send_timeout: None,
            receive_timeout: None,
            linger: None,
            interruptible: false,
            conflate: false,
            mandatory: false,
            handover: false,
            probe: false,
            peer_identity: None,
            notify: true,
            relaxed: false,
            correlate: false,
            no_drop: false,
            invert: false,
            every_subscription: false,
            every_cancellation: false,
            manual: false,
            welcome: Vec::new(),
            identity: Vec::new(),
            security: Security::Null,
            zap_domain: String::new(),
            max_part: MAX_MESSAGE,
            immediate: false,
            moves: true,
            reconnect: Some(Duration::from_millis(100)),
            reconnect_max: Duration::ZERO,
            connect_timeout: None,
            handshake_timeout: Some(Duration::from_secs(30)),
            heartbeat: None,
            heartbeat_timeout: None,
            heartbeat_ttl: Duration::ZERO,
            network: Network::default(),
        }
    }
}

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        let peer_identity = self.peer_identity.as_deref().unwrap_or_default();
        Error::at_most("bytes in an identity", self.identity.len(), MAX_IDENTITY)?;
        Error::at_most("bytes in an identity", peer_identity.len(), MAX_IDENTITY)?;
        Error::at_most("bytes in a ZAP domain", self.zap_domain.len(), MAX_IDENTITY)?;
        if let Security::PlainClient { name, password } = &self.security {
            Error::at_most("bytes in a name", name.len(), MAX_IDENTITY)?;
            Error::at_most("bytes in a password", password.len(), MAX_IDENTITY)?;
        }
        if self.send_bytes == 0 || self.receive_bytes == 0 {
            return Err(Error::invalid("a limit of 0 bytes lets nothing through; give 1 or more"));
        }
        if self.heartbeat == Some(Duration::ZERO) {
            return Err(Error::invalid(
                "a heartbeat needs an interval; give None for no heartbeat",
            ));
        }
        Ok(())
    }
}
