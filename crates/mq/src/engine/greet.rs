//! A connection's first steps: the greeting, the handshake, and the ZAP handler's say in it.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use farlane_fabric::parts::random;
use farlane_fabric::{ConnectionId, Info, Lane};
use rustix::io::Errno;
use rustix::net::{self, sockopt};

use super::dial::Dial;
use super::{Engine, Phase, Timer, Token};
use crate::limits::SLACK;
use crate::limits::{MAX_COMMAND, MAX_MESSAGE};
use crate::link::inproc::Hello;
use crate::link::{Carrier, Connection, Framing, Link, Setup, Stage, kernel};
use crate::pipe::PipeId;
use crate::pipe::credit::Receiving;
use crate::queue::Queue;
use crate::wire::greeting::Greeting;
use crate::wire::metadata::{self, OFFER, Offer};
use crate::zmtp::{Cipher, Handshake, Step};
use crate::{Failure, Happened, Kind, Origin, Security, zap};

/// What only this end can know, whatever a peer's metadata may say.
const VOUCHED: [&[u8]; 4] = [b"Peer-Address", b"User-Id", b"Tenant", OFFER];

impl Engine {
    /// Gives a pipe a carrier that may not be up yet. False if that has failed already.
    pub(super) fn link(&mut self, id: PipeId, carrier: Carrier, is_dialled: bool) -> bool {
        let watched = carrier.kernel().map_or(Ok(()), |socket| {
            self.reactor.watch(socket.as_fd(), Token::Control(id.index), kernel::EDGES)
        });
        let (mark, pipe) = (self.pipes.marks.receive, &mut self.pipes[id]);
        pipe.receiving = Receiving::new(mark, true, pipe.inbox.arrived());
        let lane = if pipe.options.moves { self.context.lane } else { Some(Lane::Tcp) };
        let slack = pipe.options.network.send_buffer.unwrap_or(SLACK).min(SLACK) as u32;
        let offer = Offer { lane, window: pipe.receiving.window, secret: random(), slack };
        let handshake = Handshake::new(self.pattern.kind, pipe.options.clone(), offer, is_dialled);
        let setup = Setup {
            stage: Stage::Connecting,
            handshake,
            is_dialled,
            joins: None,
            origin: Origin::default(),
        };
        pipe.link = Link::Stream(Box::new(Connection::new(carrier, setup)));
        watched.map_err(|error| self.lose(id, error.into())).is_ok()
    }

    /// Sees whether a TCP socket has finished connecting.
    pub(super) fn check_connected(&mut self, id: PipeId) -> Result<(), Failure> {
        let Carrier::Kernel(socket) = &self.pipes[id].connection().control.carrier else {
            return Ok(());
        };
        if socket.is_writable || socket.has_hung_up {
            sockopt::socket_error(socket)??;
            // A port that nobody has can be given to the very socket that dials it.
            if Some(net::getsockname(socket)?) == net::getpeername(socket)? {
                return Err(Errno::CONNREFUSED.into());
            }
            match self.dials.get(&id) {
                Some(Dial { beyond: Some(_), .. }) => self.greet_proxy(id),
                _ => self.begin(id, None),
            }
        }
        Ok(())
    }

    pub(super) fn far_is_up(&mut self, id: PipeId, line: ConnectionId, info: &Info) {
        match self.pipes[id].connection().control.carrier {
            Carrier::Fabric(control) if control == line => self.begin(id, Some(info)),
            _ => self.lane_is_up(id, info.lane),
        }
    }

    pub(super) fn far_has_failed(&mut self, id: PipeId, line: ConnectionId, failure: Failure) {
        let connection = self.pipes[id].connection();
        match (&connection.control.carrier, connection.setup.as_ref().map(|setup| &setup.stage)) {
            (Carrier::Fabric(_), Some(Stage::Connecting)) => self.lose(id, failure),
            // What came before the end may finish the handshake.
            (Carrier::Fabric(control), _) if *control == line => self.pipes.touch(id),
            _ => self.give_up_move(id, &failure),
        }
    }

    /// The carrier is up, and is the fabric's if there is `info`.
    pub(super) fn begin(&mut self, id: PipeId, info: Option<&Info>) {
        let timeout = self.pipes[id].options.handshake_timeout;
        self.set_timer(Timer::Stage(id), timeout);
        self.pipes.touch(id);
        let connection = self.pipes[id].connection();
        let (descriptor, address) = (connection.descriptor(), peer_address(connection, info));
        let setup = connection.setup.as_mut().expect("it has only just come up");
        if let Carrier::Kernel(socket) = &mut connection.control.carrier {
            socket.is_writable = true;
        }
        if let Some(pipe) = setup.joins {
            return self.greet_to_join(id, pipe);
        }
        setup.origin.add(b"Peer-Address", address.as_bytes());
        (setup.origin.descriptor, setup.origin.lane) = (descriptor, info.map(|info| info.lane));
        if let Some(info) = info {
            info.peer
                .tenant()
                .into_iter()
                .for_each(|name| setup.origin.add(b"Tenant", name.as_bytes()));
            // The fabric has chosen already. On shm, rings of the sockets' own are faster still.
            setup.handshake.offer.lane =
                Some(if info.lane == Lane::Shm { Lane::Shm } else { Lane::Tcp });
        }
        setup.stage = Stage::Greeting(Vec::new());
        let what = if setup.is_dialled { Happened::Connected } else { Happened::Accepted };
        self.tell_of(id, what);
        if self.pattern.kind == Kind::Stream {
            self.pipes[id].connection().control.framing = Framing::Raw;
            return self.finish_setup(id, None);
        }
        self.send_handshake(id);
    }

    /// Takes bytes of the peer's greeting, and never more than that.
    pub(super) fn hear_greeting(&mut self, id: PipeId, bytes: &[u8]) -> Result<(), Failure> {
        let connection = self.pipes[id].connection();
        let Setup { stage, handshake, joins, is_dialled, .. } =
            &mut **connection.setup.as_mut().expect("it greets");
        let Stage::Greeting(heard) = stage else { unreachable!("the caller has looked") };
        heard.extend_from_slice(bytes);
        let Some(greeting) = Greeting::parse(heard)? else { return Ok(()) };
        let host =
            greeting.joins().filter(|_| !*is_dialled).and_then(|secret| self.joins.remove(&secret));
        if let Some(pipe) = joins.take().or(host) {
            self.hand_over(id, pipe);
            return Ok(());
        }
        (connection.is_3_0, *stage) = (greeting.is_3_0(), Stage::Commands);
        let step = handshake.greeted(&greeting);
        self.take_step(id, step)
    }

    pub(super) fn take_step(
        &mut self,
        id: PipeId,
        step: Result<Step, Failure>,
    ) -> Result<(), Failure> {
        self.send_handshake(id);
        match step? {
            Step::Command => Ok(()),
            Step::Approval(credentials) => self.ask_handler(id, &credentials),
            Step::Admission => {
                let identity = self.pipes[id].connection().setup().handshake.peer.identity.clone();
                if !self.admits(id, &identity) {
                    return Err(Failure::TURNED_AWAY);
                }
                let connection = self.pipes[id].connection();
                if let Some(cipher) = connection.setup().handshake.finish() {
                    connection.control.framing = Framing::Curve(Box::new(cipher));
                }
                self.send_handshake(id);
                self.tell_of(id, Happened::HandshakeSucceeded);
                self.choose_lane(id);
                Ok(())
            }
        }
    }

    fn send_handshake(&mut self, id: PipeId) {
        let connection = self.pipes[id].connection();
        let mut bytes = std::mem::take(&mut connection.setup().handshake.out);
        connection.control.ahead.append(&mut bytes);
        self.pipes.flush(id);
    }

    fn ask_handler(&mut self, id: PipeId, credentials: &[Vec<u8>]) -> Result<(), Failure> {
        let hello = Hello { identity: Vec::new(), window: u64::MAX };
        let (mut end, handler) = self.context.names.connect(&zap::ENDPOINT.into(), hello, false);
        let options = self.pipes[id].options.clone();
        let setup = self.pipes[id].connection().setup();
        if handler.is_none() {
            // A password that nobody checks would be no guard at all.
            if let Security::PlainServer = options.security {
                return Err(Errno::FAULT.into());
            }
            let step = setup.handshake.approved();
            return self.take_step(id, Ok(step));
        }
        end.claim(&self.mailbox, id, true);
        let address = setup.origin.property("Peer-Address").unwrap_or_default();
        let (request, last) = zap::request(&options, address, credentials);
        end.send(&request, last.into());
        setup.stage = Stage::Approval(end);
        Ok(())
    }

    /// Sees whether the handler has answered. True if it has.
    pub(super) fn check_approval(&mut self, id: PipeId) -> Result<bool, Failure> {
        let connection = self.pipes[id].connection();
        let has_hung_up =
            connection.control.carrier.kernel().is_some_and(|socket| socket.has_hung_up);
        let (setup, mut reply) = (connection.setup(), Queue::default());
        let Stage::Approval(end) = &mut setup.stage else { unreachable!("the caller has looked") };
        // If the handler has gone, the handshake is left to time out. A peer that was cut off now
        // would be back at once, and find nobody to object to it.
        end.receive(&mut reply);
        if reply.is_empty() {
            return if has_hung_up { Err(Failure::HUNG_UP) } else { Ok(false) };
        }
        setup.stage = Stage::Commands;
        let step = match zap::read_reply(&mut reply, &mut setup.origin)? {
            200 => Ok(setup.handshake.approved()),
            // The peer is left to try again.
            300 => Err(Failure::Denied(300)),
            status => {
                setup.handshake.refuse(&status.to_string());
                Err(Failure::Denied(status))
            }
        };
        self.take_step(id, step).map(|()| true)
    }

    /// Whether there is a place for this peer.
    fn admits(&mut self, id: PipeId, identity: &[u8]) -> bool {
        let rival =
            |engine: &Self| engine.pattern.rival(id, identity, &engine.pipes, &engine.options);
        // One that has only just gone may not have been missed yet.
        if let Some(other) =
            rival(self).filter(|&other| matches!(self.pipes[other].link, Link::Inproc(_)))
        {
            self.turn(other);
        }
        let is_refused = rival(self).is_some();
        if is_refused && self.pattern.kind == Kind::Router {
            self.tell_of(id, Happened::IdentityRefused(identity.into()));
        }
        !is_refused
    }

    /// Opens a connection whose lane is settled. If it has not moved, there may be a reason to tell.
    pub(super) fn finish_setup(&mut self, id: PipeId, reason: Option<String>) {
        self.timers.cancel(Timer::Stage(id));
        if let Some(dial) = self.dials.get_mut(&id) {
            (dial.backoff, dial.was_turned_away) = Default::default();
        }
        let pipe = &mut self.pipes[id];
        let options = pipe.options.clone();
        let connection = pipe.connection();
        let Setup { handshake: Handshake { peer, offer, .. }, mut origin, .. } =
            *connection.setup.take().expect("it is not open yet");
        self.joins.remove(&offer.secret);
        for (name, value) in metadata::parse(&peer.metadata).unwrap_or_default() {
            if !VOUCHED.iter().any(|vouched| vouched.eq_ignore_ascii_case(name)) {
                origin.add(name, value);
            }
        }
        let (lane, origin) = (origin.lane, Arc::new(origin));
        connection.heart.start(&options, Instant::now(), peer.offer.is_some());
        let stream = connection.data();
        let max_part = options.max_part.min(MAX_MESSAGE);
        (stream.decoder.origin, stream.decoder.max_command) = (Some(origin.clone()), MAX_COMMAND);
        stream.decoder.max_part = match stream.framing {
            Framing::Curve(_) => max_part.max(MAX_COMMAND) + Cipher::OVERHEAD,
            _ => max_part,
        };
        pipe.inbox.set_origin(origin);
        (pipe.sending.limit, pipe.is_withdrawn) = (peer.offer.map(|offer| offer.window), false);
        pipe.receiving.slack = peer.offer.map_or(0, |offer| SLACK.min(offer.slack as usize));
        let has_new_mark = pipe.receiving.window != offer.window;

        if let Some(what) =
            lane.map(Happened::Moved).or(reason.map(|it| Happened::Stayed(it.into())))
        {
            self.tell_of(id, what);
        }
        self.beat(id);
        if self.open(id, &peer.identity) {
            if has_new_mark {
                self.pipes.replenish(id);
            }
            // What waits is written in its next turn, which also sees to what follows from that.
            self.pipes.touch(id);
        }
    }

    /// Lets messages flow on a pipe's new link. False if the peer was turned away after all.
    pub(super) fn open(&mut self, id: PipeId, identity: &[u8]) -> bool {
        if self.pipes[id].is_leaving {
            return true;
        }
        if !self.admits(id, identity) {
            self.lose(id, Failure::TURNED_AWAY);
            return false;
        }
        self.pipes.show(id, self.pattern.kind);
        if !self.pipes[id].is_member {
            self.pattern.add(id, &mut self.pipes);
        }
        self.pattern.opened(id, identity, &mut self.pipes, &self.options);
        self.dismiss();
        if self.phase == Phase::Withdrawing {
            self.ask_to_withdraw(id);
        }
        self.announce();
        true
    }

    /// A pipe's stage has had its time.
    pub(super) fn time_out(&mut self, id: PipeId) {
        match &mut self.pipes[id].link {
            Link::Stream(connection) if connection.is_host_of_move() => {
                self.give_up_move(id, &"it took too long")
            }
            Link::Stream(_) => self.lose(id, Failure::SILENT),
            _ => self.dial(id),
        }
    }
}

/// As libzmq gives it: an IP address, or a local peer's user, group and process.
fn peer_address(connection: &Connection, info: Option<&Info>) -> String {
    let socket = connection.control.carrier.kernel();
    let far = socket.and_then(|socket| socket.far).or(info.and_then(|info| info.peer.address));
    let owner = |socket| {
        nix::sys::socket::getsockopt(socket, nix::sys::socket::sockopt::PeerCredentials).ok()
    };
    match (far, socket.and_then(owner)) {
        (Some(far), _) => far.ip().to_canonical().to_string(),
        (None, Some(owner)) => format!("localhost:{}:{}:{}", owner.uid(), owner.gid(), owner.pid()),
        (None, None) => "localhost".into(),
    }
}
