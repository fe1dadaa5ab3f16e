//! How two farlane peers move from ZMTP to a lane, between their handshake and their first message.
//!
//! The end that bound is the *host*. It says MEET, its guest answers MET once it has the lane, and
//! the host says MOVE. Either may say STAY instead, so no failure costs more than the attempt.
//!
//! For shm they meet at a socket in the runtime directory. For RDMA the guest connects to the same
//! port again, shows the host's secret in its greeting, and both give that socket to the fabric.

use std::fmt::Display;
use std::os::fd::AsFd;

use farlane_fabric::Lane;
use farlane_fabric::parts::Meeting;
use rustix::event::epoll::EventFlags;

use super::{Engine, Timer, Token};
use crate::limits::MOVE_TIME;
use crate::link::{Carrier, Framing, Link, Moving, Shm, Stage, Stream};
use crate::pipe::PipeId;
use crate::wire::command::Command;
use crate::wire::greeting::Greeting;
use crate::{Error, Failure, Violation};

/// The longest reason that is sent, or kept of a peer's.
const REASON: usize = 400;

/// The lane that both ends will try for, which each works out alike.
fn agree(
    ours: Option<Lane>,
    theirs: Option<Lane>,
    is_tcp: bool,
    is_curve: bool,
) -> Result<Lane, &'static str> {
    match (ours, theirs) {
        (Some(Lane::Tcp), _) => Err("the move is turned off here"),
        (_, Some(Lane::Tcp)) => Err("the move is turned off at the peer"),
        (Some(ours), Some(theirs)) if ours != theirs => Err("the two ends ask for different lanes"),
        _ => match ours.or(theirs).unwrap_or(Lane::Shm) {
            Lane::Shm => Ok(Lane::Shm),
            _ if is_curve => Err("RDMA would not encrypt what CURVE does"),
            _ if !is_tcp => Err("RDMA needs a tcp:// endpoint"),
            lane => Ok(lane),
        },
    }
}

impl Engine {
    /// The handshake is over.
    pub(super) fn choose_lane(&mut self, id: PipeId) {
        let connection = self.pipes[id].connection();
        let is_tcp = connection.control.carrier.kernel().is_some_and(|socket| socket.far.is_some());
        let is_curve = matches!(connection.control.framing, Framing::Curve(_));
        let setup = connection.setup();
        let (ours, theirs) =
            (setup.handshake.offer, setup.handshake.peer.offer.ok_or("the peer is not farlane"));
        let lane = match theirs.and_then(|theirs| agree(ours.lane, theirs.lane, is_tcp, is_curve)) {
            Ok(lane) => lane,
            Err(reason) => return self.finish_setup(id, Some(reason.into())),
        };
        let is_host = !setup.is_dialled;
        let (meeting, failure) =
            match (is_host && lane == Lane::Shm).then(Meeting::open).transpose() {
                Ok(meeting) => (meeting, None),
                Err(error) => (None, Some(error)),
            };
        let name = meeting.as_ref().map_or("", Meeting::name).to_owned();
        setup.stage =
            Stage::Moving(Moving { lane, meeting, carrier: None, is_up: false, is_met: false });
        if let Some(error) = failure {
            self.give_up_move(id, &error);
        } else if is_host {
            self.joins.extend((lane != Lane::Shm).then_some((ours.secret, id)));
            self.set_timer(Timer::Stage(id), MOVE_TIME);
            self.say(id, Command::Meet(name.as_bytes()));
        }
    }

    pub(super) fn hear_move(&mut self, id: PipeId, command: Command) -> Result<(), Failure> {
        let setup = self.pipes[id].connection().setup();
        let Stage::Moving(moving) = &mut setup.stage else { unreachable!("the caller has looked") };
        let (ours, theirs) =
            (setup.handshake.offer, setup.handshake.peer.offer.expect("it is moving"));
        let joined = match (command, setup.is_dialled) {
            (Command::Stay(reason), _) => {
                let reason = reason[..reason.len().min(REASON)].escape_ascii();
                self.stay(id, format!("at the peer, {reason}"));
                return Ok(());
            }
            (Command::Meet(name), true) if !std::mem::replace(&mut moving.is_met, true) => {
                match moving.lane {
                    Lane::Shm => Meeting::join(name, &theirs.secret),
                    _ => {
                        self.dial_to_join(id);
                        return Ok(());
                    }
                }
            }
            (Command::Met, false) if !std::mem::replace(&mut moving.is_met, true) => {
                match moving.meeting.take() {
                    Some(meeting) => meeting.admit(&ours.secret),
                    None => {
                        self.go_on_moving(id);
                        return Ok(());
                    }
                }
            }
            (Command::Move, true) if moving.is_up => return self.take_lane(id),
            (Command::Unknown, _) => return Ok(()),
            _ => return Err(Violation::UnexpectedCommand.into()),
        };
        match joined {
            Ok(ring) => {
                moving.carrier = Some(Carrier::Shm(Box::new(Shm::new(ring))));
                self.lane_is_up(id, Lane::Shm);
            }
            Err(farlane_fabric::Error::Unreachable(_)) => {
                self.give_up_move(
                    id,
                    &"the two ends are on different hosts, or have different runtime directories",
                );
            }
            Err(error) => self.give_up_move(id, &error),
        }
        Ok(())
    }

    /// This end has its side of a lane.
    pub(super) fn lane_is_up(&mut self, id: PipeId, lane: Lane) {
        let connection = self.pipes[id].connection();
        let is_guest = connection.setup().is_dialled;
        let moving = connection.moving().expect("a lane is dropped when its move ends");
        if lane != moving.lane {
            return self.give_up_move(id, &format_args!("the fabric chose {lane}"));
        }
        moving.is_up = true;
        if is_guest { self.say(id, Command::Met) } else { self.go_on_moving(id) }
    }

    /// At the host.
    fn go_on_moving(&mut self, id: PipeId) {
        if self.pipes[id].connection().moving().is_some_and(|moving| moving.is_up && moving.is_met)
        {
            self.say(id, Command::Move);
            if let Err(failure) = self.take_lane(id) {
                self.lose(id, failure);
            }
        }
    }

    fn take_lane(&mut self, id: PipeId) -> Result<(), Failure> {
        let connection = self.pipes[id].connection();
        let moving = connection.moving().expect("the caller has looked");
        let (lane, carrier) = (moving.lane, moving.carrier.take().expect("it is up"));
        if let Carrier::Shm(shm) = &carrier {
            self.reactor.watch(
                shm.ring.descriptor(),
                Token::Ring(id.index),
                EventFlags::IN | EventFlags::RDHUP,
            )?;
        }
        connection.setup().origin.lane = Some(lane);
        (connection.lane, connection.has_control_news) = (Some(Stream::new(carrier)), true);
        self.pipes.deactivate(id);
        self.finish_setup(id, None);
        Ok(())
    }

    /// Stays on ZMTP, unless this is a guest that has said MET: then the host decides.
    pub(super) fn give_up_move(&mut self, id: PipeId, reason: &dyn Display) {
        let Some(Link::Stream(connection)) = self.pipes.get(id).map(|pipe| &mut pipe.link) else {
            return;
        };
        let is_host = connection.is_host_of_move();
        if connection.moving().is_some_and(|moving| is_host || !moving.is_up) {
            let reason = reason.to_string();
            self.say(id, Command::Stay(&reason.as_bytes()[..reason.len().min(REASON)]));
            self.stay(id, reason);
        }
    }

    fn stay(&mut self, id: PipeId, reason: String) {
        let carrier = self.pipes[id].connection().moving().and_then(|moving| moving.carrier.take());
        self.drop_carrier(carrier.as_ref());
        self.finish_setup(id, Some(reason));
    }

    fn say(&mut self, id: PipeId, command: Command) {
        self.pipes[id].connection().control.say(command);
        self.pipes.flush(id);
        self.pipes.touch(id);
    }

    /// At the guest: starts the second connection.
    fn dial_to_join(&mut self, id: PipeId) {
        let pipe = &mut self.pipes[id];
        let address = pipe.connection().control.carrier.kernel().and_then(|socket| socket.far);
        let (endpoint, options) = (pipe.endpoint.clone(), pipe.options.clone());
        let second = self.pipes.add(endpoint, options);
        match self.dial_tcp(second, address.expect("only TCP moves to RDMA")) {
            Ok(()) if self.pipes.get(second).is_some() => {
                self.pipes[second].connection().setup().joins = Some(id)
            }
            Ok(()) => self.give_up_move(id, &"the second connection failed"),
            Err(failure) => {
                self.remove(second);
                self.give_up_move(id, &failure);
            }
        }
    }

    pub(super) fn greet_to_join(&mut self, second: PipeId, id: PipeId) {
        let Some(secret) = self.awaits_lane(id).map(|(_, theirs)| theirs) else {
            return self.remove(second);
        };
        let connection = self.pipes[second].connection();
        connection.setup().stage = Stage::Greeting(Vec::new());
        connection.control.ahead.extend(Greeting::joining(&secret).0);
        self.pipes.flush(second);
    }

    /// For a pipe that waits for its second connection: whether it is the guest, and its peer's secret.
    fn awaits_lane(&mut self, id: PipeId) -> Option<(bool, [u8; 16])> {
        let Link::Stream(connection) = &mut self.pipes.get(id)?.link else { return None };
        connection
            .moving()
            .filter(|moving| moving.lane != Lane::Shm && moving.carrier.is_none())?;
        let setup = connection.setup();
        Some((setup.is_dialled, setup.handshake.peer.offer?.secret))
    }

    /// At either end: gives a second connection that has been greeted to the fabric.
    pub(super) fn hand_over(&mut self, second: PipeId, id: PipeId) {
        let connection = self.pipes[second].connection();
        let socket = connection.control.carrier.kernel().map(|socket| {
            self.reactor.unwatch(socket.as_fd());
            socket.as_fd().try_clone_to_owned()
        });
        self.remove(second);
        let (Some(socket), Some((is_guest, _))) = (socket, self.awaits_lane(id)) else { return };
        let socket = socket.map_err(|error| Error::invalid(error.to_string()));
        match socket.and_then(|socket| self.fabric()?.join(socket, is_guest, id)) {
            Ok(line) => {
                self.pipes[id].connection().moving().expect("it waits").carrier =
                    Some(Carrier::Fabric(line))
            }
            Err(error) => self.give_up_move(id, &error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_come_to_the_same_lane_and_curve_never_to_rdma() {
        let wishes = || Lane::ALL.iter().copied().map(Some).chain([None]);
        for (ours, theirs) in wishes().flat_map(|ours| wishes().map(move |theirs| (ours, theirs))) {
            assert_eq!(
                agree(ours, theirs, true, false).ok(),
                agree(theirs, ours, true, false).ok()
            );
            assert!(matches!(agree(ours, theirs, true, true), Ok(Lane::Shm) | Err(_)));
        }
        assert_eq!(agree(None, None, false, true), Ok(Lane::Shm));
        assert_eq!(agree(None, Some(Lane::Verbs), true, false), Ok(Lane::Verbs));
    }
}
