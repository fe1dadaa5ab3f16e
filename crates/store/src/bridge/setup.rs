//! The bridge's control thread, which takes each initiator as far as `start`.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use farlane_fabric::{Address, ConnectionId, Descriptor, Domain, Event, Events, Import, Info};
use farlane_fabric::{Op, Region, Rights};

use super::relay::Order;
use super::search::Search;
use super::targets::Targets;
use super::{End, Pair};
use crate::crew::{Desk, Mailbox, least_busy};
use crate::wire::control::{self, Request, Response, Stage};
use crate::{Error, ErrorKind, Result, wire};

/// How long a search waits for a target to answer before it tries the others first.
const PROMPT: Duration = Duration::from_secs(1);

pub(super) enum Notice {
    /// This relay has one pair fewer.
    Ended(usize),
    Stop,
}

struct Client {
    end: End,
    stage: Stage,
    /// The stage that the request being worked on leads to.
    pending: Option<Stage>,
    search: Option<Search>,
    upstream: Option<Upstream>,
}

/// A client's connection to a target.
struct Upstream {
    id: ConnectionId,
    target: usize,
    /// No other connection is in it, so no other peer can use the key to `memory`.
    domain: Domain,
    end: Option<End>,
    memory: Option<Region>,
}

pub(super) struct Setup {
    desk: Desk<Notice>,
    targets: Targets,
    /// The connections that a search will pass over unless they are open by these times.
    dialled: VecDeque<(Instant, ConnectionId)>,
    clients: BTreeMap<ConnectionId, Client>,
    /// Whose each connection to a target is.
    owners: BTreeMap<ConnectionId, ConnectionId>,
    relays: Vec<Mailbox<Order>>,
    loads: Vec<usize>,
    drafts: usize,
}

impl Setup {
    pub fn new(desk: Desk<Notice>, targets: &[Address], relays: Vec<Mailbox<Order>>) -> Self {
        let (targets, dialled) = (Targets::new(targets), VecDeque::new());
        let (clients, owners, loads) = (BTreeMap::new(), BTreeMap::new(), vec![0; relays.len()]);
        Self { desk, targets, dialled, clients, owners, relays, loads, drafts: 0 }
    }

    pub fn run(mut self) {
        let mut events = Events::new();
        loop {
            let due = self.dialled.front().map(|it| it.0.saturating_duration_since(Instant::now()));
            self.desk.poll(&mut events, due);
            let mut started = Vec::new();
            (&mut events).for_each(|event| self.on_event(event, &mut started));
            // Only now, since a connection that moves must leave no event behind.
            started.into_iter().for_each(|id| self.hand_over(id));
            while let Some((_, id)) = self.dialled.pop_front_if(|it| it.0 <= Instant::now()) {
                self.pass_over(id);
            }
            while let Ok(notice) = self.desk.orders.try_recv() {
                match notice {
                    Notice::Ended(relay) => self.loads[relay] -= 1,
                    Notice::Stop => return self.relays.iter().for_each(|it| it.post(Order::Leave)),
                }
            }
        }
    }

    /// Each event is dealt with while its client is out of the table, and may end that client.
    fn on_event(&mut self, event: Event, started: &mut Vec<ConnectionId>) {
        let connection = match &event {
            Event::Connected { connection, listener: Some(_), info, .. } => {
                return self.accept(*connection, info.clone());
            }
            Event::Connected { connection, .. }
            | Event::Message { connection, .. }
            | Event::Ready { connection }
            | Event::Closed { connection, .. } => *connection,
            Event::Completed(completion) => completion.connection,
            _ => return,
        };
        let id = *self.owners.get(&connection).unwrap_or(&connection);
        let Some(mut client) = self.clients.remove(&id) else { return };
        let handled = match event {
            Event::Connected { info, .. } => self.on_connected(&mut client, info),
            Event::Message { message, .. } if connection == id => {
                self.on_request(&mut client, &message)
            }
            Event::Message { message, .. } => control::decode(&message)
                .and_then(|response| self.on_response(&mut client, response)),
            Event::Completed(completion) => {
                let import =
                    completion.result.map(|it| it.into_import().expect("it was an import"));
                self.offer(&mut client, import.map_err(Error::from))
                    .or_else(|error| self.answer(&mut client, Response::Failed { error }))
            }
            Event::Closed { .. } if connection == id => return self.hang_up(&mut client),
            Event::Closed { reason, .. } => self.on_lost(&mut client, reason.into()),
            _ => {
                client.end.outlet.send(&mut self.desk.poller, id);
                Ok(())
            }
        };
        match handled {
            Ok(()) => {
                started.extend((client.stage == Stage::Started).then_some(id));
                self.clients.insert(id, client);
            }
            Err(error) => self.dismiss(client, error),
        }
    }

    fn accept(&mut self, id: ConnectionId, info: Arc<Info>) {
        let admitted =
            wire::check_initiator(&info, self.clients.len() + self.loads.iter().sum::<usize>());
        let client = Client {
            end: End::new(id, info),
            stage: Stage::New,
            pending: None,
            search: None,
            upstream: None,
        };
        match admitted {
            Ok(()) => _ = self.clients.insert(id, client),
            Err(error) => self.dismiss(client, error),
        }
    }

    fn on_request(&mut self, client: &mut Client, message: &[u8]) -> Result<()> {
        let is_early = client.pending.is_some() || client.stage == Stage::Started;
        if is_early || client.end.outlet.held() > 0 || !control::is_control(message) {
            return Err(control::out_of_turn());
        }
        let begun = control::decode(message).and_then(|request| {
            client.pending = Some(client.stage.after(&request)?);
            self.begin(client, request)
        });
        begun.or_else(|error| self.answer(client, Response::Failed { error }))
    }

    fn begin(&mut self, client: &mut Client, request: Request) -> Result<()> {
        match request {
            Request::Connect { descriptor } => {
                let descriptor: Descriptor = descriptor.parse()?;
                let import = Op::import(&descriptor);
                self.desk.poller.post(client.end.id, 0, import).map_err(|it| it.error.into())
            }
            request if client.stage == Stage::New => {
                let is_draft = matches!(request, Request::Configure { draft: Some(_), .. });
                client.search = Some(Search::new(request, &self.targets, self.drafts));
                self.drafts += usize::from(is_draft);
                self.dial(client)
            }
            request => self.ask(client, &request),
        }
    }

    /// Connects to the target that the client's search has come to.
    fn dial(&mut self, client: &mut Client) -> Result<()> {
        self.hang_up(client);
        let search = client.search.as_ref().expect("it is searching");
        let target = search.target();
        let options = wire::dialling().relay(true).timeout(Duration::ZERO);
        let (domain, options) = (Domain::new()?, options.on_behalf_of(&client.end.info.peer));
        let address = self.targets.address(target).to_string();
        let id = self.desk.poller.connect(&domain, &address, &options)?;
        if search.can_pass_over() && !self.targets.is_away(target) {
            self.dialled.push_back((Instant::now() + PROMPT, id));
        }
        self.owners.insert(id, client.end.id);
        client.upstream = Some(Upstream { id, target, domain, end: None, memory: None });
        Ok(())
    }

    /// Moves a search on if this connection of its is still not open.
    fn pass_over(&mut self, connection: ConnectionId) {
        let is_waiting = |it: &Client| it.upstream.as_ref().is_some_and(|it| it.end.is_none());
        let owner =
            self.owners.get(&connection).filter(|id| self.clients.get(id).is_some_and(is_waiting));
        let Some(mut client) = owner.and_then(|id| self.clients.remove(id)) else { return };
        let search = client.search.as_mut().expect("only a search connects");
        self.targets
            .note_silence(search.target(), &ErrorKind::Unreachable.because("it is slow to answer"));
        search.pass_over();
        match self.dial(&mut client) {
            Ok(()) => _ = self.clients.insert(client.end.id, client),
            Err(error) => self.dismiss(client, error),
        }
    }

    fn on_connected(&mut self, client: &mut Client, info: Arc<Info>) -> Result<()> {
        let upstream = client.upstream.as_mut().expect("it has an owner");
        wire::check_target(self.targets.address(upstream.target), &info)?;
        self.targets.note_answer(upstream.target);
        upstream.end = Some(End::new(upstream.id, info));
        let question = client.search.as_ref().expect("only a search connects").question();
        self.ask(client, &question)
    }

    fn ask(&mut self, client: &mut Client, request: &Request) -> Result<()> {
        let end = client
            .upstream
            .as_mut()
            .and_then(|it| it.end.as_mut())
            .ok_or_else(control::out_of_turn)?;
        end.outlet.say(&mut self.desk.poller, end.id, request);
        Ok(())
    }

    /// Registers the initiator's memory towards its target.
    fn offer(&mut self, client: &mut Client, import: Result<Import>) -> Result<()> {
        let upstream = client.upstream.as_mut().ok_or_else(control::out_of_turn)?;
        let memory = upstream
            .domain
            .region(Rights::REMOTE_READ | Rights::REMOTE_WRITE)
            .reexport(&import?)?;
        let descriptor = upstream.memory.insert(memory).descriptor().to_string();
        self.ask(client, &Request::Connect { descriptor })
    }

    fn on_response(&mut self, client: &mut Client, response: Response) -> Result<()> {
        if let (Some(upstream), Response::Configured { volume, .. } | Response::Volume { volume }) =
            (&client.upstream, &response)
        {
            self.targets.note_home(&volume.name, upstream.target);
        }
        match (&mut client.search, response) {
            (Some(search), response) => match search.answered(response) {
                Some(response) => self.answer(client, response),
                None => self.dial(client),
            },
            (None, Response::Leaving { error, .. }) => Err(error),
            (None, response) if client.pending.is_some() => self.answer(client, response),
            (None, response) => Err(response.into_error()),
        }
    }

    fn on_lost(&mut self, client: &mut Client, reason: Error) -> Result<()> {
        let upstream = client.upstream.as_ref().expect("it has an owner");
        self.targets.note_silence(upstream.target, &reason);
        let kind = if upstream.end.is_some() { ErrorKind::Unreachable } else { reason.kind() };
        let error = kind.because(format_args!("between the bridge and its target: {reason}"));
        self.on_response(client, Response::leaving(error))
    }

    fn answer(&mut self, client: &mut Client, response: Response) -> Result<()> {
        let is_failure = matches!(response, Response::Failed { .. } | Response::Leaving { .. });
        client.stage = client.pending.take().filter(|_| !is_failure).unwrap_or(client.stage);
        client.search = None;
        match client.stage {
            // The relay answers, so that no request can come while the pair is on its way there.
            Stage::Started => return Ok(()),
            Stage::New => self.hang_up(client),
            _ => {}
        }
        client.end.outlet.say(&mut self.desk.poller, client.end.id, &response);
        Ok(())
    }

    fn hand_over(&mut self, id: ConnectionId) {
        let Some(Client { end: initiator, upstream: Some(upstream), .. }) =
            self.clients.remove(&id)
        else {
            return;
        };
        self.owners.remove(&upstream.id);
        let (Ok(first), Ok(second), Some(target)) =
            (self.desk.poller.detach(id), self.desk.poller.detach(upstream.id), upstream.end)
        else {
            return;
        };
        let address = self.targets.address(upstream.target).clone();
        let pair = Box::new(Pair { initiator, target, address, _memory: upstream.memory });
        let relay = least_busy(&self.loads);
        self.loads[relay] += 1;
        self.relays[relay].post(Order::Adopt {
            relay,
            pair,
            connections: Box::new([first, second]),
        });
    }

    /// Ends a client's connection to its target, if it has one.
    fn hang_up(&mut self, client: &mut Client) {
        if let Some(upstream) = client.upstream.take() {
            self.owners.remove(&upstream.id);
            self.desk.poller.close(upstream.id);
        }
    }

    fn dismiss(&mut self, mut client: Client, error: Error) {
        tracing::info!("dismissed {}: {error}", client.end.info.peer);
        self.hang_up(&mut client);
        client.end.outlet.say(&mut self.desk.poller, client.end.id, &Response::leaving(error));
        self.desk.poller.close(client.end.id);
    }
}
