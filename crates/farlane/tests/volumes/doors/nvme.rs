//! NVMe's own commands and mistakes.

use std::io::Write;

use super::clients::{Client, Command, DISCOVERY, HOST, Nvme, NvmeQueue, Op, nqn, number};
use super::{House, assert_ends, native};
use crate::harness::*;

cases![
    discovery_lists_each_hosts_own_volumes,
    identifiers_outlast_a_restart,
    digests_hold_at_depth_128,
    a_bad_command_gets_its_status,
    a_bad_pdu_ends_the_connection_with_its_reason,
    a_queue_joins_only_its_own_controller_and_ends_with_it,
    a_host_is_told_that_its_volume_has_grown,
    a_capsule_and_a_queue_have_their_limits,
    fua_and_shutdown_sync,
];

const OTHER: &str = "nqn.2026-12.example:other";

/// Kinds of PDU.
const TERMINATION: u8 = 3;
const RESPONSE: u8 = 5;

fn discover(house: &House, host: &str) -> Vec<String> {
    let (mut queue, _) = NvmeQueue::admin(&house.port, host, DISCOVERY, 0).unwrap();
    let mut window =
        |offset: u32| queue.ask(Command::new(2, 0, &[0x70 | 383 << 16, 0, offset]).wanting(1536));
    let count = number(&window(0).unwrap()[8..16]) as usize;
    let log: Vec<_> =
        (0..=count as u32 * 1024 + 1023).step_by(1536).flat_map(|at| window(at).unwrap()).collect();
    assert_eq!(window(1 << 20), Err(2));
    let text =
        |bytes: &[u8]| str::from_utf8(bytes).unwrap().trim_end_matches([' ', '\0']).to_owned();
    let entry = |entry: &[u8]| {
        assert_eq!(format!("{}:{}", text(&entry[512..768]), text(&entry[32..64])), house.port);
        text(&entry[256..512])
    };
    log.chunks(1024).skip(1).take(count).map(entry).collect()
}

fn discovery_lists_each_hosts_own_volumes() {
    let names: Vec<_> =
        ('a'..='l').map(|it| it.to_string().repeat(if it == 'l' { 200 } else { 1 })).collect();
    let exports: String = names.iter().map(|name| format!("--export {name}@{HOST} ")).collect();
    let house = House::new(&format!("{exports} --export a:ro"));
    names.iter().for_each(|name| _ = sh(&format!("farlane volume create {name} --size 1M")));
    sh("farlane volume create hidden --size 1M");
    assert_eq!(discover(&house, HOST), names.iter().map(|name| nqn(name)).collect::<Vec<_>>());
    assert_eq!(discover(&house, OTHER), [nqn("a")]);
    for (host, name) in [(OTHER, "b"), (HOST, "hidden"), (HOST, "absent")] {
        assert_eq!(NvmeQueue::admin(&house.port, host, &nqn(name), 0).err(), Some(0x184));
    }
    // One that may have a volume is told to try again while there is none.
    sh("farlane volume remove b");
    assert_eq!(NvmeQueue::admin(&house.port, HOST, &nqn("b"), 0).err(), Some(0x181));
    assert!(!Nvme::open(&house.port, &names[11]).is_read_only());
    assert!(!Nvme::open(&house.port, "a").is_read_only());
    assert_eq!(
        NvmeQueue::admin(&house.port, OTHER, &nqn("a"), 0).unwrap().0.identify(0, 1).unwrap()[99],
        1
    );
}

fn identifiers_outlast_a_restart() {
    let identifiers = |house: &House, name| {
        let mut admin = Nvme::open(&house.port, name).admin;
        [(1, 0, 4..24), (0, 1, 104..120), (3, 1, 24..40)]
            .map(|(what, id, at)| admin.identify(what, id).unwrap()[at].to_vec())
    };
    let mut house = House::with_disk("1M");
    let before = identifiers(&house, "disk");
    assert_eq!(
        native("disk").info().id,
        format!("{:032x}", u128::from_be_bytes(before[1][..].try_into().unwrap()))
    );
    sh("farlane volume clone disk twin");
    house.node.kill();
    let house = House::new("--export twin");
    assert_eq!(identifiers(&house, "disk"), before);
    assert!(identifiers(&house, "twin").iter().zip(&before).all(|(twin, own)| twin != own));
}

fn digests_hold_at_depth_128() {
    let house = House::with_disk("32M");
    let (mut host, mut model) = (Nvme::open(&house.port, "disk"), vec![0; 32 * MIB]);
    for (index, part) in model.chunks_mut(256 * KIB).enumerate() {
        let len = [512, 8192, 8704, 256 * KIB][index % 4];
        part[..len].copy_from_slice(&pattern(index as u64, len));
        host.send(Op::Write((index * 256 * KIB) as u64, part[..len].into()));
    }
    (0..128).for_each(|_| _ = host.receive().unwrap());
    for len in [512, 256 * KIB] {
        host.io.spoils_data = true;
        assert_eq!(host.run(Op::Write(0, vec![1; len])), Err(0x22));
    }
    (0..128).for_each(|index| host.send(Op::Read(index * 256 * KIB as u64, 256 * KIB)));
    let (mut found, mut expected): (Vec<_>, Vec<_>) =
        model.chunks(256 * KIB).map(|it| (host.receive().unwrap(), it.to_vec())).unzip();
    found.sort();
    expected.sort();
    assert!(found == expected && contents(&mut native("disk")) == model);
}

fn a_bad_command_gets_its_status() {
    let (house, before) = (House::with_disk("1M"), pattern(1, MIB));
    native("disk").write_at(0, &before).unwrap();
    let mut host = Nvme::open(&house.port, "disk");
    let with = |at: usize, byte| {
        let mut write = Command::blocks(1, 0, 512).giving(vec![0; 512]);
        write.bytes[at] = byte;
        write
    };
    for (command, status) in [
        (with(0, 0x7d), 0x01),
        (with(1, 0x41), 0x02),
        (with(4, 2), 0x0b),
        (with(48, 1), 0x0f),
        (with(33, 4), 0x0f),
        (with(0, 2), 0x11),
        (with(24, 8), 0x16),
        (with(47, 0x80), 0x80),
        (Command::blocks(2, 0, 512), 0x0f),
        (Command::new(9, 1, &[1, 4]).giving(vec![0; 16]), 0x0f),
        (Command::deallocate(&[(0, 4096), (MIB as u64, 512), (8192, 4096)]), 0x80),
    ] {
        assert_eq!(host.io.ask(command), Err(status));
    }
    assert_eq!(host.admin.identify(0, 2), Err(0x0b));
    assert_eq!(host.admin.ask(Command::new(6, 0, &[1]).wanting(512)), Err(0x0f));
    assert_eq!(host.admin.ask(Command::new(2, 0, &[0x70]).wanting(4)), Err(0x109));
    assert_eq!(host.admin.ask(Command::new(0x80, 1, &[])), Err(0x01));
    assert_eq!(NvmeQueue::new(&house.port).ask(with(0, 1)), Err(0x0c));
    assert!(contents(&mut native("disk")) == before);

    let ranges: Vec<_> = (0..256).map(|index| (index * 4096, 512)).collect();
    host.io.ask(Command::deallocate(&ranges)).unwrap();
    let after = contents(&mut native("disk"));
    assert!(
        after
            .chunks(4096)
            .zip(before.chunks(4096))
            .all(|(new, old)| new[..512] == [0; 512] && new[512..] == old[512..])
    );
}

fn a_bad_pdu_ends_the_connection_with_its_reason() {
    let house = House::with_disk("1M");
    let write = Command::blocks(1, 0, 64 * KIB).giving(vec![1; 64 * KIB]);
    for (case, status) in [1, 1, 3, 5, 1, 4, 4, 2, 2].into_iter().enumerate() {
        let Nvme { mut io, admin: _admin, .. } = Nvme::open(&house.port, "disk");
        io.submit(write.clone());
        let (ids, flush) =
            (io.next()[8..12].to_vec(), io.pdu(4, 0, &Command::new(0, 1, &[]).bytes, &[]));
        let mut data = |ids: &[u8], offset: u32, len: u32| {
            let place = [offset, len, 0].map(u32::to_le_bytes);
            io.pdu(6, 0, &[ids, place.as_flattened()].concat(), &vec![1; len as usize])
        };
        let bytes = match case {
            0 => [&[0x55], &flush[1..]].concat(),
            1 => [&flush[..2], &[24], &flush[3..]].concat(),
            2 => [&flush[..20], &[1], &flush[21..]].concat(),
            3 => io.pdu(4, 0, &write.bytes, &[1; 20_000]),
            4 => data(&[ids[0], ids[1], 9, 9], 0, 512),
            5 => data(&ids, 512, 512),
            6 => data(&ids, 0, 65 << 10),
            7 => [&[0, 0, 128, 0, 128][..], &[0; 123]].concat(),
            _ => io.pdu(4, 0, &write.bytes, &[]).repeat(128),
        };
        let _ = io.socket.write_all(&bytes);
        let last = std::iter::repeat_with(|| io.next()).find(|pdu| pdu[0] != 9).unwrap();
        assert_eq!((last[0], last[8]), (3, status), "case {case}");
        assert_ends(io.socket);
    }
    assert!(contents(&mut native("disk")) == [0; MIB]);
}

fn a_queue_joins_only_its_own_controller_and_ends_with_it() {
    let (house, disk) = (House::with_disk("1M"), nqn("disk"));
    let Nvme { mut admin, io, controller } = Nvme::open(&house.port, "disk");
    let join = |host, place| {
        let mut queue = NvmeQueue::new(&house.port);
        queue.connect(host, &disk, place, 0).map(|_| queue)
    };
    assert_eq!(join(OTHER, (controller, 2)).err(), Some(0x182));
    assert_eq!(join(HOST, (controller ^ 1, 2)).err(), Some(0x182));
    assert_eq!(join(HOST, (controller, 65)).err(), Some(0x182));
    assert_eq!(join(HOST, (controller, 1)).err(), Some(0x0c));
    join(HOST, (controller, 64)).unwrap().ask(Command::new(0, u32::MAX, &[])).unwrap();

    admin.configure(0).and_then(|_| admin.configure(1)).unwrap();
    assert_ends(io.socket);
    let io = join(HOST, (controller, 1)).unwrap();
    admin.ask(Command::new(9, 0, &[0x0f, 1000])).unwrap();
    admin.ask(Command::new(0x18, 0, &[])).unwrap();
    assert_ends(io.socket);
    house.node.logs("no keep-alive");
}

fn a_capsule_and_a_queue_have_their_limits() {
    let house = House::with_disk("1M");
    for (len, kind) in [(16 * KIB, RESPONSE), (16 * KIB + 512, TERMINATION)] {
        let Nvme { mut io, admin: _admin, .. } = Nvme::open(&house.port, "disk");
        let mut write = Command::blocks(1, 0, len).wanting(len);
        write.bytes[39] = 0x01;
        let capsule = io.pdu(4, 0, &write.bytes, &vec![1; len]);
        let _ = io.socket.write_all(&capsule);
        assert_eq!(io.next()[0], kind);
    }
    assert_eq!(contents(&mut native("disk")).iter().filter(|&&it| it == 1).count(), 16 * KIB);

    let (_admin, controller) = NvmeQueue::admin(&house.port, HOST, &nqn("disk"), 0).unwrap();
    for (entries, outcome) in [(129, Err(0x182)), (128, Ok(controller))] {
        let mut queue = NvmeQueue::new(&house.port);
        queue.entries = entries;
        assert_eq!(queue.connect(HOST, &nqn("disk"), (controller, 1), 0), outcome);
    }
}

fn a_host_is_told_that_its_volume_has_grown() {
    let house = House::with_disk("1M");
    let mut host = Nvme::open(&house.port, "disk");
    assert_eq!(number(&host.admin.identify(0, 1).unwrap()[..8]), 2048);
    host.admin.ask(Command::new(9, 0, &[0x0b, 1 << 8])).unwrap();
    host.admin.submit(Command::new(0x0c, 0, &[]));
    sh("farlane volume resize disk --size 2M");
    host.admin.complete().unwrap();
    assert_eq!(host.admin.result, 0x04_0002);
    assert_eq!(host.admin.ask(Command::new(2, u32::MAX, &[4]).wanting(4)).unwrap(), [1, 0, 0, 0]);
    assert_eq!(number(&host.admin.identify(0, 1).unwrap()[..8]), 4096);
    host.run(Op::Write(MIB as u64, vec![1; 512])).unwrap();

    // It is told even if a tool of its own has looked first.
    sh("farlane volume resize disk --size 3M");
    assert_eq!(number(&host.admin.identify(0, 1).unwrap()[..8]), 6144);
    host.admin.ask(Command::new(0x0c, 0, &[])).unwrap();
    assert_eq!(host.admin.result, 0x04_0002);
}

fn fua_and_shutdown_sync() {
    let (disk, house) = (Disk::new(MIB), House::new(&format!("--writable {}", Disk::PATH)));
    let mut host = Nvme::open(&house.port, "disk");
    host.io.ask(Command::new(1, 1, &[0, 0, 1 << 30]).giving(vec![1; 512])).unwrap();
    assert_eq!(disk.platter().syncs, 1);
    host.admin.configure(1 | 1 << 14).unwrap();
    host.admin.ask(Command::new(0x7f, 4, &[0, 0x1c])).unwrap();
    assert_eq!((host.admin.result, disk.platter().syncs), (9, 2));
}
