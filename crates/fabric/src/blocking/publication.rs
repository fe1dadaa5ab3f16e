//! A region offered under an address.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::Deadline;
use crate::{
    Address, ConnectionId, Descriptor, Domain, Error, Event, Events, Info, Options, Poller, Result,
};

/// A region that peers can [open](Domain::open) by its address, until this is dropped.
///
/// They are served whatever the program is doing. It need only call [`wait`](Self::wait) if
/// they send notifications.
#[derive(Debug)]
pub struct Publication {
    pub(crate) poller: Poller,
    address: Address,
    events: Events,
    peers: HashMap<ConnectionId, Arc<Info>>,
}

/// A peer's word that its earlier writes are in place.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Notification {
    /// What the peer said.
    pub value: u64,
    /// Its connection.
    pub from: Arc<Info>,
}

impl Domain {
    /// Listens at `address`, and gives every admitted peer the descriptor of a region or a
    /// window of this domain. A tenant is admitted if it has a permit for the address's name.
    pub fn publish(&self, address: &str, region: impl Into<Descriptor>) -> Result<Publication> {
        let descriptor = region.into();
        if self.find(descriptor.key).is_none() {
            return Err(self.explain_missing(descriptor.issuer));
        }
        let options = Options::new().greeting(descriptor.to_bytes()).max_message(0);
        let mut poller = Poller::new()?;
        let options = Options { quiet: true, published: Some(descriptor.key), ..options };
        let (_, address) = poller.listen(self, address, &options)?;
        Ok(Publication { poller, address, events: Events::new(), peers: HashMap::new() })
    }
}

impl Publication {
    /// What peers should open.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The next notification from any peer.
    pub fn wait(&mut self) -> Result<Notification> {
        self.wait_timeout(Duration::MAX)
    }

    /// The next notification, or [`Error::TimedOut`].
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Notification> {
        let mut deadline = Deadline::new(Some(timeout));
        loop {
            match self.events.next() {
                Some(Event::Notified { connection, value }) => {
                    let from = self.peers.get(&connection).ok_or(Error::Closed)?.clone();
                    return Ok(Notification { value, from });
                }
                Some(Event::Connected { connection, info, .. }) => {
                    _ = self.peers.insert(connection, info)
                }
                Some(Event::Closed { connection, .. }) => _ = self.peers.remove(&connection),
                Some(_) => {}
                None => self.poller.poll(&mut self.events, deadline.left()?)?,
            }
        }
    }
}
