//! vhost-user's own ways and mistakes.

use std::io::Write;

use super::clients::{Client, MEMORY, Op, Vhost, number};
use super::{House, assert_ends, native};
use crate::harness::*;

cases![
    data_may_lie_anywhere_in_the_guest,
    a_bad_request_gets_its_status_and_a_broken_chain_ends_the_guest,
    a_guest_works_on_while_its_regions_are_split,
    half_a_message_holds_up_nobody,
    rings_have_a_limit_in_number_and_in_size,
    a_restarted_node_takes_up_exactly_what_was_in_flight,
    a_ring_stops_only_when_the_disk_is_done,
];

fn data_may_lie_anywhere_in_the_guest() {
    for cache in ["on", "off"] {
        let _house = House::new(&format!("--cache {cache}"));
        sh("farlane volume create disk --size 1M || true");
        let mut guest = Vhost::open();
        for (seed, layout) in (0..).zip([(4096, 0), (512, 512), (4096, 1), (100, 0), (13, 7)]) {
            (guest.segment, guest.skew) = layout;
            let data = pattern(seed, 12 * KIB);
            guest.run(Op::Write(512, data.clone())).unwrap();
            assert!(contents(&mut native("disk"))[512..][..data.len()] == data);
            guest.run(Op::Write(64 << 10, vec![0; data.len()])).unwrap();
            assert!(guest.run(Op::Read(512, data.len())).unwrap() == data);
        }
    }
}

fn a_bad_request_gets_its_status_and_a_broken_chain_ends_the_guest() {
    let (house, mut guest) = (House::with_disk("1M"), Vhost::open());
    let extent = [[0; 8], [1, 0, 0, 0, 0, 0, 0, 0]].concat();
    for (kind, given, wanted, status) in [
        (99, vec![], 0, 2),
        (1, vec![1; 100], 0, 1),
        (1, vec![], 512, 1),
        (0, vec![1; 512], 0, 1),
        (11, vec![0; 8], 0, 1),
        (11, extent.repeat(2), 0, 2),
        (13, vec![0xff; 16], 0, 2),
    ] {
        guest.submit(kind, 0, &given, wanted, |_| {});
        assert_eq!(guest.receive(), Err(status), "kind {kind}");
    }
    guest.submit(8, 0, &[], 20, |_| {});
    assert!(guest.receive().unwrap().iter().all(u8::is_ascii_hexdigit));

    // Outside the memory, in a loop, beyond the table, indirect twice, and with no status.
    for (at, byte) in [(21, 0x7f), (30, 1), (30, 9), (28, 4), (44, 0)] {
        let mut guest = Vhost::open();
        guest.submit(1, 0, &[1; 512], 0, |table| table[at] = byte);
        assert_ends(guest.socket);
    }
    house.node.logs("no chain");
    assert!(guest.run(Op::Read(0, MIB)).unwrap() == [0; MIB]);
}

fn a_guest_works_on_while_its_regions_are_split() {
    let (house, mut guest) = (House::with_disk("1M"), Vhost::open());
    for (is_added, start, end) in
        [(false, 0, MEMORY), (true, 0, 0x1800 << 20), (true, 0x1800 << 20, MEMORY)]
    {
        guest.change_region(is_added, start..end);
        guest.run(Op::Write(0, vec![1; 512])).unwrap();
    }
    eventually("the old region went", || {
        house.node.proc_file("maps").matches("memfd:guest").count() <= 2
    });
    assert_eq!(guest.run(Op::Read(0, 512)).unwrap(), [1; 512]);
}

fn rings_have_a_limit_in_number_and_in_size() {
    let _house = House::with_disk("1M");
    let sized = |ring: u32, size: u32| {
        let guest = Vhost::open();
        guest.tell(8, [ring, size].map(u32::to_le_bytes).as_flattened(), None);
        guest
    };
    sized(63, 1024).ask(1, &[]);
    assert_ends(sized(64, 1024).socket);
    assert_ends(sized(63, 2048).socket);
}

fn half_a_message_holds_up_nobody() {
    let (house, mut guest) = (House::with_disk("1M"), Vhost::open());
    guest.socket.write_all(&[2, 0, 0, 0, 1, 0, 0, 0, 8, 0, 0, 0, 0]).unwrap();
    guest.run(Op::Flush).unwrap();

    let deaf = Vhost::open();
    let question = [1u32, 1, 0].map(u32::to_le_bytes);
    assert!((0..100_000).any(|_| (&deaf.socket).write_all(question.as_flattened()).is_err()));
    house.node.logs("reads no replies");

    let (liar, short) = (Vhost::open(), tempfile::tempfile().unwrap());
    liar.tell(5, [1u64, 0, 1 << 20, 0, 0].map(u64::to_le_bytes).as_flattened(), Some(&short));
    assert_ends(&liar.socket);
    house.node.logs("passes the end of its file");
    guest.run(Op::Flush).unwrap();
}

fn a_restarted_node_takes_up_exactly_what_was_in_flight() {
    let (disk, flags) = (Disk::new(MIB), format!("--writable {}", Disk::PATH));
    let (mut house, mut guest) = (House::new(&flags), Vhost::open());
    disk.platter().stalls = true;
    guest.send(Op::Write(0, vec![1; 512]));
    // This one overtakes the write, so the used index says nothing of which is lost.
    assert_eq!(guest.run(Op::Read(MIB as u64, 512)), Err(1));
    eventually("the write reached the disk", || disk.platter().is_holding());
    house.node.child.kill().unwrap();
    disk.platter().release();
    house.node.child.wait().unwrap();
    guest.send(Op::Write(512, vec![2; 512]));

    let _house = House::new(&flags);
    native("disk").write_at(0, &[0; 512]).unwrap();
    guest.reconnect();
    assert_eq!([guest.receive(), guest.receive()], [Ok(vec![]), Ok(vec![])]);
    assert_eq!(guest.run(Op::Read(0, 1024)).unwrap(), [[1; 512], [2; 512]].concat());
    assert_eq!(guest.completed(), 0);
}

fn a_ring_stops_only_when_the_disk_is_done() {
    let (disk, _house) = (Disk::new(MIB), House::new(&format!("--writable {}", Disk::PATH)));
    let mut guest = Vhost::open();
    disk.platter().stalls = true;
    guest.send(Op::Write(0, vec![1; 512]));
    eventually("the write reached the disk", || disk.platter().is_holding());
    std::thread::scope(|scope| {
        let stopper = scope.spawn(|| (number(&guest.ask(11, &[0; 8]).0[4..]), guest.completed()));
        std::thread::sleep(std::time::Duration::from_millis(200));
        disk.platter().release();
        assert_eq!(stopper.join().unwrap(), (1, 1));
    });
}
