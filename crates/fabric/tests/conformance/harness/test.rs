//! What a case is given: its lane, its peers, and connections to them.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::Duration;

use farlane_fabric::{Connection, Descriptor, Domain, Import, Info, Listener, Options};

use super::{Peer, Pump, Role, Side, own_host};

/// Where this process listens. The port lets any lane be forced.
pub fn here() -> &'static str {
    static HERE: LazyLock<String> =
        LazyLock::new(|| format!("far:///case?listen={}:0", own_host()));
    &HERE
}

/// Where its peers find it, whichever starts first.
pub const DIAL: &str = "far:///case";
/// A wait that only a hang outlasts, however loaded the machine is.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub struct Test {
    lane: Option<&'static str>,
    playing: Option<usize>,
    declared: Cell<usize>,
}

/// One end of a connection, with the domain that it belongs to.
pub struct End {
    pub domain: Domain,
    pub connection: Connection,
}

impl Test {
    pub(super) fn new(lane: Option<&'static str>) -> Self {
        let playing = std::env::var(super::ROLE).ok().map(|index| index.parse().unwrap());
        Self { lane, playing, declared: Cell::new(0) }
    }

    /// Declares what a peer does. A peer runs the case from its top as far as its own role,
    /// plays that and exits, so roles come before anything that has an effect.
    pub fn role(&self, play: impl FnOnce(Side)) -> Role {
        let index = self.declared.replace(self.declared.get() + 1);
        if self.playing == Some(index) {
            super::join_far_network();
            play(Side);
            std::process::exit(0);
        }
        Role(index)
    }

    /// Declares a last role, starts it, and gives each process its end of a connection.
    pub fn pair(&self, play: impl FnOnce(Side, &mut End)) -> (Peer, End) {
        let peer = self.role(|side| play(side, &mut self.connect())).spawn();
        let domain = Domain::new().unwrap();
        let connection = self.accept(&mut domain.listen(here()).unwrap());
        (peer, End { domain, connection })
    }

    /// As [`pair`](Self::pair), but the case's end is on a poller.
    pub fn pump_pair(&self, play: impl FnOnce(Side, &mut End)) -> (Peer, Pump<'_>) {
        let peer = self.role(|side| play(side, &mut self.connect())).spawn();
        let mut pump = Pump::listening(self, &Options::new());
        pump.accept();
        (peer, pump)
    }

    pub fn connect(&self) -> End {
        self.connect_to(DIAL)
    }

    pub fn connect_to(&self, address: &str) -> End {
        let domain = Domain::new().unwrap();
        let connection = domain.connect(address, PATIENCE).unwrap();
        self.check_lane(connection.info());
        End { domain, connection }
    }

    pub fn accept(&self, listener: &mut Listener) -> Connection {
        let connection = listener.accept_timeout(PATIENCE).unwrap();
        self.check_lane(connection.info());
        connection
    }

    pub fn lane(&self) -> &'static str {
        self.lane.expect("the case is run on every lane")
    }

    pub fn check_lane(&self, info: &Info) {
        assert!(info.encrypted || super::own_host() == "127.0.0.1", "it is in plain text");
        assert!(self.lane.is_none_or(|lane| lane == info.lane.name()), "took {}", info.lane);
    }
}

impl End {
    /// Sends the descriptor of a region or a window, for the other end to [take](Self::take).
    pub fn offer(&mut self, region: impl Into<Descriptor>) {
        self.connection.send(&region.into().to_bytes()).unwrap();
    }

    pub fn descriptor(&mut self) -> Descriptor {
        Descriptor::from_bytes(&self.connection.receive().unwrap()).unwrap()
    }

    pub fn take(&mut self) -> Import {
        let descriptor = self.descriptor();
        self.connection.import(&descriptor).unwrap()
    }

    pub fn read(
        &mut self,
        from: &Import,
        address: u64,
        len: usize,
    ) -> farlane_fabric::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.connection.read(from, address, &mut bytes).map(|()| bytes)
    }

    /// Whether the lane maps allocated regions, which takes their owner out of the path.
    pub fn maps(&self) -> bool {
        self.connection.info().capabilities.shared_buffers
    }
}
