//! ZAP: how a program judges the peers of its sockets.
//!
//! A socket asks the handler that is bound at [`ENDPOINT`] in its context. That is any REP or ROUTER
//! socket that speaks ZeroMQ's RFC 27, or a [`Handler`].
//!
//! ```
//! use farlane_mq::zap::{Credentials, Handler};
//!
//! # fn main() -> farlane_mq::Result<()> {
//! let context = farlane_mq::Context::new()?;
//! let _handler = Handler::start(&context, |request| match &request.credentials {
//!     Credentials::Plain { name, password } if password == b"open sesame" => Some(name.clone()),
//!     _ => None,
//! })?;
//! # Ok(())
//! # }
//! ```

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use farlane_fabric::parts::{self, Flag};
use rustix::fd::AsFd;
use rustix::io::Errno;

use crate::queue::Queue;
use crate::wire::frame::MORE;
use crate::wire::metadata;
use crate::{
    Context, Error, Item, Key, Message, Options, Origin, Ready, Rep, Result, Violation, poll,
};

/// Where a handler binds.
pub const ENDPOINT: &str = "inproc://zeromq.zap.01";

const VERSION: &[u8] = b"1.0";

/// Each request has a connection of its own, so all can have the same id.
const ID: &[u8] = b"1";

/// A peer that asks to be admitted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The socket's [`zap_domain`](Options::zap_domain).
    pub domain: String,
    /// The peer's IP address, or `localhost:UID:GID:PID` on `ipc://`.
    pub address: String,
    /// What it has shown.
    pub credentials: Credentials,
}

/// What a peer has shown.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Credentials {
    /// Nothing.
    Null,
    /// A name and a password, which nothing has checked.
    Plain {
        /// The name.
        name: Vec<u8>,
        /// The password.
        password: Vec<u8>,
    },
    /// A public key, which it has proved to be its own.
    Curve(Key),
}

/// A thread that judges peers, until this is dropped. After that, NULL and CURVE admit anyone.
#[derive(Debug)]
#[must_use = "dropping it stops the judging"]
pub struct Handler {
    stop: Arc<Flag>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Handler {
    /// Admits each peer for which `judge` gives a user id, which its messages then have as the
    /// [property](Origin::property) `User-Id`.
    pub fn start(
        context: &Context,
        mut judge: impl FnMut(&Request) -> Option<Vec<u8>> + Send + 'static,
    ) -> Result<Self> {
        let (mut socket, stop) = (Rep::new(context)?, Arc::new(Flag::new()?));
        socket.configure(|options| options.linger = Some(Duration::ZERO))?;
        socket.bind(ENDPOINT)?;
        let stopped = stop.clone();
        let serve = move || loop {
            let mut items = [
                Item::descriptor(stopped.as_fd(), Ready::READ),
                Item::socket(&mut socket, Ready::READ),
            ];
            poll(&mut items, None)?;
            if !items[0].ready().is_empty() {
                return Ok(());
            }
            let parts = socket.recv_parts()?;
            // A judge that panics has admitted nobody, and must be there for the next peer.
            let ask = |request| {
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| judge(&request))).ok()?
            };
            let user = parse_request(&parts).and_then(ask);
            let (id, status) =
                (parts.get(1).map_or(ID, |id| id), if user.is_some() { b"200" } else { b"400" });
            socket.send_parts([VERSION, id, status, b"", &user.unwrap_or_default(), b""])?;
        };
        let thread = parts::spawn_quiet("farlane-zap", serve);
        Ok(Self {
            stop,
            thread: Some(thread.map_err(|_| Error::system("start a thread", Errno::AGAIN))?),
        })
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        self.stop.raise();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn parse_request(parts: &[Message]) -> Option<Request> {
    let [_, _, domain, address, _, mechanism, shown @ ..] = parts else { return None };
    let credentials = match (&**mechanism, shown) {
        (b"NULL", []) => Credentials::Null,
        (b"PLAIN", [name, password]) => {
            Credentials::Plain { name: name.to_vec(), password: password.to_vec() }
        }
        (b"CURVE", [key]) => Credentials::Curve(Key((**key).try_into().ok()?)),
        _ => return None,
    };
    let [domain, address] = [domain, address].map(|text| String::from_utf8_lossy(text).into());
    Some(Request { domain, address, credentials })
}

/// A request's parts but the last, and the last.
pub(crate) fn request<'a>(
    options: &'a Options,
    address: &[u8],
    credentials: &'a [Vec<u8>],
) -> (Queue, &'a [u8]) {
    let mut parts = Queue::default();
    for part in [b"", VERSION, ID, options.zap_domain.as_bytes(), address, &options.identity] {
        parts.push(MORE, part.into());
    }
    let mut last = options.security.mechanism().as_bytes();
    for next in credentials {
        parts.push(MORE, std::mem::replace(&mut last, next).into());
    }
    (parts, last)
}

/// Gives the status of the reply that starts the queue, and notes what it says of the peer.
pub(crate) fn read_reply(reply: &mut Queue, origin: &mut Origin) -> Result<u16, Violation> {
    let mut parts: Vec<Message> = Vec::new();
    while parts.last().is_none_or(Message::more) {
        reply.pop_into(parts.push_mut(Message::new()), None);
    }
    let [delimiter, version, id, status, _, user, metadata] = &parts[..] else {
        return Err(Violation::ZapMalformed);
    };
    let status = match &**status {
        _ if !delimiter.is_empty() => return Err(Violation::ZapMalformed),
        _ if version != VERSION => return Err(Violation::ZapVersion),
        _ if id != ID => return Err(Violation::ZapRequestId),
        [hundreds @ b'2'..=b'5', b'0', b'0'] => u16::from(hundreds - b'0') * 100,
        _ => return Err(Violation::ZapStatus),
    };
    origin.add(b"User-Id", user);
    let properties = metadata::parse(metadata).ok_or(Violation::ZapMetadata)?;
    properties.into_iter().for_each(|(name, value)| origin.add(name, value));
    Ok(status)
}
