//! A vhost-user front end's messages, and its guest's rings.

use std::fs::File;
use std::io::{IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use farlane_store::{self as store, Door};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::Target;
use crate::volumes::target;
use crate::wire::{join, pieces, words};

/// The first piece is the start of the guest's memory. Each other is a message: which file goes with
/// it, its request, and its body.
pub struct FrontEnd(store::Target, PathBuf);

/// Files.
const NONE: u8 = 0;
const MEMORY: u8 = 1;
const JOURNAL: u8 = 2;
const KICK: u8 = 3;
const CALL: u8 = 4;

const FILE_BYTES: u64 = 128 << 10;
const JOURNAL_BYTES: u64 = 64 * (8 + 1024);
const GET_FEATURES: u8 = 1;

/// Places in the guest's memory, whose descriptors come first.
const AVAILABLE: u64 = 0x100;
const USED: u64 = 0x2000;
const HEADS: u64 = 0x140;
const DATA: u64 = 0x4000;

/// A read, a write, a flush, a discard, and through an indirect table a request for the serial number.
fn guest() -> Vec<u8> {
    let part = |at: u64, len: u64, flags: u64, next: u64| [at, len | flags << 32 | next << 48];
    let head = |number: u64, len, next| part(HEADS + 16 * number, len, 1, next);
    let status = part(DATA - 1, 1, 2, 0);
    let table = [
        [head(0, 16, 1), part(DATA, 4096, 3, 2), status],
        [head(1, 16, 4), part(DATA, 512, 1, 5), status],
        [head(2, 16, 7), status, part(16 * 12, 48, 4, 0)],
        [head(3, 32, 10), status, status],
        [head(5, 16, 1), part(DATA, 20, 3, 2), status],
    ];
    let mut bytes = words(table.as_flattened().as_flattened());
    bytes.resize(AVAILABLE as usize, 0);
    bytes.extend([0u16, 5, 0, 3, 6, 9, 8].map(u16::to_le_bytes).as_flattened());
    bytes.resize(HEADS as usize, 0);
    [bytes, words(&[0, 1, 1, 2, 4, 0, 11, 0, 8, 8, 8, 0])].concat()
}

impl FrontEnd {
    pub fn new(place: &Path) -> Self {
        let path = place.join("vhost");
        let door = Door::Vhost { volume: "disk".into(), path: path.clone(), read_only: false };
        Self(target(|options| options.doors.push(door)), path)
    }
}

fn tell(socket: &UnixStream, request: u8, body: &[u8], file: Option<BorrowedFd>) -> bool {
    let head = [request.into(), 1, body.len() as u32].map(u32::to_le_bytes);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(file.is_none() || control.push(SendAncillaryMessage::ScmRights(file.as_slice())));
    let parts = [head.as_flattened(), body].map(IoSlice::new);
    sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL).is_ok()
}

/// Reads replies up to that of [`GET_FEATURES`]. False if the node hangs up first.
fn hear_features(mut socket: &UnixStream) -> bool {
    let mut head = [0; 12];
    while head[0] != GET_FEATURES {
        let Ok(()) = socket.read_exact(&mut head) else { return false };
        let len = u32::from_le_bytes(*head.last_chunk().unwrap());
        let Ok(()) = socket.read_exact(&mut vec![0; len as usize]) else { return false };
    }
    true
}

impl Target for FrontEnd {
    fn seeds(&self) -> Vec<Vec<u8>> {
        let message = |file, request, body: &[u64]| [vec![file, request], words(body)].concat();
        let region = [0, FILE_BYTES, 1 << 40, 0];
        let table = message(MEMORY, 5, &[&[1][..], &region].concat());
        let added = message(MEMORY, 37, &[&[0][..], &region].concat());
        let removed = message(NONE, 38, &[&[0][..], &region].concat());
        let configuration = [&[NONE, 24][..], &[0, 0, 0, 0, 8, 0, 0, 0], &[0; 12]].concat();
        let opening = [
            guest(),
            message(NONE, 3, &[]),
            message(NONE, GET_FEATURES, &[]),
            message(NONE, 15, &[]),
            message(NONE, 16, &[1 | 1 << 9 | 1 << 12 | 1 << 15]),
            message(NONE, 2, &[1 << 9 | 0b1_0111 << 28]),
            configuration,
            message(JOURNAL, 32, &[JOURNAL_BYTES, 0, 1 | 16 << 16]),
        ];
        let ring = [
            message(NONE, 8, &[16 << 32]),
            message(NONE, 10, &[0]),
            message(NONE, 9, &[0, 1 << 40, 1 << 40 | USED, 1 << 40 | AVAILABLE, 0]),
            message(CALL, 13, &[0]),
            message(KICK, 12, &[0]),
            message(NONE, 18, &[1 << 32]),
        ];
        let restarted = [&ring[..], &[removed, added.clone(), message(NONE, 11, &[0])]].concat();
        [vec![table], [vec![added], restarted].concat()]
            .map(|memory| join([&opening[..], &memory, &ring].concat()))
            .into()
    }

    fn run(&mut self, input: &[u8]) -> bool {
        let [memory, journal] = [(); 2].map(|()| {
            let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
            file.set_len(FILE_BYTES).map(|()| file).unwrap()
        });
        let [kick, call] =
            [1, 0].map(|it| eventfd(it, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap());
        let files = [memory.as_fd(), journal.as_fd(), kick.as_fd(), call.as_fd()];
        let (mut pieces, socket) = (pieces(input), UnixStream::connect(&self.1).unwrap());
        memory.write_all_at(pieces.next().unwrap_or_default(), 0).unwrap();
        let say = |file: u8, request, body: &[u8]| {
            let file = file.checked_sub(1).and_then(|file| files.get(usize::from(file)));
            tell(&socket, request, body, file.copied())
                && (request != GET_FEATURES || hear_features(&socket))
        };
        let is_heard = (pieces.filter_map(<[u8]>::split_first_chunk))
            .all(|(&[file, request], body)| say(file, request, body));
        assert!(self.0.doors()[0].connections < 100, "connections stay behind");

        // Requests are served only while no message waits. A seed's must be, however busy the machine.
        let mut used = [0; 2];
        let looks = if self.seeds().iter().any(|seed| seed == input) { 21 } else { 7 };
        let pauses = (0..looks).map(|doublings| Duration::from_micros(20 << doublings));
        pauses.take_while(|_| is_heard && say(NONE, GET_FEATURES, &[])).any(|pause| {
            std::thread::sleep(pause);
            memory.read_exact_at(&mut used, USED + 2).unwrap();
            used != [0; 2]
        })
    }
}
