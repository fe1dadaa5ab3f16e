//! A pipe's turn: writing what waits, reading what has come, and acting on commands.

use std::time::Instant;

use super::{Engine, Timer};
use crate::limits::{LEAST_HEADWAY, UNSENT_COMMANDS};
use crate::link::{Carrier, Framing, Link, Side, Stage};
use crate::pipe::PipeId;
use crate::wire::command::Command;
use crate::wire::frame::COMMAND;
use crate::wire::greeting::GREETING;
use crate::zmtp::{Beat, Body, Frame};
use crate::{Failure, Message, Violation};

/// The most that one read takes from the kernel or the fabric, and from shared memory, where the
/// sender is better off with its room back early.
const READ: usize = 256 << 10;
const READ_SHARED: usize = 16 << 10;

/// A body that lacks this much is read straight to its place, where that costs a system call.
const DIRECT_FROM: usize = 64 << 10;

/// The reads of one turn, so that other pipes get theirs.
const READS: usize = 16;

/// The bytes that a STREAM socket makes one message of.
const RAW_PART: usize = 8 << 10;

impl Engine {
    /// True if there was anything to do. The pipe may be gone afterwards.
    #[inline(never)]
    pub(super) fn turn(&mut self, id: PipeId) -> bool {
        let wrote = self.pipes.flush(id);
        if wrote {
            self.note_headway(id);
        }
        let read = match &mut self.pipes[id].link {
            Link::Stream(connection) if connection.is_open() && !connection.has_control_news => {
                self.read_messages(id)
            }
            Link::Stream(_) => self.read_control(id),
            Link::Inproc(_) => self.read_inproc(id),
            Link::Down => Ok(false),
        };
        match (read, self.pipes.get(id)) {
            (Err(failure), Some(_)) => self.lose(id, failure),
            (Ok(false), _) if !wrote => return false,
            (_, Some(pipe)) if pipe.is_leaving => self.try_to_leave(id),
            (_, Some(_)) => self.pipes.touch(id),
            (_, None) => {}
        }
        true
    }

    /// The link has taken some of what was waiting.
    fn note_headway(&mut self, id: PipeId) {
        let pipe = &mut self.pipes[id];
        // A ping may be far back in a long queue. A peer that keeps reading that is alive.
        let is_reading = !pipe.outbox.is_empty();
        pipe.connection().heart.heard |= is_reading;
        if pipe.receiving.is_owed {
            self.pipes.replenish(id);
        }
        self.note_room(id);
    }

    /// Reads the stream of messages of an open connection. True if it had anything.
    #[inline(always)]
    fn read_messages(&mut self, id: PipeId) -> Result<bool, Failure> {
        let before = self.pipes[id].inbox.arrived();
        let mut outcome = Ok(false);
        for _ in 0..READS {
            let goes_on = self.read_once(id).map(|(has_read, goes_on)| {
                outcome = Ok(has_read || outcome == Ok(true));
                goes_on
            });
            match goes_on {
                Ok(true) => {}
                Ok(false) => break,
                Err(failure) => {
                    outcome = Err(failure);
                    break;
                }
            }
        }
        // What came before a failure still counts.
        if self.pipes[id].inbox.arrived() > before {
            self.note_arrivals(id)?;
        }
        outcome
    }

    /// Whether it read anything, and whether to read again at once.
    #[inline(always)]
    fn read_once(&mut self, id: PipeId) -> Result<(bool, bool), Failure> {
        let was_stalled = self.pipes[id].stall.is_some();
        let (connection, fabric) = self.pipes.connection(id);
        let has_lost_control = connection.has_lost_control;
        if !connection.data().carrier.is_readable(fabric.as_deref()) {
            // Without its first connection, a ring is read to its end and no further.
            let is_over = has_lost_control && connection.ring().is_some();
            return if is_over { Err(Failure::HUNG_UP) } else { Ok((false, false)) };
        }
        let allowed = self.pipes.allowance(id);
        if allowed == 0 {
            if !was_stalled {
                self.note_stall(id);
            }
            return Ok((false, false));
        }
        let (connection, fabric) = self.pipes.connection(id);
        connection.heart.heard = true;
        let stream = connection.data();
        let is_shared = matches!(stream.carrier, Carrier::Shm(_));
        let missing = stream.decoder.missing();
        let has_read = if missing >= if is_shared { 1 } else { DIRECT_FROM } {
            let read =
                |body: &mut _, most: usize| stream.carrier.read(body, most.min(allowed), fabric);
            let frame = stream.decoder.fill(read)?;
            let has_read = frame.is_some() || stream.decoder.missing() < missing;
            // Parts this large would fill a ring within a head start.
            self.pipes.has_caught_up = false;
            frame.map_or(Ok(()), |frame| self.hear(id, Side::Data, frame))?;
            has_read
        } else {
            self.scratch.reserve(READ);
            let most = allowed.min(if is_shared { READ_SHARED } else { READ });
            stream.carrier.read(&mut self.scratch, most, fabric)?;
            self.pipes.has_caught_up = self.scratch.len() < most;
            self.absorb_scratch(id, Side::Data)?
        };
        self.pipes.recount(id);
        // A part that has begun is finished. On shm, so are a few more large ones that are there.
        let is_mid_frame = !self.pipes[id].connection().data().decoder.is_between_frames();
        self.pipes.has_caught_up &= !is_mid_frame;
        Ok((has_read, has_read && (is_mid_frame || (is_shared && missing > 0))))
    }

    /// Reads a connection that is being set up, or the first stream of one that has moved.
    #[cold]
    fn read_control(&mut self, id: PipeId) -> Result<bool, Failure> {
        let (connection, fabric) = self.pipes.connection(id);
        let most = match connection.setup.as_ref().map(|setup| &setup.stage) {
            Some(Stage::Connecting) => return self.check_connected(id).map(|()| false),
            Some(Stage::Tunnel(_)) => return self.hear_proxy(id),
            Some(Stage::Approval(_)) => return self.check_approval(id),
            Some(Stage::Greeting(heard)) => GREETING - heard.len(),
            _ => READ_SHARED,
        };
        let has_moved = connection.lane.is_some();
        self.scratch.reserve(READ);
        match connection.control.carrier.read(&mut self.scratch, most, fabric) {
            Err(_) if has_moved => connection.has_lost_control = true,
            read => read?,
        }
        connection.has_control_news &= !self.scratch.is_empty();
        connection.heart.heard |= !self.scratch.is_empty();
        let before = self.pipes[id].inbox.arrived();
        let has_read = self.absorb_scratch(id, Side::Control);
        match self.pipes.get(id).filter(|pipe| pipe.link.is_open()) {
            // The first messages can come with the last of the handshake.
            Some(pipe) if pipe.inbox.arrived() > before => {
                self.pipes.recount(id);
                self.note_arrivals(id).and(has_read)
            }
            Some(_) if has_moved => Ok(has_read? | self.read_messages(id)?),
            _ => has_read,
        }
    }

    /// True if there was anything in it.
    #[inline(always)]
    fn absorb_scratch(&mut self, id: PipeId, side: Side) -> Result<bool, Failure> {
        let mut scratch = std::mem::take(&mut self.scratch);
        let absorbed = self.absorb(id, side, &scratch).map(|()| !scratch.is_empty());
        scratch.clear();
        self.scratch = scratch;
        absorbed
    }

    #[inline(always)]
    fn absorb(&mut self, id: PipeId, side: Side, mut input: &[u8]) -> Result<(), Failure> {
        while !input.is_empty() {
            // A frame may have ended the connection.
            let Some(pipe) = self.pipes.get(id) else { break };
            let Link::Stream(connection) = &mut pipe.link else { break };
            if connection.is_greeting() {
                return self.hear_greeting(id, input);
            }
            let carries_messages = connection.carries_messages(side);
            // A time to live runs only from the peer's last word.
            connection.heart.heard = true;
            let stream = connection.stream(side);
            let origin = stream.decoder.origin.as_ref();
            match stream.framing {
                Framing::Raw => {
                    return Ok(input
                        .chunks(RAW_PART)
                        .try_for_each(|part| pipe.inbox.push(0, part, origin))?);
                }
                Framing::Plain
                    if carries_messages
                        && stream.decoder.is_between_frames()
                        && pipe.inbox.is_between_messages() =>
                {
                    let (run, messages) = stream.decoder.skim(&mut input);
                    pipe.inbox.queue.push_run(run, messages);
                    if input.is_empty() {
                        break;
                    }
                }
                _ => {}
            }
            if let Some(frame) = stream.decoder.next(&mut input)? {
                self.hear(id, side, frame)?;
            }
        }
        Ok(())
    }

    fn hear(
        &mut self,
        id: PipeId,
        side: Side,
        Frame { mut flags, body }: Frame,
    ) -> Result<(), Failure> {
        let pipe = &mut self.pipes[id];
        let Link::Stream(connection) = &mut pipe.link else { unreachable!("a frame has come") };
        let carries_messages = connection.carries_messages(side);
        let stream = connection.stream(side);
        let origin = stream.decoder.origin.as_ref();
        let mut part = match (body, &stream.framing, &mut stream.carrier) {
            (Body::Here(bytes), Framing::Plain, _) if flags == COMMAND || !carries_messages => {
                return self.hear_command(id, flags, bytes);
            }
            (Body::Here(bytes), Framing::Plain, _) => {
                return Ok(pipe.inbox.push(flags, bytes, origin)?);
            }
            (Body::Here([]), ..) => return Err(Violation::UnexpectedCommand.into()),
            (Body::Here(bytes), ..) => Message::copy_of(bytes, origin),
            (Body::Gathered(part), ..) => part,
            (Body::Lent { slot, fresh, writable, len }, _, Carrier::Shm(shm))
                if flags != COMMAND =>
            {
                shm.borrow((slot, fresh, writable), len, origin)?
            }
            (Body::Lent { .. }, ..) => return Err(Violation::Framing.into()),
        };
        if let Framing::Curve(cipher) = &mut stream.framing {
            flags = part.edit(|body| cipher.open(body))?;
            if flags & COMMAND == 0 && part.len() > pipe.options.max_part {
                return Err(Violation::TooLarge.into());
            }
        }
        if flags & COMMAND != 0 || !carries_messages {
            return self.hear_command(id, flags, &part);
        }
        Ok(pipe.inbox.push_message(flags, part)?)
    }

    #[inline(never)]
    fn hear_command(&mut self, id: PipeId, flags: u8, body: &[u8]) -> Result<(), Failure> {
        let (publishes, pipe) = (self.pattern.kind.publishes(), &mut self.pipes[id]);
        let is_farlane = pipe.sending.limit.is_some();
        let Link::Stream(connection) = &mut pipe.link else { unreachable!("a frame has come") };
        if let Some(setup) =
            connection.setup.as_mut().filter(|it| !matches!(it.stage, Stage::Moving(_)))
        {
            // Some peers do not flag the commands of a handshake.
            let step = match setup.stage {
                Stage::Commands => setup.handshake.hear(body),
                _ => Err(Violation::UnexpectedCommand.into()),
            };
            return self.take_step(id, step);
        }
        if flags != COMMAND {
            return Err(Violation::Framing.into());
        }
        match Command::parse(body)? {
            command if !connection.is_open() => return self.hear_move(id, command),
            Command::Ping { ttl, context } => {
                connection.heart.pinged(ttl, Instant::now());
                self.say_beat(id, Command::Pong(context));
                self.schedule_beat(id);
            }
            command @ (Command::Subscribe(topic) | Command::Cancel(topic))
                if publishes && pipe.inbox.is_between_messages() =>
            {
                let wish = [&[matches!(command, Command::Subscribe(_)).into()], topic].concat();
                pipe.inbox.push(0, &wish, connection.data().decoder.origin.as_ref())?;
            }
            Command::Credit(limit) if is_farlane => self.credit(id, limit),
            Command::Withdraw if is_farlane => self.let_withdraw(id),
            Command::Withdrawn if is_farlane => self.note_withdrawn(id),
            Command::Forget(slot) => {
                connection.ring().map_or(Ok(()), |shm| shm.ring.forget(slot))?
            }
            _ => {}
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn note_arrivals(&mut self, id: PipeId) -> Result<(), Failure> {
        self.pipes.end_favour(id);
        if self.is_closing() || (self.pipes[id].is_leaving && !self.pattern.is_reading(id)) {
            self.pipes.counts.abandoned += self.pipes.skip_all(id);
            return Ok(());
        }
        self.announce();
        self.pipes.give_slack(id);
        Ok(self.pattern.note_arrivals(id, &mut self.pipes, &self.options)?)
    }

    pub(super) fn credit(&mut self, id: PipeId, limit: u64) {
        let sending = &mut self.pipes[id].sending;
        sending.limit = sending.limit.max(Some(limit));
        self.note_room(id);
    }

    /// The pipe is no longer read, and so neither is its credit, nor perhaps its heartbeat.
    #[cold]
    fn note_stall(&mut self, id: PipeId) {
        let connection = self.pipes[id].connection();
        if connection.lane.is_none() && connection.heart.was_pinged() {
            connection.heart.deafened(Instant::now());
            self.schedule_beat(id);
        }
        self.note_room(id);
    }

    pub(super) fn beat(&mut self, id: PipeId) {
        let pipe = &mut self.pipes[id];
        let Link::Stream(connection) = &mut pipe.link else { return };
        let is_deaf =
            pipe.stall.is_some() && connection.lane.is_none() || connection.has_lost_control;
        // A farlane peer with a full queue says so. Any other cannot.
        let is_excused = pipe.sending.limit.is_none()
            && connection.control.carrier.kernel().is_some_and(|socket| socket.is_held_up());
        let ttl = (pipe.options.heartbeat_ttl.as_millis() / 100).try_into().unwrap_or(u16::MAX);
        match connection.heart.beat(&pipe.options, Instant::now(), is_deaf, is_excused) {
            _ if matches!(connection.control.framing, Framing::Raw) => return,
            Beat::Dead => return self.lose(id, Failure::SILENT),
            Beat::Ping => self.say_beat(id, Command::Ping { ttl, context: &[] }),
            Beat::Pong => self.say_beat(id, Command::Pong(&[])),
            Beat::Rest => {}
        }
        self.schedule_beat(id);
    }

    fn say_beat(&mut self, id: PipeId, command: Command) {
        let (connection, fabric) = self.pipes.connection(id);
        if connection.lane.is_none() {
            self.pipes.command(id, command);
        } else if connection.control.ahead.len() < UNSENT_COMMANDS {
            connection.control.say(command);
            connection.control.flush_ahead(fabric);
        }
    }

    fn schedule_beat(&mut self, id: PipeId) {
        match self.pipes[id].connection().heart.next() {
            Some(at) => self.timers.set(Timer::Heart(id), at),
            None => self.timers.cancel(Timer::Heart(id)),
        }
    }

    /// Cuts off a peer that all others are waiting for, if it has hardly sent anything of late.
    pub(super) fn check_headway(&mut self) {
        if let (Some((id, before)), Some((still, now))) =
            (self.favoured.take(), self.pipes.favoured())
            && id == still
            && (before..before + LEAST_HEADWAY.0).contains(&now)
            && self.pipes.others_wait()
        {
            self.lose(id, Failure::SILENT);
        }
    }
}
