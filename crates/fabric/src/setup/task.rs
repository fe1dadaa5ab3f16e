//! Just enough of an executor to run handshakes on a poller.

use std::future::{Future, poll_fn};
use std::os::fd::BorrowedFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use rustix::event::epoll::EventFlags;

use super::Established;
use crate::sys::lock;
use crate::sys::reactor::{Reactor, Token};
use crate::{Error, Result};

/// A task's means of waiting. A task may be resumed early, so it checks what it waited for.
#[derive(Clone)]
pub(crate) struct Waiter {
    reactor: Arc<Reactor>,
    token: Token,
    status: Arc<Mutex<Status>>,
}

/// What a task tells its poller.
struct Status {
    resume_at: Instant,
    is_admitted: bool,
}

impl Waiter {
    pub fn new(reactor: Arc<Reactor>, token: Token) -> Self {
        let status = Status { resume_at: Instant::now(), is_admitted: false };
        Self { reactor, token, status: Arc::new(status.into()) }
    }

    /// The peer has proved who it is, so its handshake need not make way for others.
    pub(super) fn note_admitted(&self) {
        lock(&self.status).is_admitted = true;
    }

    async fn suspend(&self, until: Instant) {
        lock(&self.status).resume_at = until;
        let mut resumed = false;
        poll_fn(|_| {
            if std::mem::replace(&mut resumed, true) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    pub(super) async fn sleep_until(&self, until: Instant) {
        while Instant::now() < until {
            self.suspend(until).await;
        }
    }

    pub(super) async fn ready(
        &self,
        fd: BorrowedFd<'_>,
        events: EventFlags,
        deadline: Instant,
    ) -> Result<()> {
        if Instant::now() >= deadline {
            return Err(Error::TimedOut);
        }
        self.reactor.watch(fd, self.token, events)?;
        self.suspend(deadline).await;
        Ok(())
    }
}

pub(crate) struct Task {
    future: Pin<Box<dyn Future<Output = Result<Established>> + Send>>,
    waiter: Waiter,
}

impl Task {
    pub fn new<F>(waiter: Waiter, start: impl FnOnce(Waiter) -> F) -> Self
    where
        F: Future<Output = Result<Established>> + Send + 'static,
    {
        Self { future: Box::pin(start(waiter.clone())), waiter }
    }

    pub fn resume(&mut self) -> Poll<Result<Established>> {
        self.future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
    }

    /// When the task wants resuming, if its descriptor does not come first.
    pub fn resume_at(&self) -> Instant {
        lock(&self.waiter.status).resume_at
    }

    pub fn is_admitted(&self) -> bool {
        lock(&self.waiter.status).is_admitted
    }
}
