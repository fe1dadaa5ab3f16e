//! The end that measures.

use std::time::Duration;

use anyhow::Result;
use farlane::{Address, Connection, ConnectionId, Domain, Event, Options, Poller};
use serde::de::DeserializeOwned;

use super::end::{End, Request, STOP, hear, tell};

const PATIENCE: Duration = Duration::from_secs(10);

pub struct Leader {
    pub domain: Domain,
    pub control: Connection,
    pub end: End,
    /// How long to spend on each figure.
    pub time: Duration,
    data: String,
}

impl Leader {
    pub fn connect(address: &Address, time: Duration) -> Result<Self> {
        let domain = Domain::new()?;
        let mut control = domain.connect(&address.to_string(), PATIENCE)?;
        let data = hear::<String>(&mut control)?.parse::<Address>()?.with_auth(address.auth());
        let data = data.with_option(&format!("lane={}", control.lane()))?.to_string();
        let mut poller = Poller::new()?;
        poller.connect(&domain, &data, &Options::new().timeout(PATIENCE))?;
        let end = End::new(poller)?;
        tell(&mut control, &())?;
        Ok(Self { domain, control, end, time, data })
    }

    pub fn connect_another(&mut self) -> Result<ConnectionId> {
        self.end.poller.connect(&self.domain, &self.data, &Options::new().timeout(PATIENCE))?;
        loop {
            if let Event::Connected { connection, .. } = self.end.next()? {
                return Ok(connection);
            }
        }
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        tell(&mut self.control, &request)?;
        hear(&mut self.control)
    }

    /// Waits until the follower has dealt with all that was sent.
    pub fn catch_up(&mut self, value: u64) -> Result<()> {
        self.end.notify(value)?;
        while !matches!(self.end.next()?, Event::Notified { .. }) {}
        Ok(())
    }

    /// Ends what was last asked of the follower.
    pub fn stop(&mut self) -> Result<()> {
        self.catch_up(STOP)
    }
}
