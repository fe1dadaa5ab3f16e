//! The ways in which two sockets can be joined.

use std::fmt;
use std::sync::LazyLock;

use farlane_mq::kind::{Fixed, Role};
use farlane_mq::zap::{Credentials, Handler};
use farlane_mq::{Context, Error, Keypair, Kind, Lane, Options, Security, Socket};

use super::{End, impatient, skip};

#[derive(Clone, Copy)]
pub enum Ways {
    /// Between farlane sockets, and with libzmq at either end.
    All,
    /// Between farlane sockets, on every transport.
    Farlane,
    /// Those of them that leave the process.
    Streams,
    /// On `tcp://`, with the move and without.
    Tcp,
    Once,
}

#[derive(Clone, Copy)]
pub struct Plan {
    label: &'static str,
    endpoint: &'static str,
    /// The lane that messages take, if they leave ZMTP.
    pub lane: Option<Lane>,
    mechanism: &'static str,
    /// Which end is libzmq's: the one that binds, or the one that connects.
    libzmq: Option<usize>,
}

pub struct Way {
    pub plan: Plan,
    /// The one context that inproc needs.
    context: LazyLock<Context>,
}

const TCP: &str = "tcp://127.0.0.1:*";
const NAME: &[u8] = b"alice";
const PASSWORD: &[u8] = b"open sesame";
static KEYS: LazyLock<[Keypair; 2]> = LazyLock::new(|| [Keypair::generate(), Keypair::generate()]);

impl Ways {
    pub fn list(self) -> Vec<Way> {
        let plan =
            |label, endpoint, lane| Plan { label, endpoint, lane, mechanism: "NULL", libzmq: None };
        let (moved, stayed) = (plan("tcp-shm", TCP, Some(Lane::Shm)), plan("tcp", TCP, None));
        let mut plans = vec![
            moved,
            stayed,
            plan("ipc-shm", "ipc://*", Some(Lane::Shm)),
            plan("ipc", "ipc://*", None),
            Plan { mechanism: "CURVE", ..moved },
            Plan { mechanism: "CURVE", ..stayed },
            plan("far-shm", "far://127.0.0.1:0/?lane=shm", Some(Lane::Shm)),
            plan("far-tcp", "far://127.0.0.1:0/?lane=tcp", Some(Lane::Tcp)),
            plan("far-ofi", "far://127.0.0.1:0/?lane=ofi", Some(Lane::Ofi)),
            plan("far-verbs", "far://127.0.0.1:0/?lane=verbs", Some(Lane::Verbs)),
            plan("inproc", "inproc://case", None),
        ];
        for libzmq in [Some(0), Some(1)] {
            plans.extend(["NULL", "PLAIN", "CURVE"].map(|mechanism| Plan {
                mechanism,
                libzmq,
                ..stayed
            }));
            plans.push(Plan { libzmq, ..plans[3] });
        }
        plans.truncate(match self {
            Self::All => usize::MAX,
            Self::Farlane => 11,
            Self::Streams => 10,
            Self::Tcp => 2,
            Self::Once => 1,
        });
        plans
            .into_iter()
            .map(|plan| Way { plan, context: LazyLock::new(|| Context::new().unwrap()) })
            .collect()
    }
}

impl Way {
    pub fn is_inproc(&self) -> bool {
        self.plan.label == "inproc"
    }

    pub fn has_libzmq(&self) -> bool {
        self.plan.libzmq.is_some()
    }

    fn context(&self) -> Context {
        if self.is_inproc() { self.context.clone() } else { Context::new().unwrap() }
    }

    fn security(&self, binds: bool) -> Security {
        match (self.plan.mechanism, binds) {
            ("NULL", _) => Security::Null,
            ("PLAIN", true) => Security::PlainServer,
            ("PLAIN", false) => {
                Security::PlainClient { name: NAME.into(), password: PASSWORD.into() }
            }
            (_, true) => Security::CurveServer(KEYS[0].clone()),
            (_, false) => Security::CurveClient { keys: KEYS[1].clone(), server: KEYS[0].public },
        }
    }

    fn prepare(&self, socket: &mut Socket, binds: bool, configure: impl FnOnce(&mut Options)) {
        let change = |options: &mut Options| {
            impatient(options);
            options.moves = self.plan.lane.is_some() || self.has_libzmq();
            options.security = self.security(binds);
            configure(options);
        };
        socket.configure(change).unwrap();
    }

    /// A socket that is ready to bind, or to connect.
    pub fn socket<R: Fixed>(&self, binds: bool, configure: impl FnOnce(&mut Options)) -> Socket<R> {
        let mut socket = Socket::new(&self.context()).unwrap();
        self.prepare(socket.as_any(), binds, configure);
        socket
    }

    /// Binds, and gives what to connect to.
    pub fn bind(&self, socket: &mut Socket<impl Role>) -> String {
        let options = self.plan.endpoint.find('?').map_or("", |start| &self.plan.endpoint[start..]);
        match socket.bind(self.plan.endpoint) {
            Err(Error::Fabric(error)) if matches!(*error, farlane_fabric::Error::NoLane { .. }) => {
                skip(error)
            }
            bound => bound.unwrap() + options,
        }
    }

    pub fn bound<R: Fixed>(&self, configure: impl FnOnce(&mut Options)) -> (Socket<R>, String) {
        let mut socket = self.socket(true, configure);
        let endpoint = self.bind(&mut socket);
        (socket, endpoint)
    }

    pub fn connected<R: Fixed>(
        &self,
        endpoint: &str,
        configure: impl FnOnce(&mut Options),
    ) -> Socket<R> {
        let mut socket = self.socket(false, configure);
        socket.connect(endpoint).unwrap();
        socket
    }

    /// One end that binds and one that connects, either of which may be libzmq's. The second has the
    /// identity `second`.
    pub fn ends(&self, kinds: [Kind; 2]) -> [End; 2] {
        let mut endpoint = String::new();
        [true, false].map(|binds| {
            let (kind, identity) =
                (kinds[usize::from(!binds)], if binds { "first" } else { "second" });
            if self.plan.libzmq == Some(usize::from(!binds)) {
                let mut end = End::libzmq(kind, identity, &self.security(binds));
                match binds {
                    true => endpoint = end.ask(&format!("bind {}", self.plan.endpoint)),
                    false => _ = end.ask(&format!("connect {endpoint}")),
                }
                return end;
            }
            let context = self.context();
            let mut socket = Socket::of_kind(&context, kind).unwrap();
            self.prepare(&mut socket, binds, |options| options.identity = identity.into());
            let handler = (binds && self.plan.mechanism != "NULL")
                .then(|| Handler::start(&context, judge).unwrap());
            match binds {
                true => endpoint = self.bind(&mut socket),
                false => socket.connect(&endpoint).unwrap(),
            }
            End::Farlane { socket, lane: self.plan.lane, _handler: handler }
        })
    }
}

fn judge(request: &farlane_mq::zap::Request) -> Option<Vec<u8>> {
    let known = [
        Credentials::Plain { name: NAME.into(), password: PASSWORD.into() },
        Credentials::Curve(KEYS[1].public),
    ];
    known.contains(&request.credentials).then(|| NAME.into())
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Plan { label, mechanism, libzmq, .. } = self.plan;
        let peer = libzmq.map_or("", |end| ["-libzmq-binds", "-libzmq-connects"][end]);
        write!(f, "{label}-{}{peer}", mechanism.to_lowercase())
    }
}
