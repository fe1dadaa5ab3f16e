//! How a client's link is made, once its session is durable, and how it ends.

use std::time::{Duration, Instant};

use farlane_fabric::parts::random;
use farlane_fabric::{self as fabric, ConnectionId, Info, Lane};

use super::{Driver, JOURNAL, Link, say_last};
use crate::service::id_of;
use crate::wire::control::{self, Answer, Chart, Greeting, Hello, Secret, Welcome, Wish};
use crate::wire::datagram::Channel;
use crate::{Error, Result};

/// The pause before a journal that has failed is tried again.
const RETRY: Duration = Duration::from_secs(1);

impl Driver {
    pub(super) fn greet(&mut self, connection: ConnectionId, info: &Info) {
        let (has_mandate, cluster) = (self.has_mandate(|| true), self.chart());
        let answer = match control::decode(&info.greeting) {
            Some(_) if !has_mandate => Answer::Elsewhere { cluster },
            Some(Greeting { wish: Wish::Session(hello), .. }) => {
                match self.attach(connection, &hello, info, cluster) {
                    Ok(()) => return,
                    Err(Error::LeaseEnded) => Answer::Ended,
                    Err(error) => Answer::refusal(&error),
                }
            }
            Some(Greeting { wish: Wish::List { prefix }, .. }) => {
                let question = (connection, info.peer.clone(), prefix, cluster);
                return self.liaison.list(question, &mut self.service, &mut self.poller);
            }
            Some(Greeting { wish: Wish::Switch, .. }) => {
                match self.liaison.admit(
                    connection,
                    &info.peer,
                    cluster,
                    &mut self.service,
                    &mut self.poller,
                ) {
                    Ok(()) => return,
                    Err(error) => Answer::refusal(&error),
                }
            }
            None => Answer::refusal(&Error::Refused(
                "the greeting is for no service here; upgrade the node".into(),
            )),
        };
        say_last(&mut self.poller, connection, &answer);
    }

    fn attach(
        &mut self,
        connection: ConnectionId,
        hello: &Hello,
        info: &Info,
        cluster: Option<Chart>,
    ) -> Result<()> {
        let is_local = info.lane == Lane::Shm;
        // A new secret for each connection ends whatever is still on its way from the last.
        let secret = (hello.datagrams && !is_local && self.udp.is_some()).then(|| Secret(random()));
        let (welcome, revision) =
            self.service.attach(hello, &info.peer, Secret(random()), secret, Instant::now())?;
        let session = id_of(welcome.session);
        let datagrams = secret.map(|it| (Channel::new(welcome.session, &it.0, true), None));
        let link = Link {
            connection: Some(connection),
            welcome: Some((Welcome { cluster, ..welcome }, revision)),
            datagrams,
            is_local,
            has_spoken: false,
        };
        self.cut(session);
        self.links.insert(session, link);
        self.sessions.insert(connection, session);
        self.unwelcomed.push(session);
        self.welcome();
        Ok(())
    }

    pub(super) fn cut(&mut self, session: u32) {
        if let Some(connection) = self.links.remove(&session).and_then(|link| link.connection) {
            self.sessions.remove(&connection);
            self.poller.abort(connection);
        }
    }

    pub(super) fn welcome(&mut self) {
        self.unwelcomed.retain(|session| {
            let Some(Link { connection: Some(connection), welcome, .. }) =
                self.links.get_mut(session)
            else {
                return false;
            };
            if let Some((welcome, _)) = welcome.take_if(|(_, revision)| *revision <= self.durable) {
                let _ = self.poller.send(*connection, &control::encode(&Answer::Welcome(welcome)));
                self.service.answered.push(*session);
            }
            welcome.is_some()
        });
    }

    pub(super) fn written(&mut self, revision: u64, outcome: Result<()>) {
        let Err(error) = outcome else {
            (self.durable, self.is_writing) = (revision, false);
            return self.welcome();
        };
        tracing::warn!("no new client can take locks: {error}");
        let _ = self.poller.set_timer(JOURNAL, Instant::now() + RETRY);
        for session in std::mem::take(&mut self.unwelcomed) {
            let link = self.links.get(&session).filter(|link| link.welcome.is_some());
            if let Some(connection) = link.and_then(|link| link.connection) {
                say_last(&mut self.poller, connection, &Answer::refusal(&error));
            }
        }
    }

    pub(super) fn lose(&mut self, connection: ConnectionId, reason: &fabric::Error) {
        let Some(session) = self.sessions.remove(&connection) else { return };
        let link = self.links.get_mut(&session).expect("a session with a connection has a link");
        link.connection = None;
        let has_gone = matches!(reason, fabric::Error::PeerLost(_) | fabric::Error::Closed);
        match link.is_local && link.has_spoken && has_gone {
            true => self.service.end(session, Instant::now()),
            false => self.service.detach(session),
        }
    }
}
