//! Moves the bytes and runs the jobs of a protocol that does no I/O of its own.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use farlane_fabric::Poller;
use farlane_fabric::limits::{HANDSHAKE_TIME, SILENCE};
use farlane_fabric::parts::Caller;
use slab::Slab;

use super::buffers::{Buffer, Purse};
use super::pace::Pace;
use super::queues::{Input, Output, Payload};
use super::seat::{Lobby, Seat};
use super::visitors::{Means, Presence, Turn, Visitor};
use crate::limits::{MAX_DEPTH, OWN_BUFFERS};
use crate::meter::Meter;
use crate::target::queue::{LEAST_BYTES, TURN_BYTES};
use crate::volume::Job;
use crate::wire::io::{Operation, Outcome, Request};
use crate::{Error, ErrorKind, Map, Result};

/// Replies go out when they come to this.
const SHIP: usize = 64 << 10;

/// While the socket leaves this much, no request is begun.
const BACKLOG: usize = 512 << 10;

/// A longer read or write is done in parts of this size, with so many steps of the protocol between.
const SLICE: usize = 64 << 10;
const STEPS_A_SLICE: usize = 4;

/// All that a protocol sees of the world.
pub(super) struct Wire {
    pub input: Input,
    pub output: Output,
    pub purse: Purse,
    pub lobby: Lobby,
}

pub(super) trait Speaker {
    /// What it needs to answer a request.
    type Note;

    /// Takes at most one message off the wire. An error ends the connection, once the output has gone.
    fn step(&mut self, wire: &mut Wire) -> Result<Step<Self::Note>>;

    fn answer(
        &mut self,
        wire: &mut Wire,
        note: Self::Note,
        request: Request,
        result: Result<Yield, ErrorKind>,
    );

    /// Whether it passes a read's data on without looking at it.
    fn leaves_data_alone(&self) -> bool {
        true
    }

    /// Called about once a second. An error ends the connection.
    fn check(&mut self, _wire: &mut Wire, _now: Instant) -> Result<()> {
        Ok(())
    }

    /// Whether its client has called off all that it has asked, by another way than this connection.
    fn is_obsolete(&self) -> bool {
        false
    }

    /// Whether its handshake is over.
    fn is_established(&self) -> bool;

    /// Once it has one, it keeps it.
    fn seat(&self) -> Option<&Seat>;
}

pub(super) enum Step<N> {
    Taken,
    NeedsInput,
    NeedsBuffer,
    /// The seat has yet to check it.
    Run(Work<N>),
    /// Whatever follows the output so far is in TLS.
    StartTls,
    /// The client is leaving, and waits only for what it has asked.
    Finish,
}

pub(super) struct Work<N> {
    pub request: Request,
    /// Of the request's length, if it reads or writes.
    pub buffer: Option<Buffer>,
    pub note: N,
}

/// What a request has come to.
pub(super) enum Yield {
    Nothing,
    Data(Payload),
    Map(Map),
}

enum Phase {
    Open,
    StartingTls,
    /// What has begun is answered, and then it ends so.
    Closing(Result<()>),
}

pub(super) struct Stream<S: Speaker> {
    caller: Caller,
    speaker: S,
    wire: Wire,
    on_disk: Slab<Work<S::Note>>,
    /// From its first request on, each of which is known by its slot.
    meter: Option<Meter>,
    /// The next to begin.
    held: Option<Work<S::Note>>,
    phase: Phase,
    pace: Pace,
    /// Whether anything has come since the last turn, and whether any of it may be unread.
    was_heard: bool,
    is_readable: bool,
    has_hung_up: bool,
    is_gone: bool,
    opened_at: Instant,
    /// How many bytes have moved since a check last found it in nobody's way, and when that was.
    moved: usize,
    excused_at: Instant,
}

impl<S: Speaker + 'static> Stream<S> {
    pub fn open(
        caller: Caller,
        speaker: S,
        lobby: Lobby,
        purse: Purse,
        poller: &mut Poller,
        tag: u64,
    ) -> Result<Box<dyn Visitor>> {
        poller.watch(&caller, tag)?;
        let now = Instant::now();
        Ok(Box::new(Self {
            caller,
            speaker,
            wire: Wire { input: Input::new(), output: Output::default(), purse, lobby },
            on_disk: Slab::new(),
            meter: None,
            phase: Phase::Open,
            pace: Pace::default(),
            held: None,
            was_heard: false,
            is_readable: true,
            has_hung_up: false,
            is_gone: false,
            opened_at: now,
            moved: 0,
            excused_at: now,
        }))
    }
}

impl<S: Speaker> Stream<S> {
    /// Begins requests until it must wait, or has had its share.
    fn serve(&mut self, means: &mut Means) -> Result<Turn> {
        let mut moved = 0;
        while moved < TURN_BYTES {
            if self.wire.output.len() >= SHIP {
                self.send()?;
            }
            self.is_gone |= matches!(self.phase, Phase::Open) && self.speaker.is_obsolete();
            if self.is_full() {
                return Ok(Turn::Idle);
            }
            match self.held.take() {
                Some(work) if self.must_wait(&work) => {
                    self.held = Some(work);
                    return Ok(Turn::Later);
                }
                Some(work) => moved += self.run(work, means)?,
                None if self.step()? => moved += LEAST_BYTES,
                None => return Ok(Turn::Idle),
            }
        }
        Ok(Turn::Again)
    }

    #[inline]
    fn is_full(&self) -> bool {
        let is_open = matches!(self.phase, Phase::Open) && !self.is_gone;
        !is_open || self.wire.output.len() >= BACKLOG || self.on_disk.len() >= MAX_DEPTH
    }

    /// A change waits while older ones could overtake it.
    #[inline]
    fn must_wait(&self, work: &Work<S::Note>) -> bool {
        work.request.operation.changes()
            && self.seated().volume.flights.has_orphans()
            && !self.has_hung_up
    }

    #[inline]
    fn seated(&self) -> &Seat {
        self.speaker.seat().expect("only a seated speaker has work")
    }

    /// Lets the protocol take one step. False if it must wait.
    #[inline]
    fn step(&mut self) -> Result<bool> {
        match self.speaker.step(&mut self.wire) {
            Ok(Step::Taken) => {}
            Ok(Step::Run(work)) => {
                self.pace.note_request();
                self.held = Some(work);
            }
            Ok(wait @ (Step::NeedsInput | Step::NeedsBuffer)) => {
                let taken = self.wire.purse.taken();
                self.send()?;
                let is_fed = matches!(wait, Step::NeedsInput) && self.receive()?;
                return Ok(is_fed || self.wire.purse.taken() != taken);
            }
            Ok(Step::StartTls) => self.phase = Phase::StartingTls,
            Ok(Step::Finish) => self.phase = Phase::Closing(Ok(())),
            Err(error) => self.phase = Phase::Closing(Err(error)),
        }
        Ok(true)
    }

    /// Gives the bytes that it moves.
    #[inline]
    fn run(&mut self, mut work: Work<S::Note>, means: &mut Means) -> Result<u64> {
        let (request, bytes) = (work.request, work.buffer.as_deref_mut().unwrap_or_default());
        let (job, len) = (Job::new(request, bytes.as_mut_ptr()), bytes.len());
        assert!(!request.operation.moves_data() || len as u64 == request.len);
        let seat = self.speaker.seat().expect("only a seated speaker has work");
        let meter = self.meter.get_or_insert_with(|| self.wire.lobby.meter(seat));
        let (slot, is_large) =
            (self.on_disk.vacant_key(), request.operation.moves_data() && len > SLICE);
        if let Err(refusal) = seat.check(&request) {
            meter.count_failure();
            self.speaker.answer(&mut self.wire, work.note, request, Err(refusal));
            return Ok(0);
        }
        meter.start(slot);
        let is_plain = is_large && self.speaker.leaves_data_alone() && !self.caller.is_in_tls();
        if is_plain && request.operation == Operation::Read && seat.volume.is_cached(job.range()) {
            let pages = Payload::Cached(Arc::clone(&seat.volume), request.offset, len);
            meter.finish(slot, &request, true);
            self.speaker.answer(&mut self.wire, work.note, request, Ok(Yield::Data(pages)));
            return Ok(request.len);
        }
        // SAFETY: the buffer has the job's length, and is kept untouched until the job is back.
        unsafe {
            match if is_large { self.try_in_slices(job)? } else { seat.volume.try_now(job) } {
                Some(outcome) => self.answer(slot, work, outcome),
                None => {
                    let slot = self.on_disk.insert(work);
                    means.start(self.seated(), job, slot);
                }
            }
        }
        Ok(len as u64)
    }

    /// As [`Volume::try_now`](crate::volume::Volume::try_now), but it serves the socket meanwhile. That
    /// holds so little that the client would otherwise stand still.
    ///
    /// # Safety
    /// Likewise.
    unsafe fn try_in_slices(&mut self, Job { request, bytes, .. }: Job) -> Result<Option<Outcome>> {
        for done in (0..request.len).step_by(SLICE) {
            let slice = Request {
                offset: request.offset + done,
                len: (request.len - done).min(SLICE as u64),
                ..request
            };
            // SAFETY: the caller vouches for the bytes, of which these are some.
            match unsafe { self.seated().volume.try_now(Job::new(slice, bytes.add(done as usize))) }
            {
                Some(Ok(_)) => {}
                other => return Ok(other),
            }
            self.send()?;
            self.is_readable = true;
            for _ in 0..STEPS_A_SLICE {
                if self.held.is_some() || self.is_full() || !self.step()? {
                    break;
                }
            }
        }
        Ok(Some(Ok(None)))
    }

    #[inline]
    fn answer(&mut self, slot: usize, work: Work<S::Note>, outcome: Outcome) {
        let Work { request, buffer, note } = work;
        if let Some(meter) = &mut self.meter {
            meter.finish(slot, &request, outcome.is_ok());
        }
        let result = match (outcome, buffer.filter(|_| request.operation == Operation::Read)) {
            (Err(error), _) => Err(self.seated().report(&error)),
            (Ok(Some(map)), _) => Ok(Yield::Map(map)),
            (Ok(None), data) => {
                Ok(data.map_or(Yield::Nothing, |it| Yield::Data(Payload::Buffer(it))))
            }
        };
        self.speaker.answer(&mut self.wire, note, request, result);
    }

    /// False if nothing has come.
    fn receive(&mut self) -> Result<bool> {
        if !self.is_readable {
            return Ok(false);
        }
        match self.wire.input.receive(&mut self.caller) {
            Ok(0) => self.is_gone = true,
            Ok(count) => {
                self.pace.note_bytes();
                self.moved += count;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_readable = false,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => self.lose(error)?,
        }
        if self.wire.lobby.peer.credentials.len() < self.caller.peer.credentials.len() {
            self.wire.lobby.peer = self.caller.peer.clone();
        }
        Ok(self.is_readable)
    }

    /// True if all has gone.
    fn send(&mut self) -> Result<bool> {
        let (mut sent, before) = (Ok(()), self.wire.output.len());
        while self.wire.output.len() > 0 && sent.is_ok() {
            sent = self.wire.output.send(&mut self.caller);
        }
        self.moved += before - self.wire.output.len();
        match sent.and_then(|()| self.caller.flush()) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => self.lose(error).map(|()| false),
        }
    }

    /// Clients may hang up at any time, which is worth no warning.
    fn lose(&mut self, error: io::Error) -> Result<()> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        self.is_gone = true;
        let is_usual = matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof);
        if is_usual { Ok(()) } else { Err(ErrorKind::Unreachable.because(error)) }
    }
}

impl<S: Speaker> Visitor for Stream<S> {
    fn hear(&mut self) {
        (self.was_heard, self.is_readable) = (true, true);
    }

    fn take_turn(&mut self, means: &mut Means) -> Result<Turn> {
        while let Some((slot, outcome)) = means.finished() {
            let work = self.on_disk.remove(slot);
            self.answer(slot, work, outcome);
        }
        let (turn, backlog) = (self.serve(means)?, self.wire.output.len());
        let has_sent = self.send()?;
        if std::mem::take(&mut self.was_heard) && self.is_readable {
            self.has_hung_up = self.caller.has_hung_up();
        }
        // Others wait for it from now on, so it must not wait for them, nor for its client.
        self.is_gone |= self.has_hung_up
            && (turn == Turn::Later || self.wire.output.len() >= BACKLOG)
            && matches!(self.phase, Phase::Open);
        match &self.phase {
            Phase::Closing(result) if self.is_gone || (has_sent && self.on_disk.is_empty()) => {
                result.clone().map(|()| Turn::Done)
            }
            _ if self.is_gone => Ok(Turn::Done),
            Phase::StartingTls if !self.wire.input.peek().is_empty() => {
                Err(malformed("it sent plain text after asking for TLS"))
            }
            Phase::StartingTls if has_sent => {
                self.phase = Phase::Open;
                self.caller.start_tls()?;
                Ok(Turn::Again)
            }
            // The socket has taken more after all, and so may never say that it has room.
            Phase::Open if self.wire.output.len() < backlog => Ok(Turn::Again),
            Phase::Open if turn == Turn::Idle && !self.is_readable => {
                let may_wait = means.is_alone && has_sent && self.on_disk.is_empty();
                self.is_readable = may_wait && self.pace.give_head_start();
                Ok(if self.is_readable { Turn::Again } else { Turn::Idle })
            }
            _ => Ok(turn),
        }
    }

    fn check(&mut self, now: Instant, is_short: bool) -> Result<()> {
        self.caller.check()?;
        let is_in_the_way = matches!(self.phase, Phase::Closing(_))
            || (is_short && self.wire.purse.taken() > OWN_BUFFERS);
        if !is_in_the_way
            || !self.on_disk.is_empty()
            || self.held.is_some()
            || self.moved >= OWN_BUFFERS
        {
            (self.moved, self.excused_at) = (0, now);
        }
        if !self.speaker.is_established() && now - self.opened_at > HANDSHAKE_TIME {
            Err(ErrorKind::Unreachable
                .because(format_args!("its handshake took over {HANDSHAKE_TIME:?}")))
        } else if now - self.excused_at > SILENCE {
            Err(ErrorKind::Unreachable.because(format_args!(
                "it has held buffers, and moved under 1 MiB, for {SILENCE:?}"
            )))
        } else {
            self.speaker.check(&mut self.wire, now)
        }
    }

    fn leave(&mut self) {
        self.phase = Phase::Closing(Ok(()));
    }

    fn end(&mut self, poller: &mut Poller) {
        poller.unwatch(&self.caller);
        self.caller.hang_up();
    }

    fn presence(&self) -> Presence {
        match self.phase {
            Phase::Closing(_) => Presence::Gone,
            _ if self.has_hung_up => Presence::Parting,
            _ => Presence::Here,
        }
    }

    fn lobby(&self) -> &Lobby {
        &self.wire.lobby
    }

    fn seat(&self) -> Option<&Seat> {
        self.speaker.seat()
    }
}

#[cold]
pub(super) fn malformed(what: impl std::fmt::Display) -> Error {
    ErrorKind::Malformed.because(what)
}
