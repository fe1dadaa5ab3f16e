//! Repeating timers, which run when the program says so.

use std::collections::HashMap;
use std::ffi::{c_int, c_long, c_void};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use farlane_fabric::parts::{self, lock};

use crate::abi::{Errno, Result, answer, status};
use crate::handle::{Handle, Handled};

type Handler = unsafe extern "C" fn(id: c_int, argument: *mut c_void);

#[derive(Default)]
struct Timers(Mutex<State>);

impl Handled for Timers {
    const TAG: [u8; 8] = *b"ztimers.";
}

#[derive(Default)]
struct State {
    timers: HashMap<c_int, Timer>,
    times: parts::Timers<c_int>,
    last_id: c_int,
}

#[derive(Clone, Copy)]
struct Timer {
    interval: usize,
    handler: Handler,
    argument: usize,
}

impl State {
    /// Begins a timer's interval afresh, and perhaps a new one.
    fn restart(&mut self, id: c_int, interval: Option<usize>) -> Result<Timer> {
        let timer = self.timers.get_mut(&id).ok_or(Errno::INVAL)?;
        timer.interval = interval.unwrap_or(timer.interval);
        self.times.set(id, Instant::now() + Duration::from_millis(timer.interval as u64));
        Ok(*timer)
    }
}

fn with<T>(timers: Handle<Timers>, call: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
    call(&mut lock(&timers.get()?.0))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_timers_new() -> Handle<Timers> {
    Handle::new(Timers::default())
}

#[unsafe(no_mangle)]
extern "C" fn zmq_timers_destroy(timers: Option<&mut Handle<Timers>>) -> c_int {
    status(|| Handle::destroy(timers))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_timers_add(
    timers: Handle<Timers>,
    interval: usize,
    handler: Option<Handler>,
    argument: *mut c_void,
) -> c_int {
    answer(|| {
        with(timers, |state| {
            let (handler, argument) = (handler.ok_or(Errno::FAULT)?, argument.expose_provenance());
            let id = state.last_id.checked_add(1).ok_or(Errno::NOMEM)?;
            state.last_id = id;
            state.timers.insert(id, Timer { interval, handler, argument });
            state.restart(id, None).map(|_| id)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_timers_cancel(timers: Handle<Timers>, id: c_int) -> c_int {
    status(|| {
        with(timers, |state| {
            state.timers.remove(&id).map(|_| state.times.cancel(id)).ok_or(Errno::INVAL)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_timers_set_interval(timers: Handle<Timers>, id: c_int, interval: usize) -> c_int {
    status(|| with(timers, |state| state.restart(id, Some(interval)).map(drop)))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_timers_reset(timers: Handle<Timers>, id: c_int) -> c_int {
    status(|| with(timers, |state| state.restart(id, None).map(drop)))
}

/// It is rounded up, so that a timer is due after a sleep of that long.
#[unsafe(no_mangle)]
extern "C" fn zmq_timers_timeout(timers: Handle<Timers>) -> c_long {
    let until = |at: Instant| {
        let nanos = at.saturating_duration_since(Instant::now()).as_nanos();
        nanos.div_ceil(1_000_000).try_into().unwrap_or(c_long::MAX)
    };
    answer(|| with(timers, |state| Ok(state.times.next().map_or(-1, until))))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_timers_execute(timers: Handle<Timers>) -> c_int {
    status(|| {
        let now = Instant::now();
        let due: Vec<_> =
            with(timers, |it| Ok(std::iter::from_fn(|| it.times.take_due(now)).collect()))?;
        for id in due {
            // A handler may add or cancel any timer, so the lock is not held while it runs.
            if let Ok(Timer { handler, argument, .. }) = with(timers, |it| it.restart(id, None)) {
                // SAFETY: the program asked for this call.
                unsafe { handler(id, std::ptr::with_exposed_provenance_mut(argument)) };
            }
        }
        Ok(())
    })
}
