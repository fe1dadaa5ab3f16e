//! `zmq_msg_t`: a part of a message in 64 bytes of the program's, which it may move at will.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use farlane_mq::Message;

use crate::abi::{Array, Errno, Result, Text, answer, status};
use crate::zmq;

pub const SIZE: usize = 64;

/// Above this, a new part is not worth clearing for the sake of a recycled buffer.
const RECYCLED: usize = 4 << 10;

/// libzmq keeps this many bytes in the structure itself, so there a copy shares none.
const INLINE: usize = 33;

#[repr(C)]
pub struct Msg {
    pub part: Message,
    /// Zeros, where the bytes of an empty part are said to be.
    blank: u64,
    state: u64,
}

const _: () = assert!(size_of::<Msg>() <= SIZE && align_of::<Msg>() <= align_of::<usize>());

/// The states of one that is initialised. Its bytes are the library's, or are the program's to be
/// released, or are `ZMQ_SHARED`.
const OWN: u64 = u64::from_le_bytes(*b"\0zmq_msg");
const LENT: u64 = OWN + 1;
const SHARED: u64 = OWN + 2;

/// One that is closed, and had more after it. libzmq still says so, and programs rely on that.
const HAD_MORE: u64 = OWN + 3;

type Room<'a> = Option<&'a mut MaybeUninit<Msg>>;
type Release = unsafe extern "C" fn(data: *mut c_void, hint: *mut c_void);

/// Bytes of the program's, and what it wants done when they are no longer needed.
struct Lent {
    data: *mut c_void,
    len: usize,
    release: Option<Release>,
    hint: *mut c_void,
}

// SAFETY: libzmq's manual lets any thread read the bytes and release them.
unsafe impl Send for Lent {}
// SAFETY: as above.
unsafe impl Sync for Lent {}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        match self.data.is_null() {
            true => &[],
            // SAFETY: the program keeps them until they are released.
            false => unsafe { std::slice::from_raw_parts(self.data.cast(), self.len) },
        }
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        // SAFETY: this is the one call that the program asked for.
        self.release.inspect(|release| unsafe { release(self.data, self.hint) });
    }
}

unsafe extern "C" fn free(data: *mut c_void, _: *mut c_void) {
    // SAFETY: it is only ever given with what `malloc` gave.
    unsafe { libc::free(data) }
}

fn allocate(len: usize) -> Option<Message> {
    if len <= RECYCLED {
        return Message::zeroed(len);
    }
    // SAFETY: any size may be asked for. Until the program fills the bytes, they are only copied.
    let data = Some(unsafe { libc::malloc(len) }).filter(|data| !data.is_null())?;
    Some(Message::from_owner(Lent { data, len, release: Some(free), hint: std::ptr::null_mut() }))
}

impl Msg {
    /// One that has been initialised, and not closed.
    #[inline(always)]
    pub fn check<T: AsRef<Self>>(message: Option<T>) -> Result<T> {
        message.filter(|it| (OWN..=SHARED).contains(&it.as_ref().state)).ok_or(Errno::FAULT)
    }

    #[inline(always)]
    fn init(room: Room, state: u64, part: impl FnOnce() -> Result<Message>) -> c_int {
        status(|| {
            room.ok_or(Errno::FAULT)?.write(Self { part: part()?, blank: 0, state });
            Ok(())
        })
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.state = OWN;
        self.part = Message::new();
    }

    /// Readies a part that has just come for a program that may write to it.
    #[inline(always)]
    pub fn own(&mut self) {
        self.state = OWN;
        if self.part.is_shared() {
            self.part.make_mut();
        }
    }
}

impl AsRef<Self> for Msg {
    #[inline(always)]
    fn as_ref(&self) -> &Self {
        self
    }
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_init(room: Room) -> c_int {
    Msg::init(room, OWN, || Ok(Message::new()))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_init_size(room: Room, len: usize) -> c_int {
    Msg::init(room, OWN, || allocate(len).ok_or(Errno::NOMEM))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_init_buffer(room: Room, bytes: Array<u8>, len: usize) -> c_int {
    Msg::init(room, OWN, || {
        let mut part = Message::zeroed(len).ok_or(Errno::NOMEM)?;
        // SAFETY: the length is the array's.
        part.make_mut().copy_from_slice(unsafe { bytes.slice(len) }?);
        Ok(part)
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_init_data(
    room: Room,
    data: *mut c_void,
    len: usize,
    release: Option<Release>,
    hint: *mut c_void,
) -> c_int {
    Msg::init(room, if release.is_some() { LENT } else { SHARED }, || {
        Errno::FAULT.unless(len == 0 || !data.is_null())?;
        Ok(Message::from_owner(Lent { data, len, release, hint }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_close(message: Option<&mut Msg>) -> c_int {
    status(|| {
        let message = Msg::check(message)?;
        let had_more = message.part.more();
        message.clear();
        message.state = if had_more { HAD_MORE } else { 0 };
        Ok(())
    })
}

/// Takes something from `source`, and puts it in `target`, which may be the same message.
fn assign(target: *mut Msg, source: *mut Msg, take: fn(&mut Msg) -> (Message, u64)) -> c_int {
    // SAFETY: each is null or a message, and no two of these references are used together.
    let message = |pointer: *mut Msg| Msg::check(unsafe { pointer.as_mut() });
    status(|| {
        message(target)?;
        let (part, state) = take(message(source)?);
        let target = message(target)?;
        (target.state, target.part) = (state, part);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_move(target: *mut Msg, source: *mut Msg) -> c_int {
    assign(target, source, |it| {
        (std::mem::take(&mut it.part), std::mem::replace(&mut it.state, OWN))
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_copy(target: *mut Msg, source: *mut Msg) -> c_int {
    assign(target, source, |source| {
        let mut part = source.part.clone();
        match source.state {
            OWN if part.len() <= INLINE => _ = part.make_mut(),
            _ => source.state = SHARED,
        }
        (part, source.state)
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_data(message: Option<&mut Msg>) -> *mut u8 {
    answer(|| {
        let Msg { part, blank, .. } = Msg::check(message)?;
        Ok(if part.is_empty() { (&raw mut *blank).cast() } else { part.as_ptr().cast_mut() })
    })
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_size(message: Option<&Msg>) -> usize {
    Msg::check(message).map_or(0, |message| message.part.len())
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_more(message: Option<&Msg>) -> c_int {
    let had_more = message.is_some_and(|message| message.state == HAD_MORE);
    (had_more || Msg::check(message).is_ok_and(|message| message.part.more())).into()
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_get(message: Option<&Msg>, property: c_int) -> c_int {
    answer(|| {
        if property == zmq::MORE {
            return Ok(zmq_msg_more(message));
        }
        let Msg { part, state, .. } = Msg::check(message)?;
        match property {
            zmq::SHARED => Ok((*state == SHARED).into()),
            zmq::SRCFD => part.origin().and_then(|origin| origin.descriptor()).ok_or(Errno::INVAL),
            _ => Err(Errno::INVAL),
        }
    })
}

/// No property can be set, in libzmq either.
#[unsafe(no_mangle)]
extern "C" fn zmq_msg_set(_: *mut Msg, _property: c_int, _value: c_int) -> c_int {
    status(|| Err(Errno::INVAL))
}

#[unsafe(no_mangle)]
extern "C" fn zmq_msg_gets(message: Option<&Msg>, name: Text) -> *mut c_char {
    answer(|| {
        let origin = Msg::check(message)?.part.origin().ok_or(Errno::INVAL)?;
        let name = name.get().map(|name| if name == "Routing-Id" { "Identity" } else { name })?;
        Ok(origin.property(name).ok_or(Errno::INVAL)?.as_ptr().cast_mut().cast())
    })
}
