//! Connections: messages, and operations on a peer's regions.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use farlane_fabric::{Block, Connection, Import, Listener, Message};
use farlane_failure::{Result, Status};

use crate::calls::{c_text, call, farlane_text, give, given, items, room, time};
use crate::region::farlane_domain;

/// Accepts connections.
pub struct farlane_listener {
    listener: Listener,
    address: CString,
}

/// For messages, and for operations on any of the peer's regions.
pub struct farlane_connection {
    connection: Connection,
    lane: CString,
}

/// A peer's region, ready for operations on the connection that imported it.
pub struct farlane_import(Import);

/// A message that has arrived, in a buffer that is lent for any time.
pub struct farlane_message(Message);

/// A range of the caller's bytes, and the range of a region that goes with it.
#[repr(C)]
pub struct farlane_block {
    /// The offset in the caller's bytes.
    pub local: usize,
    /// The offset in the region.
    pub remote: u64,
    /// The number of bytes.
    pub length: usize,
}

fn boxed(connection: Connection) -> Box<farlane_connection> {
    Box::new(farlane_connection { lane: c_text(connection.lane()), connection })
}

/// Listens at an address, such as "far:///service" or "far://127.0.0.1:7000".
#[unsafe(no_mangle)]
pub extern "C" fn farlane_listen(
    domain: Option<&farlane_domain>,
    address: farlane_text,
    listener: Option<&mut MaybeUninit<Box<farlane_listener>>>,
) -> Status {
    give(listener, || {
        let listener = given(domain)?.0.listen(address.get()?)?;
        Ok(Box::new(farlane_listener { address: c_text(listener.address()), listener }))
    })
}

/// What peers should connect to.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_listener_address(listener: Option<&farlane_listener>) -> *const c_char {
    listener.map_or(ptr::null(), |it| it.address.as_ptr())
}

/// Waits for the next connection.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_accept(
    listener: Option<&mut farlane_listener>,
    timeout: i64,
    connection: Option<&mut MaybeUninit<Box<farlane_connection>>>,
) -> Status {
    give(connection, || Ok(boxed(given(listener)?.listener.accept_timeout(time(timeout))?)))
}

/// The connections that it has handed out stay.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_listener_free(listener: Option<Box<farlane_listener>>) {
    drop(listener);
}

/// Connects to a listener, and waits for one to appear.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_connect(
    domain: Option<&farlane_domain>,
    address: farlane_text,
    timeout: i64,
    connection: Option<&mut MaybeUninit<Box<farlane_connection>>>,
) -> Status {
    give(connection, || Ok(boxed(given(domain)?.0.connect(address.get()?, time(timeout))?)))
}

/// Connects to a publication, and imports its region.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_open(
    domain: Option<&farlane_domain>,
    address: farlane_text,
    timeout: i64,
    connection: Option<&mut MaybeUninit<Box<farlane_connection>>>,
    import: Option<&mut MaybeUninit<Box<farlane_import>>>,
) -> Status {
    give(import, || {
        let place = given(connection)?;
        let (connection, import) =
            given(domain)?.0.open(address.get()?, time(timeout))?.into_parts();
        place.write(boxed(connection));
        Ok(Box::new(farlane_import(import)))
    })
}

/// "shm", "verbs", "ofi" or "tcp".
#[unsafe(no_mangle)]
pub extern "C" fn farlane_connection_lane(
    connection: Option<&farlane_connection>,
) -> *const c_char {
    connection.map_or(ptr::null(), |it| it.lane.as_ptr())
}

/// Limits each later call, which otherwise waits for as long as the peer lives. An operation that
/// times out ends the connection, so that it touches no more memory.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_connection_set_timeout(
    connection: Option<&mut farlane_connection>,
    timeout: i64,
) {
    if let Some(farlane_connection { connection, .. }) = connection {
        connection.set_timeout((timeout >= 0).then(|| time(timeout)));
    }
}

/// Closes it, and waits for what was sent to go out.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_connection_free(connection: Option<Box<farlane_connection>>) {
    drop(connection);
}

/// Sends a copy of the bytes as one message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farlane_send(
    connection: Option<&mut farlane_connection>,
    bytes: *const c_void,
    length: usize,
) -> Status {
    // SAFETY: the caller gives so many bytes.
    call(|| Ok(given(connection)?.connection.send(unsafe { items(bytes.cast(), length) }?)?))
}

/// Waits for the next message.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_receive(
    connection: Option<&mut farlane_connection>,
    message: Option<&mut MaybeUninit<Box<farlane_message>>>,
) -> Status {
    give(message, || Ok(Box::new(farlane_message(given(connection)?.connection.receive()?))))
}

/// Where its bytes are.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_message_bytes(message: Option<&farlane_message>) -> *const c_void {
    message.map_or(ptr::null(), |it| it.0.as_ptr().cast())
}

/// How many they are.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_message_length(message: Option<&farlane_message>) -> usize {
    message.map_or(0, |it| it.0.len())
}

/// Gives its buffer back.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_message_free(message: Option<Box<farlane_message>>) {
    drop(message);
}

/// Tells the peer's program a value, after every earlier write has landed.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_notify(
    connection: Option<&mut farlane_connection>,
    value: u64,
) -> Status {
    call(|| Ok(given(connection)?.connection.notify(value)?))
}

/// Waits for the next notification.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_wait(
    connection: Option<&mut farlane_connection>,
    value: Option<&mut MaybeUninit<u64>>,
) -> Status {
    give(value, || Ok(given(connection)?.connection.wait()?))
}

/// Waits until every earlier message and notification has arrived.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_flush(connection: Option<&mut farlane_connection>) -> Status {
    call(|| Ok(given(connection)?.connection.flush()?))
}

/// Gets one of the peer's regions ready, by its descriptor.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_connection_import(
    connection: Option<&mut farlane_connection>,
    descriptor: farlane_text,
    import: Option<&mut MaybeUninit<Box<farlane_import>>>,
) -> Status {
    give(import, || {
        let import = given(connection)?.connection.import(&descriptor.get()?.parse()?)?;
        Ok(Box::new(farlane_import(import)))
    })
}

/// Where its bytes are in this process, or NULL if they are not mapped.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_import_bytes(import: Option<&farlane_import>) -> *mut c_void {
    import.and_then(|it| it.0.as_ptr()).unwrap_or_default().cast()
}

/// How many they are.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_import_length(import: Option<&farlane_import>) -> u64 {
    import.map_or(0, |it| it.0.descriptor().len())
}

/// Unmaps it, if it was mapped.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_import_free(import: Option<Box<farlane_import>>) {
    drop(import);
}

/// The parts of an operation at an offset.
#[inline]
fn aim<'a>(
    connection: Option<&'a mut farlane_connection>,
    import: Option<&'a farlane_import>,
    offset: u64,
) -> Result<(&'a mut Connection, &'a Import, u64)> {
    let import = &given(import)?.0;
    Ok((
        &mut given(connection)?.connection,
        import,
        import.descriptor().base().saturating_add(offset),
    ))
}

/// Fills the bytes from a region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farlane_read(
    connection: Option<&mut farlane_connection>,
    import: Option<&farlane_import>,
    offset: u64,
    bytes: *mut c_void,
    length: usize,
) -> Status {
    call(|| {
        let (connection, import, address) = aim(connection, import, offset)?;
        // SAFETY: the caller gives so many bytes.
        Ok(connection.read(import, address, unsafe { room(bytes, length) }?)?)
    })
}

/// Copies the bytes into a region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farlane_write(
    connection: Option<&mut farlane_connection>,
    import: Option<&farlane_import>,
    offset: u64,
    bytes: *const c_void,
    length: usize,
) -> Status {
    call(|| {
        let (connection, import, address) = aim(connection, import, offset)?;
        // SAFETY: the caller gives so many bytes.
        Ok(connection.write(import, address, unsafe { items(bytes.cast(), length) }?)?)
    })
}

fn based(blocks: &[farlane_block], base: u64) -> Vec<Block> {
    let convert = |it: &farlane_block| Block {
        local: it.local,
        remote: base.saturating_add(it.remote),
        len: it.length,
    };
    blocks.iter().map(convert).collect()
}

/// Fills many blocks of the bytes at once. If one is out of range, none is read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farlane_read_blocks(
    connection: Option<&mut farlane_connection>,
    import: Option<&farlane_import>,
    blocks: *const farlane_block,
    count: usize,
    bytes: *mut c_void,
    length: usize,
) -> Status {
    call(|| {
        let (connection, import, base) = aim(connection, import, 0)?;
        // SAFETY: the caller gives so many blocks and bytes.
        let (blocks, bytes) = unsafe { (items(blocks, count)?, room(bytes, length)?) };
        Ok(connection.read_blocks(import, &based(blocks, base), bytes)?)
    })
}

/// Copies many blocks of the bytes at once. If one is out of range, none is written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farlane_write_blocks(
    connection: Option<&mut farlane_connection>,
    import: Option<&farlane_import>,
    blocks: *const farlane_block,
    count: usize,
    bytes: *const c_void,
    length: usize,
) -> Status {
    call(|| {
        let (connection, import, base) = aim(connection, import, 0)?;
        // SAFETY: the caller gives so many blocks and bytes.
        let (blocks, bytes) = unsafe { (items(blocks, count)?, items(bytes.cast(), length)?) };
        Ok(connection.write_blocks(import, &based(blocks, base), bytes)?)
    })
}

/// Adds to an aligned word of a region.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_fetch_add(
    connection: Option<&mut farlane_connection>,
    import: Option<&farlane_import>,
    offset: u64,
    addend: u64,
    earlier: Option<&mut MaybeUninit<u64>>,
) -> Status {
    give(earlier, || {
        let (connection, import, address) = aim(connection, import, offset)?;
        Ok(connection.fetch_add(import, address, addend)?)
    })
}

/// Sets an aligned word of a region, if it is as expected.
#[unsafe(no_mangle)]
pub extern "C" fn farlane_compare_swap(
    connection: Option<&mut farlane_connection>,
    import: Option<&farlane_import>,
    offset: u64,
    expected: u64,
    desired: u64,
    earlier: Option<&mut MaybeUninit<u64>>,
) -> Status {
    give(earlier, || {
        let (connection, import, address) = aim(connection, import, offset)?;
        Ok(connection.compare_swap(import, address, expected, desired)?)
    })
}
