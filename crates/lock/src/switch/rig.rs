//! The real programs and controller on no interface: `BPF_PROG_TEST_RUN` gives them their frames.
//!
//! The tc program sends its copies to the loopback device, so a rig takes its thread into a network of
//! its own, and reads them there.

use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;

use aya::Ebpf;
use aya::programs::{SchedClassifier, TestRun, TestRunOptions, Xdp};
use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use rustix::net::{AddressFamily, SocketFlags, SocketType, eth, socket_with};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::controller::{Controller, Party};
use super::program::{self, NOTIFY, SWITCH, program};
use crate::wire::note::{ToServer, ToSwitch};

/// The most that a rig's switch can be given.
const SLOTS: u32 = 1024;

const XDP_PASS: u32 = 2;
const XDP_TX: u32 = 3;
const TC_NEXT: u32 = u32::MAX;

pub struct Rig {
    object: Ebpf,
    controller: Option<Controller>,
    tap: OwnedFd,
}

/// What became of one packet.
#[derive(Debug, Default, PartialEq)]
pub struct Outcome<T> {
    /// What went on towards the server.
    pub onward: Option<Vec<u8>>,
    pub sent_back: Vec<T>,
}

/// A datagram between the server and a client, whose number is its address. Odd ones use IPv6.
pub fn frame(client: u32, is_answer: bool, datagram: &[u8]) -> Vec<u8> {
    let end = |host: u32, port: u16| {
        let [a, b, c, d] = host.to_be_bytes();
        (
            [2, 0, a, b, c, d],
            [a, b, c, d],
            (0x2001_0db8 << 96 | u128::from(host)).to_be_bytes(),
            port,
        )
    };
    let (theirs, ours) = (end(client, client as u16 | 0x8000), end(0xc000_0201, 7460));
    let (from, to) = if is_answer { (ours, theirs) } else { (theirs, ours) };
    let link = PacketBuilder::ethernet2(from.0, to.0);
    let packet =
        if client % 2 == 1 { link.ipv6(from.2, to.2, 64) } else { link.ipv4(from.1, to.1, 64) };
    let mut bytes = Vec::new();
    packet.udp(from.3, to.3).write(&mut bytes, datagram).unwrap();
    bytes
}

/// Gives its client and its datagram, having checked every byte of its headers, the sums too.
fn unframe(bytes: &[u8], is_answer: bool) -> (u32, Vec<u8>) {
    let client =
        u32::from_be_bytes(bytes[if is_answer { 2 } else { 8 }..][..4].try_into().unwrap());
    let Some(TransportSlice::Udp(udp)) = SlicedPacket::from_ethernet(bytes).unwrap().transport
    else {
        panic!("{bytes:?} is not UDP")
    };
    assert_eq!(bytes, frame(client, is_answer, udp.payload()));
    (client, udp.payload().into())
}

fn run(
    program: &impl for<'a> TestRun<Opts<'a> = TestRunOptions<'a>, Result = aya::programs::TestRunResult>,
    frame: &[u8],
) -> (u32, Vec<u8>) {
    let mut out = vec![0; 2048];
    let options =
        TestRunOptions { data_in: Some(frame), data_out: Some(&mut out), ..Default::default() };
    let result = program.test_run(options).unwrap();
    out.truncate(result.data_size_out as usize);
    (result.return_value, out)
}

impl Rig {
    pub fn new(slots: u32) -> Self {
        program::check_privilege().unwrap();
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let tap =
            socket_with(AddressFamily::PACKET, SocketType::RAW, flags, Some(eth::ALL)).unwrap();
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&tap, 8 << 20).unwrap();
        let (object, plane) = program::load(SLOTS, true).unwrap();
        Self { object, controller: Some(Controller::new(plane, slots, 1, "rig".into())), tap }
    }

    fn controller(&mut self) -> &mut Controller {
        self.controller.as_mut().unwrap()
    }

    /// Empties the programs' indices behind the controller's back.
    pub fn wipe(&mut self) {
        let plane = &mut self.controller().plane;
        for key in Vec::from_iter(plane.lock_index.keys()) {
            plane.lock_index.remove(&key.unwrap()).unwrap();
        }
        for key in Vec::from_iter(plane.seat_index.keys()) {
            plane.seat_index.remove(&key.unwrap()).unwrap();
        }
    }

    /// Forgets everything, as a new process would, without the time that the verifier takes.
    pub fn restart(&mut self, slots: u32) {
        self.wipe();
        let plane = self.controller.take().unwrap().plane;
        self.controller = Some(Controller::new(plane, slots, 1, "rig".into()));
    }

    /// As when its connection to the server has ended.
    pub fn hang_up(&mut self) {
        self.leave();
        self.controller().servers[0] = Party::default();
    }

    /// False if it has found that it was wiped.
    pub fn tick(&mut self) -> bool {
        self.controller().tick([0]).is_ok()
    }

    pub fn hear(&mut self, note: ToSwitch) {
        self.controller().hear(0, note).unwrap();
    }

    /// As when it is stopped. Gives its last notes.
    pub fn leave(&mut self) -> Vec<ToServer> {
        self.controller().part_with(0).unwrap();
        self.notes()
    }

    pub fn notes(&mut self) -> Vec<ToServer> {
        self.controller().settle().unwrap();
        std::mem::take(&mut self.controller().servers[0].notes)
    }

    /// The locks that it has, with how many claims.
    pub fn locks(&mut self) -> Vec<(crate::Name, u32)> {
        let controller = self.controller();
        let all = controller.residents.all.iter();
        all.map(|(index, it)| (it.name.clone(), controller.claims_on(index as u32))).collect()
    }

    pub fn take_frame(&mut self, frame: &[u8]) -> Outcome<Vec<u8>> {
        match run(program::<Xdp>(&mut self.object, SWITCH), frame) {
            (XDP_TX, reply) => Outcome { onward: None, sent_back: vec![reply] },
            (XDP_PASS, frame) => {
                let (verdict, frame) =
                    run(program::<SchedClassifier>(&mut self.object, NOTIFY), &frame);
                Outcome { onward: (verdict == TC_NEXT).then_some(frame), sent_back: self.copies() }
            }
            _ => Outcome::default(),
        }
    }

    pub fn take_datagram(&mut self, client: u32, datagram: &[u8]) -> Outcome<(u32, Vec<u8>)> {
        let Outcome { onward, sent_back } = self.take_frame(&frame(client, false, datagram));
        let onward = onward.map(|it| unframe(&it, false)).inspect(|it| assert_eq!(it.0, client));
        let sent_back = sent_back.iter().map(|it| unframe(it, true)).collect();
        Outcome { onward: onward.map(|it| it.1), sent_back }
    }

    /// The tap has each as it leaves, which is before the program returns, and again as it comes back.
    fn copies(&self) -> Vec<Vec<u8>> {
        let mut room = [0u8; 2048];
        let next = || {
            // SAFETY: zeros are an address, and the kernel writes no more of either than it is told.
            unsafe {
                let (mut from, mut size): (libc::sockaddr_ll, _) =
                    (std::mem::zeroed(), size_of::<libc::sockaddr_ll>() as _);
                let (tap, start) = (self.tap.as_raw_fd(), room.as_mut_ptr().cast());
                let len =
                    libc::recvfrom(tap, start, room.len(), 0, (&raw mut from).cast(), &mut size);
                let frame = &room[..usize::try_from(len).ok()?];
                Some((from.sll_pkttype == libc::PACKET_OUTGOING).then(|| frame.to_vec()))
            }
        };
        std::iter::from_fn(next).flatten().collect()
    }
}
