//! A socket that is farlane's, or libzmq's in a Python process.

use std::process::Command;
use std::sync::LazyLock;

use farlane_mq::zap::Handler;
use farlane_mq::{Kind, Lane, Security, Socket};

use super::{Process, skip};

/// The first Python that has pyzmq, which on Debian is the system's and uses the system's libzmq.
static PYTHON: LazyLock<Option<&str>> = LazyLock::new(|| {
    let has_zmq = |python: &&str| {
        Command::new(python).args(["-c", "import zmq"]).output().is_ok_and(|it| it.status.success())
    };
    ["/usr/bin/python3", "python3"].into_iter().find(has_zmq)
});

pub enum End {
    Farlane { socket: Socket, lane: Option<Lane>, _handler: Option<Handler> },
    Libzmq(Process),
}

/// Parts go to and from Python as words: an `x`, and then their bytes in hex.
fn word(bytes: &[u8]) -> String {
    bytes.iter().fold("x".into(), |word, byte| word + &format!("{byte:02x}"))
}

fn bytes(word: &str) -> Vec<u8> {
    (1..word.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&word[at..at + 2], 16).unwrap())
        .collect()
}

impl End {
    pub fn libzmq(kind: Kind, identity: &str, security: &Security) -> Self {
        let python =
            PYTHON.unwrap_or_else(|| skip("no Python has pyzmq; on Debian, install python3-zmq"));
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sockets/harness/libzmq.py");
        let mut end =
            Self::Libzmq(Process::start(Command::new(python).args([script, kind.name()])));
        let mut set =
            |option, value: &[u8]| drop(end.ask(&format!("set {option} {}", word(value))));
        set("ROUTING_ID", identity.as_bytes());
        match security {
            Security::PlainClient { name, password } => {
                set("PLAIN_USERNAME", name);
                set("PLAIN_PASSWORD", password);
            }
            Security::CurveClient { keys, server } => {
                set("CURVE_SERVERKEY", &server.0);
                set("CURVE_PUBLICKEY", &keys.public.0);
                set("CURVE_SECRETKEY", &keys.secret.0);
            }
            Security::CurveServer(keys) => {
                set("CURVE_SECRETKEY", &keys.secret.0);
                end.ask("set CURVE_SERVER 1");
            }
            Security::PlainServer => _ = end.ask("admit alice open sesame"),
            _ => {}
        }
        end
    }

    /// Has libzmq's end do something, and gives its answer.
    pub fn ask(&mut self, order: &str) -> String {
        let Self::Libzmq(process) = self else { panic!("this end is farlane's") };
        process.tell(order);
        process.hear()
    }

    pub fn send(&mut self, parts: &[&[u8]]) {
        match self {
            Self::Farlane { socket, .. } => socket.send_parts(parts).unwrap(),
            Self::Libzmq(_) => {
                _ = self.ask(
                    &parts.iter().fold("send".to_owned(), |line, part| line + " " + &word(part)),
                )
            }
        }
    }

    pub fn recv(&mut self) -> Vec<Vec<u8>> {
        let Self::Farlane { socket, lane, .. } = self else {
            return self.ask("recv").split(' ').map(bytes).collect();
        };
        let parts = socket.recv_parts().unwrap();
        let origins = parts.iter().filter_map(|part| part.origin());
        origins.for_each(|origin| assert_eq!(origin.lane(), *lane));
        parts.iter().map(|part| part.to_vec()).collect()
    }

    #[track_caller]
    pub fn expect(&mut self, parts: &[&[u8]]) {
        let got = self.recv();
        let shown: Vec<_> = got
            .iter()
            .map(|part| (part.len(), part[..part.len().min(20)].escape_ascii().to_string()))
            .collect();
        assert!(got == parts, "it got {shown:?}");
    }

    pub fn subscribe(&mut self, topic: &[u8], adds: bool) {
        match self {
            Self::Farlane { socket, .. } if adds => socket.subscribe(topic).unwrap(),
            Self::Farlane { socket, .. } => socket.unsubscribe(topic).unwrap(),
            Self::Libzmq(_) => {
                _ = self.ask(&format!(
                    "set {}SUBSCRIBE {}",
                    if adds { "" } else { "UN" },
                    word(topic)
                ))
            }
        }
    }

    /// Whether a message is there, or comes within a moment.
    pub fn is_readable(&mut self) -> bool {
        use farlane_mq::{Item, Ready, poll};
        let Self::Farlane { socket, .. } = self else { return self.ask("poll") == "1" };
        poll(&mut [Item::socket(socket, Ready::READ)], Some(std::time::Duration::from_millis(20)))
            .unwrap()
            == 1
    }
}
