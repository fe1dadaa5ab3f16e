//! The queued interface.

use std::fmt;
use std::time::{Duration, Instant};

use farlane_fabric::{Events, Idle, Info, Lane, Polls};
use slab::Slab;
use zerocopy::IntoBytes;

use super::ledger::{Ledger, Mark, writes_lost};
use super::link::{Link, News};
use super::{Completion, Memory, Options, Request, route};
use crate::crew::Waiting;
use crate::limits::{MAX_DEPTH, MAX_INLINE};
use crate::meter::Meter;
use crate::wire::control::{self, Draft, Response};
use crate::wire::io::{self, Operation, Outcome, ReplyHead, RequestHead};
use crate::{Error, ErrorKind, Medium, Result, VolumeInfo};

/// How long dropping a queue waits for the target to let go of the volume.
const FAREWELL: Duration = Duration::from_secs(1);

/// Many requests in flight on one volume, whose data moves straight to and from a [`Memory`].
///
/// The calling thread does the work. For more cores, open more queues.
///
/// ```
/// use farlane_store::{Medium, Memory, Options, Queue, Request, Target, TargetOptions};
///
/// # fn main() -> farlane_store::Result<()> {
/// # let target = Target::start("far://127.0.0.1:0", &TargetOptions::default())?;
/// # let node = target.address().to_string();
/// let memory = Memory::new(32 * 4096)?;
/// let mut queue = Queue::draft(&node, 1 << 30, Medium::Memory, &memory, &Options::new())?;
/// for slot in 0..32 {
///     queue.push(slot as u64, Request::read(slot as u64 * 8192, slot * 4096..(slot + 1) * 4096))?;
/// }
/// let mut completions = Vec::new();
/// while !queue.is_empty() {
///     queue.poll(&mut completions, None)?;
/// }
/// assert!(completions.len() == 32 && completions.iter().all(|it| it.result.is_ok()));
/// # Ok(())
/// # }
/// ```
///
/// # When the target goes away
/// The queue connects again and repeats the unanswered requests. The target first sees to it that
/// nothing of the old connection can still land. If it was restarted while this queue had writes
/// that were complete and not flushed, the next flush fails with [`ErrorKind::WritesLost`].
///
/// Requests that have waited for [`Options::reconnect_timeout`] fail, and later ones try afresh. Until
/// [`reconnect`](Self::reconnect) or a request has succeeded, a read that failed so may still
/// land in its range of memory.
pub struct Queue {
    link: Link,
    events: Events,
    patience: Duration,
    waiting: Waiting,
    /// How many of the pending requests wait for a sync.
    flushing: usize,
    /// A request's place here is its tag on the wire.
    pending: Slab<Pending>,
    ledger: Ledger,
    /// That of its last connection.
    meter: Meter,
    /// Whether short writes ride in their messages.
    carries: bool,
    /// Completions that came while the program was waiting for something else.
    kept: Vec<Completion>,
    /// What ended the wait for the link, or for a control request.
    verdict: Option<Result<Response>>,
    /// The loss of the target has been logged, and its return has not.
    is_missed: bool,
}

struct Pending {
    tag: u64,
    request: io::Request,
    mark: Mark,
}

impl Queue {
    /// Opens the volume that `address` names.
    pub fn open(address: &str, memory: &Memory, options: &Options) -> Result<Self> {
        Self::start(Link::new(route(address)?, None, memory)?, options)
    }

    /// Makes a volume of zeros at the node of `address`. It has no name, and ends with its
    /// connection unless it is [published](Self::publish) first.
    pub fn draft(
        address: &str,
        size: u64,
        medium: Medium,
        memory: &Memory,
        options: &Options,
    ) -> Result<Self> {
        Self::start(Link::new(route(address)?, Some(Draft { size, medium }), memory)?, options)
    }

    fn start(mut link: Link, options: &Options) -> Result<Self> {
        link.pass = options.pass.clone();
        let mut queue = Self {
            waiting: Waiting::new(&mut link.poller, Idle::default()),
            flushing: 0,
            link,
            events: Events::new(),
            patience: options.timeout,
            pending: Slab::new(),
            ledger: Ledger::default(),
            meter: Meter::unconnected(),
            carries: false,
            kept: Vec::new(),
            verdict: None,
            is_missed: false,
        };
        queue.reconnect()?;
        queue.patience = options.reconnect;
        Ok(queue)
    }

    /// The volume, as it was when the queue last connected or changed it.
    pub fn info(&self) -> &VolumeInfo {
        &self.link.volume.as_ref().expect("a queue has been started").0
    }

    /// The peer and the lane of the last connection.
    pub fn connection(&self) -> &Info {
        self.link.info.as_ref().expect("a queue has been started")
    }

    /// The memory that requests name.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.link.memory
    }

    /// Whether every request's completion has been yielded.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.kept.is_empty()
    }

    /// Fails with [`ErrorKind::WritesLost`] if the next flush is going to.
    pub fn check_writes(&self) -> Result<()> {
        if self.ledger.has_unreported_loss() { Err(writes_lost()) } else { Ok(()) }
    }

    /// Chooses how [`poll`](Self::poll) waits.
    pub fn set_idle(&mut self, idle: Idle) {
        self.waiting = Waiting::new(&mut self.link.poller, idle);
    }

    /// How often the queue has looked for replies, and how often there were any.
    pub fn polls(&self) -> Polls {
        self.link.poller.polls()
    }

    /// Adds a request, which goes out with the next [`submit`](Self::submit) or
    /// [`poll`](Self::poll). Its completion will carry `tag`.
    ///
    /// It is refused if [`MAX_DEPTH`] are in flight, or if it passes the end of the memory.
    #[inline]
    pub fn push(&mut self, tag: u64, request: Request) -> Result<()> {
        let (request, room) = (request.to_wire()?, self.link.memory.len() as u64);
        if self.pending.len() == MAX_DEPTH {
            return Err(ErrorKind::Full
                .because(format_args!("{MAX_DEPTH} requests are in flight; poll for some first")));
        }
        if request.operation.moves_data() && request.memory + request.len > room {
            return Err(io::outside_memory(request.memory, request.len, room));
        }
        self.flushing += usize::from(request.needs_flush());
        let key = self.pending.insert(Pending { tag, request, mark: self.ledger.mark() });
        if self.link.is_started() {
            self.meter.start(key);
            self.encode(key);
        }
        Ok(())
    }

    #[inline]
    fn encode(&mut self, key: usize) {
        let (request, Link { outlet, memory, .. }) = (self.pending[key].request, &mut self.link);
        let carries = self.carries
            && request.operation == Operation::Write
            && request.len <= MAX_INLINE as u64;
        let carried = if carries { request.len as usize } else { 0 };
        let room =
            outlet.record(RequestHead::new(key as u32, request, carried).as_bytes(), carried);
        if carries {
            memory.read_at(request.memory as usize, room).expect("the range was checked");
        }
    }

    /// Sends the requests that have been pushed.
    #[inline]
    pub fn submit(&mut self) {
        if !self.pending.is_empty() {
            self.link.raise(self.patience);
        }
        self.link.send();
    }

    /// Submits, and adds completions to `completions`. It waits up to `timeout` for the first;
    /// `None` waits for as long as any request is in flight.
    ///
    /// It fails only in the child of a `fork`. All else is told by a request's completion.
    #[inline]
    pub fn poll(
        &mut self,
        completions: &mut Vec<Completion>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let before = completions.len();
        completions.append(&mut self.kept);
        let mut wait = if completions.len() > before || self.pending.is_empty() {
            Some(Duration::ZERO)
        } else {
            timeout
        };
        let deadline =
            wait.filter(|it| !it.is_zero()).and_then(|it| Instant::now().checked_add(it));
        loop {
            self.turn(completions, wait)?;
            if completions.len() > before || wait == Some(Duration::ZERO) {
                return Ok(());
            }
            wait = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        }
    }

    #[inline]
    fn turn(&mut self, completions: &mut Vec<Completion>, timeout: Option<Duration>) -> Result<()> {
        self.submit();
        self.waiting.update(&mut self.link.poller, self.flushing > 0);
        self.link.poller.poll(&mut self.events, timeout)?;
        while let Some(event) = self.events.next() {
            match self.link.on_event(event) {
                Some(News::Replies(message)) => self.take_replies(&message, completions),
                Some(news) => self.hear(news, completions),
                None => {}
            }
        }
        Ok(())
    }

    #[inline]
    fn take_replies(&mut self, mut rest: &[u8], completions: &mut Vec<Completion>) {
        while !rest.is_empty() {
            let reply = ReplyHead::take(&mut rest).and_then(|(head, carried)| {
                let pending = self.pending.try_remove(head.tag.get() as usize)?;
                self.meter.stop(head.tag.get() as usize);
                Some((head.outcome(carried, &pending.request), pending))
            });
            let Some((outcome, pending)) = reply else {
                let error = ErrorKind::Malformed.because("the target's reply fits no request");
                let news = self.link.fail(error, false);
                return self.hear(news, completions);
            };
            completions.push(self.complete(&pending, outcome));
            self.link.note_progress();
        }
    }

    #[inline]
    fn complete(&mut self, pending: &Pending, outcome: Outcome) -> Completion {
        let Pending { tag, ref request, mark } = *pending;
        self.flushing -= usize::from(request.needs_flush());
        match outcome {
            Ok(map) => {
                self.meter.count(request);
                Completion { tag, result: self.ledger.succeeded(request, mark), map }
            }
            Err(error) => {
                self.meter.count_failure();
                Completion { tag, result: Err(error), map: None }
            }
        }
    }

    #[cold]
    fn hear(&mut self, news: News, completions: &mut Vec<Completion>) {
        match news {
            News::Replies(_) => unreachable!("they take the quick way"),
            News::Started => self.resume(),
            News::Restarted { is_the_same } => {
                if self.ledger.restarted(is_the_same) {
                    tracing::warn!("{}: {}", self.link.address(), writes_lost());
                }
            }
            News::Lost { error, flushed } => {
                if flushed {
                    self.ledger.flushed();
                }
                if self.link.volume.is_some() && !std::mem::replace(&mut self.is_missed, true) {
                    tracing::warn!("lost the target of {}: {error}", self.link.address());
                }
                self.verdict = Some(Ok(Response::leaving(error)));
            }
            News::GaveUp(error) => {
                let failed =
                    |it: Pending| Completion { tag: it.tag, result: Err(error.clone()), map: None };
                completions.extend(self.pending.drain().map(failed));
                (self.flushing, self.verdict) = (0, Some(Err(error)));
            }
            News::Response(response) => self.verdict = Some(Ok(response)),
        }
    }

    fn resume(&mut self) {
        if std::mem::take(&mut self.is_missed) {
            tracing::warn!("the target of {} is back", self.link.address());
        }
        self.meter = Meter::at_initiator(&self.info().name, self.connection());
        // On shm the target maps the memory, or a bridge passes it on.
        self.carries = self.connection().lane != Lane::Shm;
        let keys: Vec<_> = self.pending.iter().map(|(key, _)| key).collect();
        if keys.is_empty() {
            self.link.note_progress();
        }
        keys.into_iter().for_each(|key| self.encode(key));
    }

    /// Takes a turn for the sake of something else than completions.
    fn pump(&mut self, timeout: Option<Duration>) -> Result<()> {
        let mut kept = std::mem::take(&mut self.kept);
        let result = self.turn(&mut kept, timeout);
        self.kept = kept;
        result
    }

    /// Waits until the queue is connected, as far as it knows, for up to [`Options::reconnect_timeout`].
    #[inline]
    pub fn reconnect(&mut self) -> Result<()> {
        self.verdict = None;
        while !self.link.is_started() {
            self.link.raise(self.patience);
            self.pump(None)?;
            self.verdict.take().transpose()?;
        }
        Ok(())
    }

    /// Waits for every request, and gives the volume another size. It cannot shrink while another
    /// queue has it open.
    pub fn resize(&mut self, size: u64) -> Result<()> {
        self.change(&control::Request::Truncate { size })
    }

    /// Waits for every request, makes the draft durable and gives it a name: all at once, or not
    /// at all. With `replace`, it takes the place of any volume of that name that is not open.
    pub fn publish(&mut self, name: &str, replace: bool) -> Result<()> {
        self.change(&control::Request::Publish { name: name.into(), replace })?;
        self.ledger.flushed();
        Ok(())
    }

    /// Stops the queue for a request that changes its volume.
    fn change(&mut self, request: &control::Request) -> Result<()> {
        self.pump(Some(Duration::ZERO))?;
        while !self.pending.is_empty() {
            self.pump(None)?;
        }
        self.reconnect()?;
        if let control::Request::Publish { .. } = request {
            self.ledger.check_never_lost()?;
        }
        self.ask(&control::Request::Stop, None)?;
        let changed = self.ask(request, None)?.into_volume();
        let changed = changed.and_then(|volume| self.link.update(volume));
        self.link.control(&control::Request::Start);
        // The change stands even if the target goes away now, which the next request will find.
        let _ = self.reconnect();
        changed
    }

    fn ask(&mut self, request: &control::Request, limit: Option<Duration>) -> Result<Response> {
        let start = Instant::now();
        self.verdict = None;
        self.link.control(request);
        loop {
            let left = limit.map(|limit| limit.checked_sub(start.elapsed()));
            self.pump(
                left.map(|left| left.ok_or(Error::from(farlane_fabric::Error::TimedOut)))
                    .transpose()?,
            )?;
            match self.verdict.take().transpose()? {
                Some(Response::Leaving { error, .. }) => return Err(error),
                Some(response) => return Ok(response),
                None => {}
            }
        }
    }
}

impl Drop for Queue {
    /// Flushes nothing. Requests that are still in flight may or may not be carried out.
    fn drop(&mut self) {
        self.is_missed = true;
        if self.link.is_started() && self.pending.is_empty() {
            let stages = [control::Request::Stop, control::Request::Destroy];
            let _ = stages.iter().try_for_each(|stage| self.ask(stage, Some(FAREWELL)).map(drop));
        }
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Queue({})", self.link.address())
    }
}
