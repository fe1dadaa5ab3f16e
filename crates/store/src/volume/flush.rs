//! Lets concurrent flushes share a sync, and remembers one that failed.
//!
//! Linux reports a failed write-back once, drops the pages, and lets the next sync succeed. So all
//! of a file's syncs go through here, one at a time, and the first failure stands for good.

use std::sync::Mutex;

use crate::{Error, Result, lock};

pub(super) type Waiter = Box<dyn FnOnce(Result<()>) + Send>;

#[derive(Default)]
pub(super) struct Flushes(Mutex<State>);

#[derive(Default)]
struct State {
    /// Those that came after the running sync began, which may therefore have missed their writes.
    waiting: Vec<Waiter>,
    running: bool,
    failure: Option<Error>,
}

impl Flushes {
    pub fn failure(&self) -> Option<Error> {
        lock(&self.0).failure.clone()
    }

    /// Makes every later sync fail, unless one has already.
    pub fn fail(&self, error: Error) {
        lock(&self.0).failure.get_or_insert(error);
    }

    /// Tells `waiter` the result of a sync that begins after this call does. If none is running,
    /// this thread runs them until nobody waits.
    pub fn join(&self, waiter: Waiter, sync: impl Fn() -> Result<()>) {
        let mut state = lock(&self.0);
        state.waiting.push(waiter);
        if std::mem::replace(&mut state.running, true) {
            return;
        }
        while !state.waiting.is_empty() {
            let (waiters, failure) = (std::mem::take(&mut state.waiting), state.failure.clone());
            drop(state);
            let result = failure.map_or_else(&sync, Err);
            result.clone().unwrap_or_else(|error| self.fail(error));
            waiters.into_iter().for_each(|waiter| waiter(result.clone()));
            state = lock(&self.0);
        }
        state.running = false;
    }
}
