//! How pipes and sockets end: by a lost connection, a withdrawal, or the program's wish.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Engine, Phase, Timer};
use crate::endpoint::Endpoint;
use crate::link::{Carrier, Link, Stage};
use crate::pipe::{PipeId, Withdrawal};
use crate::wire::command::Command;
use crate::{Error, Failure, Happened, Kind, Result};

/// How often a pipe that is leaving asks whether the peer's host has all its bytes.
const ASK_EVERY: Duration = Duration::from_millis(5);

impl Engine {
    /// A pipe's link has ended, or could not be made.
    #[cold]
    pub(super) fn lose(&mut self, id: PipeId, failure: Failure) {
        let was_open = self.pipes[id].link.is_open();
        let is_hopeless = failure.is_final() || self.is_forsaken(id);
        self.tell_of_loss(id, &failure);
        self.unlink(id);
        let pipe = &self.pipes[id];
        let is_wanted = match pipe.is_leaving {
            true => pipe.outbox.queue.messages > 0,
            false => self.phase != Phase::Withdrawing,
        };
        if was_open && pipe.is_member && !self.is_closing() {
            self.pattern.notify(id, &mut self.pipes, &self.options);
        }
        if !is_wanted || is_hopeless || !self.redial(id) {
            return self.remove(id);
        }
        match self.pipes[id].options.immediate {
            true => self.pattern.remove(id, &mut self.pipes, &self.options),
            false => self.pattern.note_room(id, &mut self.pipes),
        }
        self.announce();
    }

    /// Whether a pipe lingers only for a peer that turned it away, and has now gone. Under libzmq
    /// that peer would have dropped the messages, so programs do not expect to wait for it.
    fn is_forsaken(&mut self, id: PipeId) -> bool {
        let is_lingering = self.is_closing() || self.pipes[id].is_leaving;
        let Some(dial) = self.dials.get_mut(&id) else { return false };
        let stage = match &self.pipes[id].link {
            Link::Stream(connection) => connection.setup.as_ref().map(|setup| &setup.stage),
            _ => Some(&Stage::Connecting),
        };
        dial.was_turned_away |= matches!(stage, Some(Stage::Commands));
        is_lingering && dial.was_turned_away && matches!(stage, Some(Stage::Connecting))
    }

    fn tell_of_loss(&mut self, id: PipeId, failure: &Failure) {
        let Link::Stream(connection) = &self.pipes[id].link else {
            return if !self.pipes[id].link.is_open() {
                self.tell_of(id, Happened::Closed)
            };
        };
        let setup = connection.setup.as_deref();
        if let Some(pipe) = setup.and_then(|setup| setup.joins) {
            return self.give_up_move(pipe, failure);
        }
        match setup.map(|setup| &setup.stage) {
            // A refusal is worth hearing of, where a peer that is not there yet is not.
            Some(Stage::Connecting) if matches!(failure, Failure::Fabric(_)) => {
                self.tell_of(id, Happened::HandshakeFailed(failure.clone()));
                self.tell_of(id, Happened::Closed);
            }
            Some(Stage::Connecting | Stage::Tunnel(_)) => self.tell_of(id, Happened::Closed),
            Some(Stage::Moving(_)) | None => {
                self.tell_of(id, Happened::Disconnected(failure.clone()))
            }
            Some(_) => {
                self.tell_of(id, Happened::HandshakeFailed(failure.clone()));
                self.tell_of(id, Happened::Disconnected(failure.clone()));
            }
        }
    }

    fn unlink(&mut self, id: PipeId) {
        [Timer::Stage, Timer::Heart, Timer::Leaving]
            .into_iter()
            .for_each(|timer| self.timers.cancel(timer(id)));
        match self.pipes.unlink(id) {
            Link::Down => {}
            Link::Inproc(mut end) => self.pipes.counts.abandoned += end.desert() as u64,
            Link::Stream(mut connection) => {
                // One that is still greeting may have been handed to the fabric.
                if !connection.is_greeting()
                    && let Carrier::Kernel(socket) = &mut connection.control.carrier
                {
                    socket.drain();
                }
                if let Some(setup) = &connection.setup {
                    self.joins.remove(&setup.handshake.offer.secret);
                }
                self.drop_carrier(connection.moving().and_then(|moving| moving.carrier.as_ref()));
                self.drop_carrier(connection.lane.as_ref().map(|lane| &lane.carrier));
                self.drop_carrier(Some(&connection.control.carrier));
            }
        }
    }

    pub(super) fn drop_carrier(&mut self, carrier: Option<&Carrier>) {
        if let (Some(Carrier::Fabric(line)), Some(fabric)) = (carrier, &mut self.pipes.fabric) {
            fabric.abort(*line);
        }
    }

    /// Ends a pipe now. What has come from it can still be received.
    pub(super) fn remove(&mut self, id: PipeId) {
        self.unlink(id);
        self.timers.cancel(Timer::Linger(id));
        self.dials.remove(&id);
        self.pattern.remove(id, &mut self.pipes, &self.options);
        self.pipes.release(id);
        self.announce();
    }

    /// Undoes a bind or a connect. What has come that way is dropped, as libzmq has it.
    pub fn disconnect(&mut self, text: &str) -> Result<()> {
        text.parse::<Endpoint>()?;
        let bound = self
            .listeners
            .iter()
            .find(|(_, it)| *it.endpoint == *text || it.asked.as_deref() == Some(text));
        let bound = bound.map(|(index, _)| index).map(|index| self.unlisten(index));
        let endpoint = bound.clone().unwrap_or_else(|| Arc::from(text));
        let pipes = self.pipes.iter().filter(|pipe| pipe.endpoint == endpoint && !pipe.is_leaving);
        let ids: Vec<_> = pipes.map(|pipe| pipe.id).collect();
        if ids.is_empty() && bound.is_none() {
            return Err(Error::NoEndpoint(text.into()));
        }
        let deadline = self.linger_until();
        ids.into_iter().for_each(|id| self.drop_pipe(id, deadline));
        Ok(())
    }

    fn linger_until(&self) -> Option<Instant> {
        self.options.linger.and_then(|linger| Instant::now().checked_add(linger))
    }

    /// Lets go of the pipes that the pattern has no more use for.
    pub(super) fn dismiss(&mut self) {
        while let Some(id) = self.pattern.dismissed.pop() {
            self.retire(id, self.linger_until());
        }
    }

    fn drop_pipe(&mut self, id: PipeId, deadline: Option<Instant>) {
        if self.pipes.get(id).is_some() && !self.pattern.is_reading(id) {
            self.pipes.counts.abandoned += self.pipes.skip_all(id);
        }
        self.retire(id, deadline);
    }

    /// Has a pipe finish sending, until the deadline, and go.
    fn retire(&mut self, id: PipeId, deadline: Option<Instant>) {
        let Some(pipe) = self.pipes.get(id).filter(|pipe| !pipe.is_spent() && !pipe.is_leaving)
        else {
            return;
        };
        pipe.is_leaving = true;
        self.pattern.remove(id, &mut self.pipes, &self.options);
        self.pipes.flush(id);
        match deadline {
            Some(deadline) if deadline <= Instant::now() => return self.remove(id),
            Some(deadline) => self.timers.set(Timer::Linger(id), deadline),
            None => {}
        }
        self.pipes.touch(id);
        self.try_to_leave(id);
    }

    /// Removes a pipe that is leaving, once nothing that it accepted can be lost by that.
    pub(super) fn try_to_leave(&mut self, id: PipeId) {
        let pipe = &mut self.pipes[id];
        let (has_messages, withdrawal) = (pipe.outbox.queue.messages > 0, pipe.withdrawal);
        let talks_back = pipe.sending.limit.is_some() || pipe.options.heartbeat.is_some();
        let connection = match &mut pipe.link {
            Link::Stream(connection) if connection.is_open() => connection,
            _ if has_messages => return,
            _ => return self.remove(id),
        };
        let talks_back = talks_back || connection.heart.was_pinged();
        if has_messages || (connection.has_backlog() && !connection.has_lost_control) {
            return;
        }
        // Until the peer has taken its loans in, they count against no limit of its own.
        if connection.ring().is_some_and(|shm| shm.has_loans_out())
            && withdrawal != Withdrawal::Confirmed
        {
            return self.ask_to_withdraw(id);
        }
        let lane = connection.lane.as_ref().map(|lane| &lane.carrier);
        let control = Some(&connection.control.carrier).filter(|_| !connection.has_lost_control);
        match (lane, control) {
            // The fabric says when it has finished. It may have the MOVE, if not the messages.
            (Some(&Carrier::Fabric(line)), _) | (_, Some(&Carrier::Fabric(line))) => {
                self.pipes.fabric.iter_mut().for_each(|fabric| fabric.close(line));
            }
            // A closed socket answers anything with a reset, which loses what it had yet to send.
            (_, Some(Carrier::Kernel(socket)))
                if talks_back && socket.has_unsent() && !socket.has_hung_up =>
            {
                self.set_timer(Timer::Leaving(id), ASK_EVERY);
            }
            _ => self.remove(id),
        }
    }

    /// Asks every peer to send no more, and takes on no new one.
    pub fn withdraw(&mut self) -> Result<()> {
        if !matches!(self.pattern.kind, Kind::Pull | Kind::Rep | Kind::Dealer | Kind::Router) {
            return Err(self.pattern.unsupported("withdraw"));
        }
        self.phase = Phase::Withdrawing;
        self.unlisten_all();
        for id in self.pipes.ids() {
            match &self.pipes[id].link {
                link if link.is_open() => self.ask_to_withdraw(id),
                Link::Down if !self.pipes[id].is_spent() => self.retire(id, self.linger_until()),
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn ask_to_withdraw(&mut self, id: PipeId) {
        if self.pipes[id].withdrawal == Withdrawal::Unasked
            && self.pipes[id].sending.limit.is_some()
        {
            self.pipes[id].withdrawal = Withdrawal::Asked;
            self.pipes.command(id, Command::Withdraw);
        }
    }

    /// The peer has asked for no more messages.
    pub(super) fn let_withdraw(&mut self, id: PipeId) {
        if !std::mem::replace(&mut self.pipes[id].is_withdrawn, true) {
            self.pipes.command(id, Command::Withdrawn);
        }
    }

    /// The peer has sent its last message.
    pub(super) fn note_withdrawn(&mut self, id: PipeId) {
        self.pipes[id].withdrawal = Withdrawal::Confirmed;
        self.announce();
    }

    /// Whether the socket has withdrawn, and no message can be on its way to it.
    pub fn is_withdrawn(&self) -> bool {
        self.phase == Phase::Withdrawing
            && self.pipes.iter().all(|pipe| match &pipe.link {
                link if link.is_open() => {
                    pipe.withdrawal != Withdrawal::Asked && !link.is_mid_message()
                }
                link => matches!(link, Link::Down),
            })
    }

    fn unlisten_all(&mut self) {
        // Those that have connected by name are taken in while the name still leads here.
        self.read_letters();
        let indices: Vec<_> = self.listeners.iter().map(|(index, _)| index).collect();
        indices.into_iter().for_each(|index| _ = self.unlisten(index));
    }

    /// The program has dropped the socket.
    pub fn close(&mut self) {
        self.unlisten_all();
        let deadline = self.linger_until();
        self.phase = Phase::Closing(deadline);
        self.pattern.abandon_parts(&mut self.pipes);
        for id in self.pipes.ids() {
            self.pipes.counts.abandoned += self.pipes.skip_all(id);
        }
        self.set_timer(Timer::Backlog, self.options.linger);
        self.look();
        self.go_on_closing();
    }

    /// The pipes stay while there is a backlog that one of them may ask for.
    pub(super) fn go_on_closing(&mut self) {
        let Phase::Closing(deadline) = self.phase else { return };
        if matches!(self.pattern.backlog(), (0, _) | (_, 0))
            && !std::mem::replace(&mut self.has_let_go, true)
        {
            self.pattern.abandon_backlog(&mut self.pipes);
            self.pipes.ids().into_iter().for_each(|id| self.drop_pipe(id, deadline));
        }
    }

    pub fn has_closed(&self) -> bool {
        self.has_let_go && self.pipes.len() == 0
    }
}
