//! The draft interface's pollers: a `zmq_poll` that keeps its items.

use std::ffi::{c_int, c_long, c_short, c_void};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::{Mutex, MutexGuard};

use farlane_fabric::parts::lock;
use farlane_mq::Ready;

use crate::abi::{Array, Errno, Result, answer, status};
use crate::handle::{Handle, Handled};
use crate::poll::{PollItem, poll};
use crate::socket::Socket;

#[derive(Default)]
struct Poller(Mutex<Entries>);

impl Handled for Poller {
    const TAG: [u8; 8] = *b"zpoller.";
}

#[derive(Default)]
struct Entries {
    items: Vec<PollItem>,
    /// The program's pointer for each, which is only ever given back.
    notes: Vec<usize>,
    /// Where the next report begins, so that an item that is always ready hides no other.
    turn: usize,
}

/// `zmq_poller_event_t`.
#[repr(C)]
struct Event {
    socket: Handle<Socket>,
    fd: RawFd,
    note: usize,
    found: c_short,
}

const NOTHING: Event = Event { socket: Handle::NULL, fd: -1, note: 0, found: 0 };

/// What an entry is for.
enum Source {
    Socket(Handle<Socket>),
    Descriptor(RawFd),
}

/// A poller's entries, the item that these arguments make, and the place of its like among them.
fn look_up<'a>(
    poller: Handle<Poller>,
    source: Source,
    wanted: c_short,
) -> Result<(MutexGuard<'a, Entries>, PollItem, Option<usize>)> {
    let entries = lock(&poller.get()?.0);
    let (socket, fd) = match source {
        Source::Socket(socket) => socket.get().map(|_| (socket, -1))?,
        Source::Descriptor(fd) => Errno::BADF.unless(fd >= 0).map(|()| (Handle::NULL, fd))?,
    };
    Ready::from_bits(wanted.cast_unsigned()).ok_or(Errno::INVAL)?;
    let is_it = |item: &PollItem| (item.socket.address(), item.fd) == (socket.address(), fd);
    let place = entries.items.iter().position(is_it);
    Ok((entries, PollItem { socket, fd, wanted, found: 0 }, place))
}

fn add(poller: Handle<Poller>, source: Source, note: *mut c_void, wanted: c_short) -> c_int {
    status(|| {
        let (mut entries, item, None) = look_up(poller, source, wanted)? else {
            return Err(Errno::INVAL);
        };
        entries.items.push(item);
        entries.notes.push(note.expose_provenance());
        Ok(())
    })
}

fn modify(poller: Handle<Poller>, source: Source, wanted: c_short) -> c_int {
    status(|| {
        let (mut entries, item, place) = look_up(poller, source, wanted)?;
        place.map(|place| entries.items[place] = item).ok_or(Errno::INVAL)
    })
}

fn remove(poller: Handle<Poller>, source: Source) -> c_int {
    status(|| {
        let (mut entries, _, Some(place)) = look_up(poller, source, 0)? else {
            return Err(Errno::INVAL);
        };
        entries.items.remove(place);
        entries.notes.remove(place);
        Ok(())
    })
}

impl Entries {
    fn wait(&mut self, room: &mut [MaybeUninit<Event>], timeout: c_long) -> Result<c_int> {
        room.fill_with(|| MaybeUninit::new(NOTHING));
        // Nothing could ever end such a wait.
        Errno::FAULT.unless(timeout >= 0 || self.items.iter().any(|item| item.wanted != 0))?;
        let count = poll(&mut self.items, timeout)? as usize;
        let (len, first) = (self.items.len(), if count > room.len() { self.turn } else { 0 });
        let ready = (first..first + len).map(|it| it % len).filter(|&it| self.items[it].found != 0);
        for (event, place) in room.iter_mut().zip(ready) {
            let PollItem { socket, fd, found, .. } = self.items[place];
            event.write(Event { socket, fd, note: self.notes[place], found });
            self.turn = place + 1;
        }
        Some(count.min(room.len()) as c_int).filter(|&count| count > 0).ok_or(Errno::AGAIN)
    }
}

#[unsafe(no_mangle)]
extern "C" fn zmq_poller_new() -> Handle<Poller> {
    Handle::new(Poller::default())
}

#[unsafe(no_mangle)]
extern "C" fn zmq_poller_destroy(poller: Option<&mut Handle<Poller>>) -> c_int {
    status(|| Handle::destroy(poller))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_poller_size(poller: Handle<Poller>) -> c_int {
    answer(|| Ok(lock(&poller.get()?.0).items.len() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_poller_add(
    poller: Handle<Poller>,
    socket: Handle<Socket>,
    note: *mut c_void,
    wanted: c_short,
) -> c_int {
    add(poller, Source::Socket(socket), note, wanted)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_poller_add_fd(
    poller: Handle<Poller>,
    fd: RawFd,
    note: *mut c_void,
    wanted: c_short,
) -> c_int {
    add(poller, Source::Descriptor(fd), note, wanted)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_poller_modify(
    poller: Handle<Poller>,
    socket: Handle<Socket>,
    wanted: c_short,
) -> c_int {
    modify(poller, Source::Socket(socket), wanted)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_poller_modify_fd(poller: Handle<Poller>, fd: RawFd, wanted: c_short) -> c_int {
    modify(poller, Source::Descriptor(fd), wanted)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_poller_remove(poller: Handle<Poller>, socket: Handle<Socket>) -> c_int {
    remove(poller, Source::Socket(socket))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_poller_remove_fd(poller: Handle<Poller>, fd: RawFd) -> c_int {
    remove(poller, Source::Descriptor(fd))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_poller_wait(
    poller: Handle<Poller>,
    room: Array<MaybeUninit<Event>>,
    timeout: c_long,
) -> c_int {
    zmq_poller_wait_all(poller, room, 1, timeout).min(0)
}

#[unsafe(no_mangle)]
extern "C" fn zmq_poller_wait_all(
    poller: Handle<Poller>,
    room: Array<MaybeUninit<Event>>,
    count: c_int,
    timeout: c_long,
) -> c_int {
    answer(|| {
        let mut entries = lock(&poller.get()?.0);
        Errno::FAULT.unless(!room.is_null())?;
        let count = count.try_into().or(Err(Errno::INVAL))?;
        // SAFETY: the count is the array's.
        entries.wait(unsafe { room.slice_mut(count) }?, timeout)
    })
}

/// Only a poller of draft sockets has a descriptor.
#[unsafe(no_mangle)]
extern "C" fn zmq_poller_fd(poller: Handle<Poller>, _: *mut RawFd) -> c_int {
    status(|| poller.get().and(Err(Errno::INVAL)))
}
