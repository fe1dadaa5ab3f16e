//! A poller whose events can be waited for one kind at a time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use farlane_fabric::{Completion, ConnectionId, Descriptor, Domain, Error, Event, Events, Import};
use farlane_fabric::{Message, Op, Options, Poller};

use super::{DIAL, PATIENCE, Side, Test, here};

pub struct Pump<'a> {
    pub domain: Domain,
    pub poller: Poller,
    /// Events that were passed over, oldest first.
    pub backlog: VecDeque<Event>,
    latest: Option<ConnectionId>,
    test: &'a Test,
}

impl<'a> Pump<'a> {
    pub fn new(test: &'a Test) -> Self {
        let (domain, poller) = (Domain::new().unwrap(), Poller::new().unwrap());
        Self { domain, poller, backlog: VecDeque::new(), latest: None, test }
    }

    pub fn listening(test: &'a Test, options: &Options) -> Self {
        let mut pump = Self::new(test);
        pump.poller.listen(&pump.domain, here(), options).unwrap();
        pump
    }

    pub fn dial(&mut self, options: &Options) -> ConnectionId {
        self.poller.connect(&self.domain, DIAL, options).unwrap();
        self.accept()
    }

    /// The connection that opened last, which the methods that name none use.
    pub fn id(&self) -> ConnectionId {
        self.latest.unwrap()
    }

    pub fn poll(&mut self, timeout: Duration) {
        let mut events = Events::new();
        self.poller.poll(&mut events, Some(timeout)).unwrap();
        self.backlog.extend(events);
    }

    /// Polls for all of this time, to show what does not happen.
    pub fn poll_for_ms(&mut self, time: u64) {
        let end = Instant::now() + Duration::from_millis(time);
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.poll(left);
        }
    }

    /// Starts `ops`, and stops the process while they are under way.
    pub fn stop_amid<const N: usize>(&mut self, side: Side, id: ConnectionId, ops: [Op; N]) {
        let mut batch = self.poller.batch().unwrap();
        for (tag, op) in (0..).zip(ops) {
            batch.post(id, tag, op).unwrap();
        }
        drop(batch);
        // Or the poller's own thread would finish them, if this one were slow to stop.
        let _held = self.poller.batch().unwrap();
        side.stop();
    }

    /// Takes the first event that is `wanted`.
    #[track_caller]
    pub fn find(&mut self, wanted: impl Fn(&Event) -> bool) -> Event {
        let start = Instant::now();
        loop {
            if let Some(index) = self.backlog.iter().position(&wanted) {
                return self.backlog.remove(index).unwrap();
            }
            let some: Vec<_> = self.backlog.iter().take(8).collect();
            assert!(start.elapsed() < PATIENCE, "no such event came, only {some:?}");
            self.poll(Duration::from_secs(1));
        }
    }

    /// The next connection to open, whichever end started it.
    #[track_caller]
    pub fn accept(&mut self) -> ConnectionId {
        let event = self.find(|event| matches!(event, Event::Connected { .. }));
        let Event::Connected { connection, info, .. } = event else { unreachable!() };
        self.test.check_lane(&info);
        *self.latest.insert(connection)
    }

    #[track_caller]
    pub fn completion(&mut self) -> Completion {
        let event = self.find(|event| matches!(event, Event::Completed(_)));
        let Event::Completed(completion) = event else { unreachable!() };
        completion
    }

    #[track_caller]
    pub fn message(&mut self) -> Message {
        let event = self.find(|event| matches!(event, Event::Message { .. }));
        let Event::Message { message, .. } = event else { unreachable!() };
        message
    }

    /// Why the connection ended.
    #[track_caller]
    pub fn closed(&mut self, id: ConnectionId) -> Error {
        let event =
            self.find(|it| matches!(it, Event::Closed { connection, .. } if *connection == id));
        let Event::Closed { reason, .. } = event else { unreachable!() };
        reason
    }

    #[track_caller]
    pub fn post(&mut self, tag: u64, op: Op) {
        self.poller.post(self.id(), tag, op).unwrap();
    }

    /// Imports what the other end has [offered](super::End::offer).
    #[track_caller]
    pub fn take(&mut self) -> Import {
        let descriptor = Descriptor::from_bytes(&self.message()).unwrap();
        self.post(0, Op::import(&descriptor));
        self.completion().result.unwrap().into_import().unwrap()
    }
}
