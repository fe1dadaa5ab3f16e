//! A socket's events: as messages for `zmq_socket_monitor`, and as lines for `farlane run --verbose`.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use farlane_fabric::parts::{Backoff, lock, spawn_quiet};
use farlane_mq::limits::MONITOR_EVENTS;
use farlane_mq::{self as mq, Error, Event, Failure, Flags, Happened, Pair};

use crate::abi::{Errno, Result, Text, complain, status};
use crate::handle::Handle;
use crate::socket::{Claim, Socket};
use crate::zmq::*;

static IS_VERBOSE: LazyLock<bool> = LazyLock::new(|| {
    std::env::var_os("FARLANE_VERBOSE").is_some_and(|it| !it.is_empty() && it != "0")
});

/// How long events wait between offers to a reader that is not there: at first, and at most.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(250)];

/// Sends the events that the program asked for, and says when it is dropped.
pub struct Announcer {
    wanted: c_int,
    outlet: Arc<Mutex<Outlet>>,
}

struct Outlet {
    /// It is taken when the monitor stops, so that its name is free at once.
    socket: Option<Pair>,
    /// What no reader has had room for yet. A thread of its own tries again while there is any.
    waiting: VecDeque<([u8; 6], Arc<str>)>,
    has_courier: bool,
}

/// Shows a socket's events to this announcer, in place of any earlier one.
pub fn watch(socket: &mut mq::Socket, announcer: Option<Announcer>) -> Result<()> {
    let kind = socket.kind()?;
    Ok(socket.observe(move |event| {
        use Happened::{HandshakeFailed, IdentityRefused, Moved, Stayed};
        if *IS_VERBOSE
            && matches!(event.what, Moved(_) | Stayed(_) | HandshakeFailed(_) | IdentityRefused(_))
        {
            complain(format_args!("{kind} {event}"));
        }
        if let Some((announcer, (number, value))) = announcer.as_ref().zip(translate(&event)) {
            announcer.tell(number, value, event.endpoint);
        }
    })?)
}

/// libzmq's number for an event and its value, if libzmq has such an event.
fn translate(Event { endpoint, descriptor, what, .. }: &Event) -> Option<(c_int, c_int)> {
    let descriptor = descriptor.unwrap_or(-1);
    Some(match what {
        _ if endpoint.starts_with("inproc://") => return None,
        Happened::Listening => (EVENT_LISTENING, descriptor),
        Happened::BindFailed(errno) => (EVENT_BIND_FAILED, *errno),
        Happened::Accepted => (EVENT_ACCEPTED, descriptor),
        Happened::AcceptFailed(errno) => (EVENT_ACCEPT_FAILED, *errno),
        Happened::ConnectDelayed => (EVENT_CONNECT_DELAYED, libc::EINPROGRESS),
        Happened::Connected => (EVENT_CONNECTED, descriptor),
        Happened::ConnectRetried(pause) => {
            (EVENT_CONNECT_RETRIED, pause.as_millis().try_into().unwrap_or(c_int::MAX))
        }
        Happened::Closed => (EVENT_CLOSED, descriptor),
        Happened::Disconnected(_) => (EVENT_DISCONNECTED, descriptor),
        Happened::HandshakeSucceeded => (EVENT_HANDSHAKE_SUCCEEDED, 0),
        Happened::HandshakeFailed(failure) => match failure {
            Failure::Violation(it) => (EVENT_HANDSHAKE_FAILED_PROTOCOL, it.code().cast_signed()),
            Failure::Denied(status) => (EVENT_HANDSHAKE_FAILED_AUTH, (*status).into()),
            Failure::Lost(errno) => (EVENT_HANDSHAKE_FAILED_NO_DETAIL, *errno),
            _ => (EVENT_HANDSHAKE_FAILED_NO_DETAIL, libc::ECONNREFUSED),
        },
        _ => return None,
    })
}

impl Announcer {
    fn new(context: &mq::Context, endpoint: &str, wanted: c_int) -> Result<Self> {
        let mut socket = Pair::new(context)?;
        socket
            .configure(|it| (it.send_mark, it.linger) = (MONITOR_EVENTS, Some(Duration::ZERO)))?;
        socket.bind(endpoint)?;
        let outlet = Outlet { socket: Some(socket), waiting: VecDeque::new(), has_courier: false };
        Ok(Self { wanted, outlet: Arc::new(Mutex::new(outlet)) })
    }

    fn tell(&self, number: c_int, value: c_int, endpoint: Arc<str>) {
        let mut outlet = lock(&self.outlet);
        if number & self.wanted == 0 || outlet.waiting.len() >= MONITOR_EVENTS {
            return;
        }
        let ([a, b], [c, d, e, f]) = ((number as u16).to_ne_bytes(), value.to_ne_bytes());
        outlet.waiting.push_back(([a, b, c, d, e, f], endpoint));
        if !outlet.drain() && !outlet.has_courier {
            let shared = Arc::downgrade(&self.outlet);
            outlet.has_courier = spawn_quiet("farlane-monitor", move || deliver(&shared)).is_ok();
        }
    }
}

impl Drop for Announcer {
    fn drop(&mut self) {
        self.tell(EVENT_MONITOR_STOPPED, 0, "".into());
        lock(&self.outlet).socket = None;
    }
}

impl Outlet {
    /// False if events are left that a later try may send.
    fn drain(&mut self) -> bool {
        while let Some((socket, (head, endpoint))) = self.socket.as_mut().zip(self.waiting.front())
        {
            let sent = socket.send_with(head, Flags::MORE | Flags::DONT_WAIT);
            if sent.and_then(|()| socket.send(&**endpoint)) == Err(Error::NotReady) {
                return false;
            }
            self.waiting.pop_front();
        }
        true
    }
}

fn deliver(outlet: &Weak<Mutex<Outlet>>) {
    let mut backoff = Backoff::default();
    loop {
        std::thread::sleep(backoff.pause(PAUSES));
        let Some(outlet) = outlet.upgrade() else { return };
        let mut outlet = lock(&outlet);
        outlet.has_courier = !outlet.drain();
        if !outlet.has_courier {
            return;
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn zmq_socket_monitor(
    socket: Handle<Socket>,
    endpoint: Text,
    events: c_int,
) -> c_int {
    status(|| {
        let mut claim = Claim::new(socket)?;
        Errno::TERM.unless(!claim.has_ended)?;
        Errno::INVAL.unless(events & !EVENT_ALL == 0)?;
        if endpoint.is_null() {
            return watch(&mut claim.socket, None);
        }
        let (scheme, _) = endpoint.get()?.split_once("://").ok_or(Errno::INVAL)?;
        Errno::PROTONOSUPPORT.unless(scheme == "inproc")?;
        // The earlier monitor may have the same name.
        watch(&mut claim.socket, None)?;
        let announcer = Announcer::new(&claim.outer.seat.0.context, endpoint.get()?, events)?;
        claim.is_unused = false;
        watch(&mut claim.socket, Some(announcer))
    })
}
