//! From the greeting to the peer's metadata, under NULL, PLAIN or CURVE.
//!
//! One end gives its metadata first: the security client, or under NULL the end that connected.
//! The other answers with its own only when it has admitted the peer, so a peer that is refused
//! has sent no message.

use std::sync::Arc;

use super::curve::{self, Cipher};
use crate::limits::MAX_IDENTITY;
use crate::wire::frame::{self, COMMAND};
use crate::wire::greeting::Greeting;
use crate::wire::metadata::{self, IDENTITY, OFFER, Offer, SOCKET_TYPE};
use crate::wire::{put_short, take_short};
use crate::{Failure, Kind, Options, Security, Violation};

/// What the handshake needs next.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Command,
    /// The ZAP handler's approval of these credentials, and then [`Handshake::approved`].
    Approval(Vec<Vec<u8>>),
    /// A look at the [`Handshake::peer`], and then [`Handshake::finish`].
    Admission,
}

enum State {
    Greeting,
    /// Each of these waits for the command of its name.
    Hello,
    Welcome(Option<curve::Client>),
    Initiate(Option<curve::Server>),
    Ready,
    Approval,
    Admission,
}

/// What the peer has said of itself.
#[derive(Debug, Default)]
pub(crate) struct Introduction {
    pub identity: Vec<u8>,
    pub offer: Option<Offer>,
    pub metadata: Vec<u8>,
}

pub(crate) struct Handshake {
    kind: Kind,
    options: Arc<Options>,
    pub offer: Offer,
    speaks_first: bool,
    state: State,
    cipher: Option<Cipher>,
    pub peer: Introduction,
    /// What is to be written to the peer.
    pub out: Vec<u8>,
}

impl Handshake {
    pub fn new(kind: Kind, options: Arc<Options>, offer: Offer, connected: bool) -> Self {
        let security = &options.security;
        let speaks_first =
            if let Security::Null = security { connected } else { !security.is_server() };
        let out = Greeting::new(security.mechanism(), security.is_server()).0.into();
        let (state, peer) = (State::Greeting, Introduction::default());
        Self { kind, options, offer, speaks_first, state, cipher: None, peer, out }
    }

    pub fn greeted(&mut self, greeting: &Greeting) -> Result<Step, Failure> {
        let options = self.options.clone();
        if !greeting.has_mechanism(options.security.mechanism()) {
            return Err(Violation::Mechanism.into());
        }
        let mut hello = Vec::new();
        self.state = match &options.security {
            Security::Null if options.zap_domain.is_empty() => return Ok(self.approved()),
            Security::Null => return Ok(self.ask(Vec::new())),
            Security::PlainServer | Security::CurveServer(_) => State::Hello,
            Security::PlainClient { name, password } => {
                put_short(&mut hello, name);
                put_short(&mut hello, password);
                State::Welcome(None)
            }
            Security::CurveClient { keys, server } => {
                State::Welcome(Some(curve::Client::hello(keys, server, &mut hello)))
            }
        };
        if self.speaks_first {
            self.say(b"HELLO", &hello);
        }
        Ok(Step::Command)
    }

    /// Takes the body of a frame.
    pub fn hear(&mut self, mut body: &[u8]) -> Result<Step, Failure> {
        let name = take_short(&mut body).ok_or(Violation::MalformedCommand)?;
        let (mut data, mut answer, options) = (body.to_vec(), Vec::new(), self.options.clone());
        match (name, std::mem::replace(&mut self.state, State::Admission), &options.security) {
            (b"ERROR", ..) => Err(refusal(body)),
            (b"HELLO", State::Hello, Security::CurveServer(keys)) => {
                let server = curve::Server::welcome(keys, &mut data, &mut answer)?;
                Ok(self.answer(b"WELCOME", &answer, State::Initiate(Some(server))))
            }
            (b"HELLO", State::Hello, _) => match [(); 2].map(|()| take_short(&mut body)) {
                [Some(name), Some(password)] if body.is_empty() => {
                    Ok(self.ask(vec![name.into(), password.into()]))
                }
                _ => Err(Violation::MalformedHello.into()),
            },
            (b"WELCOME", State::Welcome(Some(client)), _) => {
                self.cipher = Some(client.initiate(&mut data, &self.metadata(), &mut answer)?);
                Ok(self.answer(b"INITIATE", &answer, State::Ready))
            }
            (b"WELCOME", State::Welcome(None), _) if !body.is_empty() => {
                Err(Violation::MalformedWelcome.into())
            }
            (b"WELCOME", State::Welcome(None), _) => {
                Ok(self.answer(b"INITIATE", &self.metadata(), State::Ready))
            }
            (b"INITIATE", State::Initiate(Some(server)), _) => {
                let (cipher, client, metadata) = server.read_initiate(&mut data)?;
                self.cipher = Some(cipher);
                self.introduce(metadata).map(|_| self.ask(vec![client.0.into()]))
            }
            (b"INITIATE", State::Initiate(None), _) => self.introduce(data),
            (b"READY", State::Ready, _) => match &mut self.cipher {
                Some(cipher) => {
                    let metadata = curve::Client::read_ready(cipher, &mut data)?;
                    self.introduce(metadata)
                }
                None => self.introduce(data),
            },
            _ => Err(Violation::UnexpectedCommand.into()),
        }
    }

    pub fn approved(&mut self) -> Step {
        match self.options.security {
            Security::PlainServer => self.answer(b"WELCOME", &[], State::Initiate(None)),
            Security::Null if self.speaks_first => {
                self.answer(b"READY", &self.metadata(), State::Ready)
            }
            Security::Null => {
                self.state = State::Ready;
                Step::Command
            }
            _ => Step::Admission,
        }
    }

    /// Tells the peer not to try again.
    pub fn refuse(&mut self, reason: &str) {
        let mut data = Vec::new();
        put_short(&mut data, reason.as_bytes());
        self.say(b"ERROR", &data);
    }

    /// Has the last word if it is this end's, and gives the cipher for what follows.
    pub fn finish(&mut self) -> Option<Cipher> {
        if !self.speaks_first {
            let mut ready = self.metadata();
            if let Some(cipher) = &mut self.cipher {
                curve::Server::ready(cipher, &std::mem::take(&mut ready), &mut ready);
            }
            self.say(b"READY", &ready);
        }
        self.cipher.take()
    }

    fn metadata(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        metadata::put(&mut bytes, SOCKET_TYPE, self.kind.name().as_bytes());
        if self.kind.has_identity() {
            metadata::put(&mut bytes, IDENTITY, &self.options.identity);
        }
        if self.speaks_first || self.peer.offer.is_some() {
            metadata::put(&mut bytes, OFFER, &self.offer.to_bytes());
        }
        bytes
    }

    fn introduce(&mut self, bytes: Vec<u8>) -> Result<Step, Failure> {
        let properties = metadata::parse(&bytes).ok_or(Violation::Metadata)?;
        let find = |wanted| {
            let found = properties.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|&(_, value)| value)
        };
        let suits = |name: &[u8]| {
            Kind::ALL.iter().any(|&kind| kind.name().as_bytes() == name && self.kind.suits(kind))
        };
        if !find(SOCKET_TYPE).is_none_or(suits) {
            self.refuse("the two kinds of socket do not go together");
            return Err(Violation::WrongKind.into());
        }
        let identity = find(IDENTITY).unwrap_or_default().to_vec();
        if identity.len() > MAX_IDENTITY {
            return Err(Violation::Metadata.into());
        }
        let offer = find(OFFER).and_then(Offer::parse);
        self.peer = Introduction { identity, offer, metadata: bytes };
        Ok(Step::Admission)
    }

    fn ask(&mut self, credentials: Vec<Vec<u8>>) -> Step {
        self.state = State::Approval;
        Step::Approval(credentials)
    }

    fn answer(&mut self, name: &[u8], data: &[u8], next: State) -> Step {
        self.say(name, data);
        self.state = next;
        Step::Command
    }

    fn say(&mut self, name: &[u8], data: &[u8]) {
        frame::put(&mut self.out, COMMAND, &[&[name.len() as u8], name, data]);
    }
}

/// What an ERROR means. libzmq gives the ZAP handler's status as the reason.
fn refusal(mut data: &[u8]) -> Failure {
    match take_short(&mut data) {
        Some(b"300") => Failure::Denied(300),
        Some(b"400") => Failure::Denied(400),
        Some(b"500") => Failure::Denied(500),
        Some(_) => Violation::Refused.into(),
        None => Violation::MalformedError.into(),
    }
}

#[cfg(test)]
mod tests;
