//! A queue's connection: it is taken through the control stages, and made again when it breaks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farlane_fabric::parts::Backoff;
use farlane_fabric::{Address, ConnectionId, Event, Info, Message, Poller};

use super::{Memory, explain, homes};
use crate::outlet::Outlet;
use crate::wire::control::{self, Draft, Origin, Pass, Request, Response};
use crate::{Error, ErrorKind, Result, VolumeInfo, wire};

/// Timers.
const REDIAL: u64 = 0;
const GIVE_UP: u64 = 1;

/// The pause after an attempt that failed: at first, and at most.
const PAUSE: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(200)];

/// What the control stages are allowed, however little of the patience is left.
const LEAST_TO_START: Duration = Duration::from_secs(5);

/// How long each of a volume's home and the first node is tried, before the other is.
const AT_HOME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Nothing is being tried, since nothing needs the target.
    Down,
    Pausing,
    Dialling,
    Configuring,
    Connecting,
    Starting,
    Started,
    /// The program is making control requests of its own.
    Stopped,
}

/// What a link has to tell its queue.
pub(super) enum News {
    Replies(Message),
    /// Requests can be sent, and those that were unanswered must be sent again.
    Started,
    /// The volume has a new incarnation, which may be another volume if it is a draft.
    Restarted {
        is_the_same: bool,
    },
    /// The connection has ended. If `flushed`, the target made every answered write durable first.
    Lost {
        error: Error,
        flushed: bool,
    },
    /// No more attempts will be made for the requests that are waiting.
    GaveUp(Error),
    Response(Response),
}

pub(super) struct Link {
    pub poller: Poller,
    pub outlet: Outlet,
    pub memory: Memory,
    pub pass: Pass,
    address: Address,
    /// The node that a cluster has sent it to, and how often it has been sent on in a row.
    home: Option<Address>,
    hops: u32,
    doubts_home: bool,
    draft: Option<Draft>,
    origin: Origin,
    phase: Phase,
    connection: Option<ConnectionId>,
    /// The last connection, volume and incarnation.
    pub info: Option<Arc<Info>>,
    pub volume: Option<(VolumeInfo, u64)>,
    /// When to give up. It stands from the first attempt until a request has been answered.
    deadline: Option<Instant>,
    backoff: Backoff,
}

impl Link {
    pub fn new(address: Address, draft: Option<Draft>, memory: &Memory) -> Result<Self> {
        Ok(Self {
            poller: Poller::new()?,
            outlet: Outlet::default(),
            memory: memory.clone(),
            pass: Pass::default(),
            home: homes::recall(&address),
            hops: 0,
            doubts_home: false,
            address,
            draft,
            origin: Origin { queue: crate::random(), generation: 0 },
            phase: Phase::Down,
            connection: None,
            info: None,
            volume: None,
            deadline: None,
            backoff: Backoff::default(),
        })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    #[inline]
    pub fn is_started(&self) -> bool {
        self.phase == Phase::Started
    }

    /// Starts to connect, unless that is done or under way.
    #[inline]
    pub fn raise(&mut self, patience: Duration) {
        if self.phase == Phase::Down {
            // Long enough to be for ever, and short enough to add to any instant.
            let patience = patience.min(Duration::from_secs(1 << 32));
            self.deadline.get_or_insert_with(|| Instant::now() + patience);
            self.phase = Phase::Pausing;
            let _ = self.poller.set_timer(REDIAL, Instant::now());
        }
    }

    /// The target is of use again, so the next failure gets all the patience.
    #[inline]
    pub fn note_progress(&mut self) {
        (self.deadline, self.backoff) = (None, Backoff::default());
    }

    #[inline]
    pub fn send(&mut self) {
        if let Some(connection) = self.connection {
            self.outlet.send(&mut self.poller, connection);
        }
    }

    fn ask(&mut self, request: &Request, phase: Phase) {
        if let Some(connection) = self.connection {
            self.outlet.say(&mut self.poller, connection, request);
            self.phase = phase;
        }
    }

    /// Sends a request of the program's. A `start` gives [`News::Started`], and any other its
    /// response.
    pub fn control(&mut self, request: &Request) {
        self.ask(
            request,
            if matches!(request, Request::Start) { Phase::Starting } else { Phase::Stopped },
        );
    }

    /// Makes a later connection open the volume as it now is.
    pub fn update(&mut self, volume: VolumeInfo) -> Result<()> {
        self.draft = (self.draft.filter(|_| volume.name.is_empty()))
            .map(|draft| Draft { size: volume.size, ..draft });
        self.address = self.address.clone().with_name(&volume.name)?;
        self.volume = self.volume.take().map(|(_, incarnation)| (volume, incarnation));
        Ok(())
    }

    #[inline]
    pub fn on_event(&mut self, event: Event) -> Option<News> {
        let current = self.connection;
        let handled = match event {
            Event::Message { connection, message } if Some(connection) == current => {
                if self.is_started() && !control::is_control(&message) {
                    return Some(News::Replies(message));
                }
                match control::decode(&message) {
                    Ok(Response::Leaving { error, flushed }) => {
                        return Some(self.fail(error, flushed));
                    }
                    response => response.and_then(|response| self.on_response(response)),
                }
            }
            Event::Connected { connection, info, .. } if Some(connection) == current => {
                self.on_connected(info).map(|()| None)
            }
            Event::Closed { connection, reason } if Some(connection) == current => {
                Err(if self.phase == Phase::Dialling {
                    explain(self.place(), reason)
                } else {
                    reason.into()
                })
            }
            Event::Ready { .. } => {
                self.send();
                Ok(None)
            }
            Event::Timer { tag: REDIAL } if self.phase == Phase::Pausing => {
                self.dial().map(|()| None)
            }
            Event::Timer { tag: GIVE_UP }
                if !matches!(self.phase, Phase::Started | Phase::Stopped | Phase::Down) =>
            {
                Err(ErrorKind::Unreachable.because("the target did not start the queue in time"))
            }
            _ => Ok(None),
        };
        handled.unwrap_or_else(|error| Some(self.fail(error, false)))
    }

    fn place(&self) -> &Address {
        self.home.as_ref().filter(|_| !self.doubts_home).unwrap_or(&self.address)
    }

    fn time_left(&self) -> Duration {
        self.deadline.map_or(Duration::ZERO, |it| it.saturating_duration_since(Instant::now()))
    }

    fn dial(&mut self) -> Result<()> {
        self.phase = Phase::Dialling;
        // Whole milliseconds, since a failure names the time.
        let left = Duration::from_millis(self.time_left().as_micros().div_ceil(1000) as u64);
        // Either may be gone for good, and the other know where the volume is now.
        let left = if self.home.is_some() { left.min(AT_HOME) } else { left };
        let address = self.place().to_string();
        let options = wire::dialling().timeout(left);
        self.connection = Some(self.poller.connect(self.memory.domain(), &address, &options)?);
        Ok(())
    }

    fn on_connected(&mut self, info: Arc<Info>) -> Result<()> {
        wire::check_target(&self.address, &info)?;
        self.poller.set_timer(GIVE_UP, Instant::now() + self.time_left().max(LEAST_TO_START))?;
        self.info = Some(info);
        self.origin.generation += 1;
        let (name, draft, origin) = (self.address.name().into(), self.draft, self.origin);
        let id = self.volume.as_ref().filter(|_| draft.is_none()).map(|it| it.0.id.clone());
        let pass = self.pass.clone();
        self.ask(&Request::Configure { name, id, draft, origin, pass }, Phase::Configuring);
        Ok(())
    }

    fn on_response(&mut self, response: Response) -> Result<Option<News>> {
        match (self.phase, response) {
            (Phase::Configuring, Response::Configured { volume, incarnation }) => {
                self.home.take_if(|_| std::mem::take(&mut self.doubts_home));
                let news = self.compare(&volume, incarnation);
                self.volume = Some((volume, incarnation));
                let descriptor = self.memory.descriptor().to_string();
                self.ask(&Request::Connect { descriptor }, Phase::Connecting);
                Ok(news)
            }
            (Phase::Configuring, Response::Elsewhere { node }) if self.hops < homes::MAX_HOPS => {
                self.connection
                    .take()
                    .into_iter()
                    .for_each(|connection| self.poller.abort(connection));
                (self.home, self.hops, self.doubts_home) =
                    (Some(homes::learn(&self.address, &node)?), self.hops + 1, false);
                self.dial().map(|()| None)
            }
            (Phase::Configuring, Response::Elsewhere { .. }) => Err(homes::too_many_hops()),
            (Phase::Connecting, Response::Done) => {
                self.ask(&Request::Start, Phase::Starting);
                Ok(None)
            }
            (Phase::Starting, Response::Done) => {
                self.phase = Phase::Started;
                self.poller.cancel_timer(GIVE_UP);
                Ok(Some(News::Started))
            }
            (Phase::Stopped, response) => Ok(Some(News::Response(response))),
            (_, response) => Err(response.into_error()),
        }
    }

    /// How a volume that has just been opened differs from the one before.
    fn compare(&self, volume: &VolumeInfo, incarnation: u64) -> Option<News> {
        let (old, old_incarnation) = self.volume.as_ref()?;
        let is_the_same = old.id == volume.id;
        (*old_incarnation != incarnation).then_some(News::Restarted { is_the_same })
    }

    /// Ends the connection. What comes next depends on whether another could do better.
    #[cold]
    pub fn fail(&mut self, error: Error, flushed: bool) -> News {
        self.connection.take().into_iter().for_each(|connection| self.poller.abort(connection));
        self.poller.cancel_timer(GIVE_UP);
        self.outlet = Outlet::default();
        let was_in_use = matches!(self.phase, Phase::Started | Phase::Stopped);
        let is_hopeless = error.kind() != ErrorKind::Unreachable || self.time_left().is_zero();
        if self.home.is_some() && self.phase == Phase::Dialling {
            homes::forget(&self.address);
            self.doubts_home = !self.doubts_home;
        }
        (self.phase, self.hops) = (Phase::Down, 0);
        if was_in_use && self.deadline.is_none() {
            return News::Lost { error, flushed };
        }
        if is_hopeless {
            self.home.take().into_iter().for_each(|_| homes::forget(&self.address));
            self.note_progress();
            return News::GaveUp(error);
        }
        self.phase = Phase::Pausing;
        let _ = self.poller.set_timer(REDIAL, Instant::now() + self.backoff.pause(PAUSE));
        News::Lost { error, flushed }
    }
}
