//! A node, and a way to it.

use std::fmt;

use farlane::store::{Completion, Medium, Memory, Node, Options, Queue, Request, Result, Volume};
use farlane::{Domain, Error};

use super::{MIB, Running, patience, skip};

/// The lane that reaches the node, from the initiator or from a bridge.
#[derive(Clone, Copy)]
pub struct Way {
    pub lane: &'static str,
    pub bridged: bool,
}

impl Way {
    pub const SHM: Self = Self { lane: "shm", bridged: false };

    pub const fn bridge(lane: &'static str) -> Self {
        Self { lane, bridged: true }
    }

    /// Skips the case unless the lane works here.
    pub fn require(self) {
        let address = format!("far://127.0.0.1:0?lane={}", self.lane);
        if let Err(error @ Error::NoLane { .. }) = Domain::new().unwrap().listen(&address) {
            skip(error);
        }
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", if self.bridged { "bridge-" } else { "" }, self.lane)
    }
}

pub fn options() -> Options {
    Options::new().timeout(patience()).reconnect_timeout(patience())
}

pub struct Rig {
    pub bridge: Option<Running>,
    pub node: Running,
    way: Way,
    flags: String,
    endpoint: String,
}

fn serve(endpoint: &str, flags: &str) -> (Running, String) {
    let mut node = Running::start(&format!("farlane serve --json --listen {endpoint} {flags}"));
    let endpoint = node.address().trim_start_matches("far://").trim_end_matches('/').into();
    (node, endpoint)
}

impl Rig {
    pub fn new(way: Way, flags: &str) -> Self {
        // An address of its own, so that no other case takes the port while the node is down.
        let [_, a, b, c] = std::process::id().to_be_bytes();
        let host = if matches!(way.lane, "shm" | "tcp") {
            format!("127.{}.{b}.{c}", a + 1)
        } else {
            "127.0.0.1".into()
        };
        let (node, endpoint) = serve(&format!("{host}:0"), flags);
        let mut rig = Self { bridge: None, node, way, flags: flags.into(), endpoint };
        rig.start_bridge();
        rig
    }

    /// The case and the bridge use this credential, and the node a copy with `.node` added.
    pub fn guarded(way: Way, credential: &str) -> Self {
        std::fs::copy(credential, format!("{credential}.node")).unwrap();
        // SAFETY: no other thread has been started, or is left.
        unsafe { std::env::set_var("FARLANE_AUTH", credential) };
        Self::new(way, &format!("--auth {credential}.node"))
    }

    pub fn start_node(&mut self) {
        self.node = serve(&self.endpoint, &self.flags).0;
    }

    pub fn start_bridge(&mut self) {
        self.bridge = self.way.bridged.then(|| {
            let line = format!("farlane store bridge --report json --command-channel-name bridge --storage-server '{}'", self.direct(""));
            let mut bridge = Running::start(&line);
            bridge.address();
            bridge
        });
    }

    fn direct(&self, name: &str) -> String {
        format!("far://{}/{name}?lane={}", self.endpoint, self.way.lane)
    }

    pub fn address(&self, name: &str) -> String {
        if self.way.bridged { format!("far:///{name}?via=bridge") } else { self.direct(name) }
    }

    /// For a tenant, or for `none`.
    pub fn address_for(&self, tenant: &str, name: &str) -> String {
        let suffix = if tenant == "none" { "" } else { ".credential" };
        format!("{}&auth={tenant}{suffix}", self.address(name))
    }

    pub fn admin(&self) -> Node {
        Node::connect(&self.address(""), &options()).unwrap()
    }

    pub fn create(&self, name: &str, size: usize, medium: Medium) -> Volume {
        self.admin().create(name, size as u64, medium).unwrap();
        self.open(name)
    }

    pub fn open(&self, name: &str) -> Volume {
        Volume::open(&self.address(name), &options()).unwrap()
    }

    /// A queue with 8 MiB of memory.
    pub fn queue(&self, name: &str) -> Queue {
        let queue =
            Queue::open(&self.address(name), &Memory::new(8 * MIB).unwrap(), &options()).unwrap();
        assert_eq!(
            queue.connection().lane.name(),
            if self.way.bridged { "shm" } else { self.way.lane }
        );
        queue
    }
}

/// Waits for every request, and gives the completions in the order of their tags.
pub fn drain(queue: &mut Queue) -> Vec<Completion> {
    let mut completions = Vec::new();
    while !queue.is_empty() {
        queue.poll(&mut completions, None).unwrap();
    }
    completions.sort_by_key(|completion| completion.tag);
    completions
}

pub fn perform(queue: &mut Queue, request: Request) -> Result<()> {
    queue.push(0, request)?;
    drain(queue).pop().unwrap().result
}

pub fn contents(volume: &mut Volume) -> Vec<u8> {
    let mut bytes = vec![1; volume.info().size as usize];
    volume.read_at(0, &mut bytes).unwrap();
    bytes
}
