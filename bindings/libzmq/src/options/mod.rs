//! `zmq_setsockopt` and `zmq_getsockopt`.
//!
//! Most options are a row in the table of `numbers`. Those of `security` and `filters` depend on
//! each other.

mod filters;
mod numbers;
mod security;

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};

use farlane_fabric::parts::lock;
use farlane_mq::limits::{MAX_IDENTITY, MAX_MESSAGE};
use farlane_mq::{self as mq, Kind, Options};
use filters::Filters;
use numbers::NUMBERS;
use security::Mechanism;

use crate::abi::{Array, Errno, Result, millis, status};
use crate::context::Defaults;
use crate::handle::Handle;
use crate::socket::{self, Claim, Socket};
use crate::zmq;

/// What the program has set, where farlane's own options could not give it back as it was.
pub struct Settings {
    numbers: [c_int; NUMBERS.len()],
    affinity: u64,
    max_part: i64,
    /// The context's bound on that.
    most: usize,
    mechanism: Mechanism,
    filters: Filters,
    /// The `ZMQ_USE_FD` that no bind has taken yet.
    pub listener: Option<RawFd>,
}

impl Settings {
    pub fn new(socket: &mut mq::Socket, defaults: Defaults) -> Result<Self> {
        let is_bounded = defaults.max_part < c_int::MAX;
        let mut settings = Self {
            numbers: NUMBERS.each_ref().map(|number| number.default),
            affinity: 0,
            max_part: -1,
            most: if is_bounded { defaults.max_part as usize } else { MAX_MESSAGE },
            mechanism: Mechanism::default(),
            filters: Filters::default(),
            listener: None,
        };
        socket.configure(|options| options.max_part = settings.most)?;
        settings.set_number(socket, zmq::RCVHWM, settings.number(zmq::RCVHWM)?)?;
        settings.set_number(socket, zmq::IPV6, defaults.ipv6.into())?;
        if !defaults.blocky || socket.options()?.linger.is_some() {
            settings.set_number(socket, zmq::LINGER, 0)?;
        }
        Ok(settings)
    }

    fn set_number(&mut self, socket: &mut mq::Socket, option: c_int, value: c_int) -> Result<()> {
        let (index, number) = numbers::find(option)?;
        Errno::INVAL.unless(number.takes(socket.kind()?, value))?;
        socket.configure(|options| (number.apply)(options, value))?;
        self.numbers[index] = value;
        Ok(())
    }

    fn number(&self, option: c_int) -> Result<c_int> {
        let (index, number) = numbers::find(option)?;
        Errno::INVAL.unless(number.is_readable()).map(|()| self.numbers[index])
    }
}

/// An option's value as C gave it. A null pointer is not the same as no bytes.
#[derive(Clone, Copy)]
struct Value<'a>(Option<&'a [u8]>);

impl<'a> Value<'a> {
    fn bytes(self) -> &'a [u8] {
        self.0.unwrap_or_default()
    }

    fn exactly<const N: usize>(self) -> Result<[u8; N]> {
        self.bytes().try_into().or(Err(Errno::INVAL))
    }

    fn int(self) -> Result<c_int> {
        self.exactly().map(c_int::from_ne_bytes)
    }

    fn switch(self) -> Result<bool> {
        self.int()
            .and_then(|value| Errno::INVAL.unless(matches!(value, 0 | 1)).map(|()| value == 1))
    }

    /// From 1 to 255 bytes.
    fn short(self) -> Result<&'a [u8]> {
        self.0.filter(|bytes| (1..=MAX_IDENTITY).contains(&bytes.len())).ok_or(Errno::INVAL)
    }

    /// Short text, which C may have counted the zero after.
    fn text(self) -> Result<&'a str> {
        let text = str::from_utf8(self.short()?).or(Err(Errno::INVAL))?;
        Ok(text.strip_suffix('\0').unwrap_or(text))
    }

    /// Likewise, or a null pointer to clear it.
    fn text_or_none(self) -> Result<&'a str> {
        if self.0.is_none() { Ok("") } else { self.text() }
    }
}

/// Where C wants an option's value, and its length.
struct Reply<'a> {
    room: &'a mut [MaybeUninit<u8>],
    len: &'a mut usize,
}

impl Reply<'_> {
    /// Zeros fill the rest.
    fn bytes(self, bytes: &[u8]) -> Result<()> {
        let (start, rest) = self.room.split_at_mut_checked(bytes.len()).ok_or(Errno::INVAL)?;
        *self.len = start.write_copy_of_slice(bytes).len();
        rest.fill(MaybeUninit::new(0));
        Ok(())
    }

    fn exactly(self, bytes: &[u8]) -> Result<()> {
        Errno::INVAL.unless(self.room.len() == bytes.len()).and_then(|()| self.bytes(bytes))
    }

    fn int(self, value: impl Into<c_int>) -> Result<()> {
        self.exactly(&value.into().to_ne_bytes())
    }

    /// libzmq gives these few into any room that is large enough.
    fn state(self, value: impl Into<c_int>) -> Result<()> {
        self.bytes(&value.into().to_ne_bytes())
    }

    fn text(self, text: impl AsRef<[u8]>) -> Result<()> {
        self.bytes(&[text.as_ref(), &[0]].concat())
    }
}

impl Claim {
    fn configure(&mut self, change: impl FnOnce(&mut Options)) -> Result<()> {
        self.call(|socket| socket.configure(change))
    }

    fn set(&mut self, option: c_int, value: Value) -> Result<()> {
        let kind = self.call(mq::Socket::kind)?;
        let state = &mut **self;
        let (socket, settings) = (&mut state.socket, &mut state.settings);
        match (option, kind) {
            (zmq::SUBSCRIBE | zmq::UNSUBSCRIBE, _) => {
                self.set_topic(option == zmq::SUBSCRIBE, value.bytes())
            }
            (zmq::XPUB_WELCOME_MSG, Kind::Pub | Kind::XPub) => {
                self.configure(|it| it.welcome = value.bytes().into())
            }
            (zmq::ROUTING_ID, _) => {
                value.short().and_then(|id| self.configure(|it| it.identity = id.into()))
            }
            (zmq::CONNECT_ROUTING_ID, Kind::Router | Kind::Stream) => {
                value.short().and_then(|id| self.configure(|it| it.peer_identity = Some(id.into())))
            }
            (zmq::ROUTER_RAW, _) => self.set_raw(value.int()?),
            (zmq::ZAP_DOMAIN, _) => {
                let domain = str::from_utf8(value.short()?).or(Err(Errno::INVAL))?;
                self.configure(|it| it.zap_domain = domain.into())
            }
            (zmq::SOCKS_PROXY, _) => value
                .text_or_none()
                .and_then(|proxy| self.configure(|it| it.network.socks = proxy.into())),
            (zmq::BINDTODEVICE, _) if value.bytes().len() <= libc::IFNAMSIZ => value
                .text_or_none()
                .and_then(|name| self.configure(|it| it.network.device = name.into())),
            (zmq::AFFINITY, _) => {
                value.exactly().map(|it| settings.affinity = u64::from_ne_bytes(it))
            }
            (zmq::MAXMSGSIZE, _) => {
                settings.max_part = i64::from_ne_bytes(value.exactly()?);
                let most = settings.most.min(settings.max_part.try_into().unwrap_or(usize::MAX));
                self.configure(|it| it.max_part = most)
            }
            (zmq::IPV4ONLY, _) => settings.set_number(socket, zmq::IPV6, (!value.switch()?).into()),
            (zmq::USE_FD, _) => {
                settings.set_number(socket, option, value.int()?)?;
                value.int().map(|fd| settings.listener = Some(fd).filter(|&fd| fd >= 0))
            }
            (zmq::PLAIN_SERVER..=zmq::CURVE_SERVERKEY, _) => {
                let security = settings.mechanism.set(option, value)?;
                self.configure(|it| it.security = security)
            }
            (zmq::TCP_ACCEPT_FILTER | zmq::IPC_FILTER_PID..=zmq::IPC_FILTER_GID, _) => {
                let filter =
                    settings.filters.set(option, value, settings.number(zmq::IPV6)? == 1)?;
                self.configure(|it| it.network.filter = Some(filter))
            }
            _ => settings.set_number(socket, option, value.int()?),
        }
    }

    fn set_topic(&mut self, adds: bool, topic: &[u8]) -> Result<()> {
        let outcome = match (self.socket.kind()?, adds) {
            (Kind::Sub, true) => self.socket.subscribe(topic),
            (Kind::Sub, false) => self.socket.unsubscribe(topic),
            _ => self.socket.grant(topic, adds),
        };
        match outcome.map_err(|error| self.fail(error)) {
            Err(errno) if errno != Errno::TERM => Err(Errno::INVAL),
            outcome => outcome,
        }
    }

    /// A raw ROUTER is a STREAM, so one that has no endpoint yet is exchanged for that.
    fn set_raw(&mut self, value: c_int) -> Result<()> {
        let kind = if value > 0 { Kind::Stream } else { Kind::Router };
        Errno::INVAL.unless(self.outer.number == zmq::ROUTER && value >= 0)?;
        if self.socket.kind()? != kind {
            Errno::INVAL.unless(self.is_unused)?;
            let (mut other, options) =
                (socket::open(&self.outer.seat.0.context, kind)?, self.socket.options()?);
            other.configure(|it| it.clone_from(&options))?;
            self.socket = other;
        }
        Ok(())
    }

    fn get(&mut self, option: c_int, reply: Reply) -> Result<()> {
        let settings = &self.settings;
        match option {
            zmq::RCVMORE => reply.state(self.has_more),
            zmq::EVENTS => reply.state(self.call(mq::Socket::ready)?.bits()),
            zmq::FD => {
                self.is_unused = false;
                reply.state(self.call(|socket| socket.descriptor().map(|fd| fd.as_raw_fd()))?)
            }
            zmq::THREAD_SAFE => reply.state(false),
            zmq::TYPE => reply.int(self.outer.number),
            zmq::LAST_ENDPOINT => reply.text(&self.last_endpoint),
            zmq::ROUTING_ID => {
                // That is how a STREAM tells what it calls the peer that it has just connected to.
                let is_stream = self.socket.kind()? == Kind::Stream;
                let newest = self.socket.newest_peer()?.filter(|_| is_stream);
                reply.bytes(newest.as_ref().unwrap_or(&self.socket.options()?.identity))
            }
            zmq::ZAP_DOMAIN => reply.text(&self.socket.options()?.zap_domain),
            zmq::SOCKS_PROXY => reply.text(&self.socket.options()?.network.socks),
            zmq::BINDTODEVICE => reply.text(&self.socket.options()?.network.device),
            zmq::AFFINITY => reply.exactly(&settings.affinity.to_ne_bytes()),
            zmq::MAXMSGSIZE => reply.exactly(&settings.max_part.to_ne_bytes()),
            zmq::INVERT_MATCHING => reply.int(settings.number(option)? != 0),
            zmq::IPV4ONLY => reply.int(settings.number(zmq::IPV6)? == 0),
            // ZMTP carries tenths of a second.
            zmq::HEARTBEAT_TTL => reply.int(settings.number(option)? / 100 * 100),
            zmq::MECHANISM..=zmq::CURVE_SERVERKEY => settings.mechanism.get(option, reply),
            _ => reply.int(settings.number(option)?),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn zmq_setsockopt(
    socket: Handle<Socket>,
    option: c_int,
    bytes: Array<u8>,
    len: usize,
) -> c_int {
    status(|| {
        let outer = socket.get()?;
        // SAFETY: the length is the array's.
        let given = unsafe { bytes.slice(len) }.or(Err(Errno::INVAL))?;
        let value = Value(Some(given).filter(|_| !bytes.is_null()));
        match Claim::new(socket) {
            Ok(claim) if claim.has_ended => Err(Errno::TERM),
            Ok(mut claim) => claim.set(option, value),
            Err(Errno::BUSY) if option == zmq::LINGER => {
                value.int().map(|time| *lock(&outer.last_linger) = Some(millis(time)))
            }
            Err(errno) => Err(errno),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_getsockopt(
    socket: Handle<Socket>,
    option: c_int,
    room: Array<MaybeUninit<u8>>,
    len: Option<&mut usize>,
) -> c_int {
    status(|| {
        let (outer, len) = (socket.get()?, len.ok_or(Errno::FAULT)?);
        // SAFETY: the length is the array's.
        let reply = Reply { room: unsafe { room.slice_mut(*len) }?, len };
        match Claim::new(socket) {
            Ok(claim) if claim.has_ended => Err(Errno::TERM),
            Ok(mut claim) => claim.get(option, reply),
            Err(_) if outer.is_doomed() => Err(Errno::NOTSOCK),
            Err(_) if option == zmq::TYPE => reply.int(outer.number),
            Err(errno) => Err(errno),
        }
    })
}
