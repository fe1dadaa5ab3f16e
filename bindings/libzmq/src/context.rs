//! Contexts: their options, and their end.

use std::collections::HashSet;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use farlane_fabric::parts::{Generation, lock};
use farlane_mq::{self as mq, Error};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::abi::{Errno, Result, answer, complain, status};
use crate::handle::{Handle, Handled};
use crate::zmq;

/// What libzmq reports. A program may set a higher `ZMQ_MAX_SOCKETS` all the same.
const SOCKET_LIMIT: c_int = 65_535;

/// A socket and a connection each take up to four times the descriptors that they do in libzmq, so
/// the usual soft limit of 1,024 is raised to this.
const DESCRIPTORS: u64 = 8192;

/// A call that a shutdown has not ended in this time is beneath the signal handler that waits for it.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Context(Mutex<State>);

impl Handled for Context {
    const TAG: [u8; 8] = *b"zcontext";
}

struct State {
    /// It is made with the first socket, so a program may fork until then, as daemons do.
    home: Option<Arc<Home>>,
    is_shut_down: bool,
    max_sockets: c_int,
    defaults: Defaults,
    /// The hints for I/O threads, which can be read back and do nothing.
    policy: c_int,
    name_prefix: c_int,
    processors: HashSet<c_int>,
}

/// What a new socket takes from its context.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub io_threads: c_int,
    pub max_part: c_int,
    pub ipv6: bool,
    pub blocky: bool,
}

/// What the sockets of one context and one process share.
pub struct Home {
    pub context: mq::Context,
    generation: Generation,
    /// Those that were closed in the middle of another call, which has yet to return.
    pub doomed: AtomicUsize,
    open: AtomicUsize,
}

/// A socket's place in its home.
pub struct Seat(pub Arc<Home>);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Context {
    pub fn seat(&self) -> Result<(Seat, Defaults)> {
        let mut state = lock(&self.0);
        Errno::TERM.unless(!state.is_shut_down)?;
        let home = match &state.home {
            Some(home) if home.generation.is_current() => home.clone(),
            _ => state.home.insert(Home::new()?).clone(),
        };
        let has_room = home.open.fetch_add(1, Ordering::Relaxed) < state.max_sockets as usize;
        let seat = Seat(home);
        Errno(libc::EMFILE).unless(has_room).map(|()| (seat, state.defaults))
    }

    fn shut_down(&self) -> Option<Arc<Home>> {
        let mut state = lock(&self.0);
        state.is_shut_down = true;
        state.home.clone().inspect(|home| home.context.shutdown())
    }

    pub fn set(&self, option: c_int, value: c_int) -> Result<()> {
        Errno::INVAL.unless(value >= 0 || option == zmq::THREAD_NAME_PREFIX)?;
        let state = &mut *lock(&self.0);
        match option {
            zmq::IO_THREADS => state.defaults.io_threads = value,
            zmq::MAX_SOCKETS if value > 0 => state.max_sockets = value,
            zmq::MAX_MSGSZ => state.defaults.max_part = value,
            zmq::IPV6 => state.defaults.ipv6 = value != 0,
            zmq::BLOCKY => state.defaults.blocky = value != 0,
            zmq::THREAD_PRIORITY => {}
            zmq::THREAD_SCHED_POLICY => state.policy = value,
            zmq::THREAD_NAME_PREFIX => state.name_prefix = value,
            zmq::THREAD_AFFINITY_CPU_ADD => _ = state.processors.insert(value),
            zmq::THREAD_AFFINITY_CPU_REMOVE if state.processors.remove(&value) => {}
            _ => return Err(Errno::INVAL),
        }
        Ok(())
    }

    pub fn get(&self, option: c_int) -> Result<c_int> {
        let state = lock(&self.0);
        Ok(match option {
            zmq::IO_THREADS => state.defaults.io_threads,
            zmq::MAX_SOCKETS => state.max_sockets,
            zmq::SOCKET_LIMIT => SOCKET_LIMIT,
            zmq::MAX_MSGSZ => state.defaults.max_part,
            zmq::MSG_T_SIZE => crate::message::SIZE as c_int,
            zmq::IPV6 => state.defaults.ipv6.into(),
            zmq::BLOCKY => state.defaults.blocky.into(),
            zmq::THREAD_SCHED_POLICY => state.policy,
            zmq::THREAD_NAME_PREFIX => state.name_prefix,
            _ => return Err(Errno::INVAL),
        })
    }
}

impl Home {
    fn new() -> Result<Arc<Self>> {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let wanted = maximum.map_or(DESCRIPTORS, |most| most.min(DESCRIPTORS));
        if current.is_some_and(|current| (1024..wanted).contains(&current)) {
            let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
        }
        let context = mq::Context::new().inspect_err(|error| complain(format_args!("{error}")))?;
        let (generation, [doomed, open]) = (Generation::current(), Default::default());
        Ok(Arc::new(Self { context, generation, doomed, open }))
    }

    fn wait(&self) -> Result<()> {
        let is_stuck = || {
            let doomed = self.doomed.load(Ordering::Relaxed);
            doomed > 0 && doomed == self.open.load(Ordering::Relaxed)
        };
        loop {
            match self.context.wait(PATIENCE) {
                Err(Error::NotReady) if is_stuck() => return Ok(()),
                Err(Error::NotReady) => {}
                outcome => return Ok(outcome?),
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn zmq_ctx_new() -> Handle<Context> {
    zmq_init(zmq::IO_THREADS_DFLT)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_init(io_threads: c_int) -> Handle<Context> {
    answer(|| {
        Errno::INVAL.unless(io_threads >= 0)?;
        Ok(Handle::new(Context(Mutex::new(State {
            home: None,
            is_shut_down: false,
            max_sockets: zmq::MAX_SOCKETS_DFLT,
            defaults: Defaults { io_threads, max_part: c_int::MAX, ipv6: false, blocky: true },
            policy: zmq::THREAD_SCHED_POLICY_DFLT,
            name_prefix: 0,
            processors: HashSet::new(),
        }))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_ctx_set(context: Handle<Context>, option: c_int, value: c_int) -> c_int {
    status(|| context.get()?.set(option, value))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_ctx_get(context: Handle<Context>, option: c_int) -> c_int {
    answer(|| context.get()?.get(option))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_ctx_shutdown(context: Handle<Context>) -> c_int {
    status(|| context.get().map(|context| _ = context.shut_down()))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_ctx_term(context: Handle<Context>) -> c_int {
    status(|| {
        context.get()?.shut_down().map_or(Ok(()), |home| home.wait())?;
        // SAFETY: sockets refer to the home alone, and the program is done with the context.
        unsafe { context.free() }
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_term(context: Handle<Context>) -> c_int {
    zmq_ctx_term(context)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_ctx_destroy(context: Handle<Context>) -> c_int {
    zmq_ctx_term(context)
}
