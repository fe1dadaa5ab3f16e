//! How a socket's watchdog reaches the context's helper.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use farlane_fabric::parts::{self, Reactor};
use rustix::event::epoll::EventFlags;

use crate::Result;
use crate::context::Shared;

pub(crate) type Watchdog = parts::Watchdog<Bell>;

pub(crate) struct Bell {
    context: Arc<Shared>,
    /// The socket's epoll set, which the helper watches while it covers.
    reactor: Arc<Reactor>,
    slot: usize,
}

impl Bell {
    pub fn new(context: Arc<Shared>, reactor: Arc<Reactor>, slot: usize) -> Result<Self> {
        context.helper.reactor.watch(reactor.as_fd(), slot as u64, EventFlags::IN)?;
        Ok(Self { context, reactor, slot })
    }
}

impl parts::Bell for Bell {
    fn set(&self, _: Instant, at: Instant) {
        self.context.helper.schedule(self.slot, Some(at));
    }

    fn note_cover(&self, is_covered: bool) {
        let events = if is_covered { EventFlags::IN } else { EventFlags::empty() };
        self.context.helper.reactor.rewatch(self.reactor.as_fd(), self.slot as u64, events);
    }
}
