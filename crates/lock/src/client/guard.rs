//! A claim as the program has it: first pending, and then held.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::Client;
use super::engine::Engine;
use crate::session::Status;
use crate::{Error, Result};

/// A claim that is given up when this is dropped.
struct Claim {
    client: Client,
    /// 0 once it has been.
    transaction: u64,
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        if self.transaction != 0 {
            let _ = self.client.0.with(|engine| engine.release(self.transaction));
        }
    }
}

/// A request that has been made. It is a future of any runtime, and dropping it cancels the request.
#[must_use]
pub struct Pending {
    claim: Option<Result<Claim>>,
    deadline: Option<Instant>,
}

impl Pending {
    #[inline]
    pub(super) fn new(client: &Client, asked: Result<u64>, deadline: Option<Instant>) -> Self {
        Self {
            claim: Some(asked.map(|transaction| Claim { client: client.clone(), transaction })),
            deadline,
        }
    }

    /// Whether [`wait`](Self::wait) would return at once. It takes in what has come, and never blocks.
    pub fn is_ready(&self) -> bool {
        let Some(Ok(Claim { client, transaction })) = &self.claim else { return true };
        let is_answered = client.0.with(|engine| {
            engine.has_answer(*transaction) || {
                engine.glance();
                engine.status(*transaction) != Status::Pending
            }
        });
        is_answered != Ok(false) || self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Blocks until it is granted or has failed.
    #[inline]
    pub fn wait(mut self) -> Result<Guard> {
        let claim = self.claim.take().expect("a future is not used once it is ready")?;
        let token =
            claim.client.0.wait(claim.transaction, self.deadline, granted(claim.transaction))?;
        Ok(Guard { claim, token })
    }
}

#[inline]
fn granted(transaction: u64) -> impl Fn(&mut Engine) -> Option<Result<u64>> {
    move |engine| match engine.status(transaction) {
        Status::Pending => None,
        Status::Held(token) => Some(Ok(token)),
        Status::Refused(error) => Some(Err(error)),
        Status::Lost | Status::Released => Some(Err(engine.failure.clone())),
    }
}

impl Future for Pending {
    type Output = Result<Guard>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        let claim = self.claim.take().expect("a future is not used once it is ready")?;
        let check = granted(claim.transaction);
        match claim.client.0.poll(claim.transaction, self.deadline, context.waker(), check)? {
            Some(token) => Poll::Ready(Ok(Guard { claim, token })),
            None => {
                self.claim = Some(Ok(claim));
                Poll::Pending
            }
        }
    }
}

/// A lock that is held. Dropping it releases the lock, without waiting for the server's answer.
///
/// A process can be paused at any instruction, so no check can keep it from acting a moment after its
/// lease has ended. What must be safe against that takes the [`token`](Self::token), as volumes do.
#[must_use]
pub struct Guard {
    claim: Claim,
    token: u64,
}

impl Guard {
    /// A number above that of every earlier grant of this lock, across restarts too, and below 2^63.
    #[inline]
    pub fn token(&self) -> u64 {
        self.token
    }

    /// Whether the lock can still be trusted. Once false, it stays so.
    pub fn is_held(&self) -> bool {
        !self.remaining().is_zero()
    }

    /// How long the lock can be trusted if no further renewal is answered; zero once it is lost.
    pub fn remaining(&self) -> Duration {
        let Claim { client, transaction } = &self.claim;
        client.0.with(|engine| engine.remaining(*transaction)).unwrap_or_default()
    }

    /// What completes when the lock is lost, which is before the server can give it to another.
    pub fn lost(&self) -> Lost<'_> {
        Lost(self)
    }

    /// Releases the lock and waits for the server to confirm that. It fails with [`Error::LeaseEnded`]
    /// if the lock had been lost by the time of the call.
    #[inline]
    pub fn release(mut self) -> Result<()> {
        let (transaction, owner) =
            (std::mem::take(&mut self.claim.transaction), &self.claim.client.0);
        owner
            .with(|engine| engine.release_held(transaction))?
            .then_some(())
            .ok_or(Error::LeaseEnded)?;
        owner.wait(transaction, None, |engine| {
            (engine.status(transaction) != Status::Pending).then_some(Ok(()))
        })
    }
}

/// See [`Guard::lost`]. It is a future of any runtime.
#[derive(Debug)]
#[must_use]
pub struct Lost<'a>(&'a Guard);

impl Lost<'_> {
    /// Blocks until the lock is lost.
    pub fn wait(self) {
        self.wait_timeout(Duration::MAX);
    }

    /// Likewise, for `timeout` at most. True if it is lost.
    pub fn wait_timeout(self, timeout: Duration) -> bool {
        let (start, waker) = (Instant::now(), super::shared::this_thread());
        let mut this = std::pin::pin!(self);
        while this.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            match timeout.checked_sub(start.elapsed()) {
                Some(left) => std::thread::park_timeout(left),
                None => return false,
            }
        }
        true
    }
}

impl Future for Lost<'_> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<()> {
        let Claim { client, transaction } = &self.0.claim;
        match client.0.with(|engine| engine.watch(*transaction, context.waker())) {
            Ok(true) => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Guard").field("token", &self.token).finish_non_exhaustive()
    }
}
