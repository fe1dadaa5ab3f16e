//! What the sockets of one program share: `inproc://` names, and a thread that covers for them.

use std::fmt;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use farlane_fabric::Lane;
use farlane_fabric::parts::{self, Baton, Generation, lock};
use rustix::io::Errno;
use rustix::thread::futex;
use slab::Slab;

use crate::engine::{Engine, Nap};
use crate::helper::Helper;
use crate::link::inproc::Names;
use crate::mailbox::{Letter, Mailbox};
use crate::{Error, Kind, Result};

/// The home of a program's sockets. Clones are the same context.
///
/// The thread that calls a socket does its work. While the program stays away from one, the
/// context's thread accepts, reconnects, sends heartbeats and drains backlogs for it.
///
/// Each socket keeps its context. Dropping the last of them all waits until every message has been
/// sent, or its socket's [`linger`](crate::Options::linger) has run out.
#[derive(Clone)]
pub struct Context(Arc<Owner>);

struct Owner {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

pub(crate) struct Shared {
    /// What `FARLANE_LANE` asks for.
    pub lane: Option<Lane>,
    pub names: Names,
    pub helper: Helper,
    pub generation: Generation,
    /// Those that are open, or still sending; and a futex that is 0 while there are none.
    pub sockets: Mutex<Slab<Arc<Cell>>>,
    has_sockets: AtomicU32,
    is_shut_down: AtomicBool,
}

/// A socket, as its program and the helper share it.
pub(crate) struct Cell {
    pub engine: Baton<Engine>,
    pub nap: Nap,
    /// How many times in a row the helper has found the engine held.
    pub misses: AtomicU32,
    mailbox: Arc<Mailbox>,
    slot: usize,
}

impl Context {
    /// A context with no sockets.
    pub fn new() -> Result<Self> {
        let asked = std::env::var_os("FARLANE_LANE").filter(|lane| !lane.is_empty());
        let lane = asked.map(|lane| lane.to_string_lossy().parse()).transpose();
        let shared = Arc::new(Shared {
            lane: lane.map_err(|error| Error::invalid(format!("FARLANE_LANE: {error}")))?,
            names: Names::default(),
            helper: Helper::new()?,
            generation: Generation::current(),
            sockets: Mutex::default(),
            has_sockets: AtomicU32::new(0),
            is_shut_down: AtomicBool::new(false),
        });
        let helped = shared.clone();
        let thread = parts::spawn_quiet("farlane-mq", move || helped.helper.run(&helped));
        let thread = thread.map_err(|_| Error::system("start a thread", Errno::AGAIN))?;
        Ok(Self(Arc::new(Owner { shared, thread: Some(thread) })))
    }

    /// Makes every call on its sockets say [`Error::Terminated`], those that are waiting included.
    /// What they have accepted is still sent.
    pub fn shutdown(&self) {
        let shared = &self.0.shared;
        if shared.generation.is_current() {
            let sockets = lock(&shared.sockets);
            shared.is_shut_down.store(true, Ordering::Relaxed);
            sockets.iter().for_each(|(_, cell)| cell.mailbox.post(Letter::Terminate));
        }
    }

    /// Shuts it down, and waits until its sockets have been dropped and have finished sending.
    pub fn terminate(self) {
        self.shutdown();
        while self.wait(Duration::MAX).is_err() {}
    }

    /// Waits until its sockets have been dropped and have finished sending. It says
    /// [`Error::NotReady`] after `timeout`, and [`Error::Interrupted`] if a signal comes.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        let Shared { generation, has_sockets, .. } = &*self.0.shared;
        let timeout = parts::timespec(timeout);
        while generation.is_current() && has_sockets.load(Ordering::Acquire) != 0 {
            match futex::wait(has_sockets, futex::Flags::PRIVATE, 1, Some(&timeout)) {
                Err(Errno::TIMEDOUT) => return Err(Error::NotReady),
                Err(Errno::INTR) => return Err(Error::Interrupted),
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    pub(crate) fn add(&self, kind: Kind) -> Result<Arc<Cell>> {
        let shared = &self.0.shared;
        if !shared.generation.is_current() {
            return Err(Error::Forked);
        }
        let mut sockets = lock(&shared.sockets);
        if shared.is_shut_down.load(Ordering::Relaxed) {
            return Err(Error::Terminated);
        }
        let slot = sockets.vacant_key();
        let engine = Engine::new(kind, shared.clone(), slot)?;
        let mailbox = engine.mailbox.clone();
        let cell = Arc::new(Cell {
            engine: Baton::new(engine),
            nap: Nap::default(),
            misses: AtomicU32::new(0),
            mailbox,
            slot,
        });
        sockets.insert(cell.clone());
        shared.has_sockets.store(1, Ordering::Relaxed);
        Ok(cell)
    }
}

impl Shared {
    /// Forgets a socket that has closed.
    pub fn remove(&self, cell: &Arc<Cell>) {
        let (mut sockets, slot) = (lock(&self.sockets), cell.slot);
        if sockets.get(slot).is_some_and(|other| Arc::ptr_eq(other, cell)) {
            self.helper.schedule(slot, None);
            sockets.remove(slot);
            if sockets.is_empty() {
                self.has_sockets.store(0, Ordering::Release);
                let _ = futex::wake(&self.has_sockets, futex::Flags::PRIVATE, i32::MAX as u32);
            }
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let thread = self.thread.take().expect("it is dropped once");
        // A forked child has no such thread. The thread itself cannot wait for its own work, and a
        // panic should not wait for a peer that may never come.
        let is_helper = || thread.as_pthread_t() == nix::sys::pthread::pthread_self();
        if !self.shared.generation.is_current() {
            return std::mem::forget(thread);
        }
        self.shared.helper.stop();
        if !is_helper() && !std::thread::panicking() {
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}
