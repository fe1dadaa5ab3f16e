//! Power cuts, failed flushes and stalled disks, beneath the real file back end.

use std::fs;
use std::time::Duration;

use farlane::store::{ErrorKind, Medium, Memory, Queue, Request};

use crate::harness::*;

cases![
    power_cuts_under_a_cached_file,
    power_cuts_under_a_direct_file,
    power_cuts_under_a_device,
    a_failed_flush_stands,
    a_file_that_has_lost_its_name_is_not_called_durable,
    a_slow_change_holds_up_no_draft,
    flushes_share_a_sync_and_hold_up_nothing_else,
    a_new_connection_waits_for_the_writes_of_the_old,
];

const SECTORS: usize = 2048;

/// What a power cut left, and for each sector the last version that was promised and written.
struct Cut {
    image: Vec<u8>,
    promised: Vec<u8>,
    written: Vec<u8>,
}

/// Writes ever newer versions of random sectors, and notes what a cut would leave at many instants.
fn cut_while_writing(disk: &Disk, queue: &mut Queue) -> Vec<Cut> {
    let (mut random, mut cuts) = (fastrand::Rng::with_seed(5), Vec::new());
    let (mut promised, mut written) = (vec![0; SECTORS], vec![0; SECTORS]);
    for version in 1..=24 {
        queue.memory().write_at(0, &[version; 64 * 512]).unwrap();
        let mut through = Vec::new();
        for stripe in (0..SECTORS).step_by(256) {
            let (first, count) = (stripe + random.usize(..192), random.usize(1..64));
            let request = Request::write(first as u64 * 512, 0..count * 512);
            written[first..][..count].fill(version);
            let is_through = version % 6 == 3 && random.bool();
            through.extend(is_through.then_some(first..first + count));
            queue.push(0, if is_through { request.through() } else { request }).unwrap();
        }
        queue.submit();
        let mut cut = |promised: &Vec<u8>| {
            let image = disk.platter().after_power_cut(&mut random);
            cuts.push(Cut { image, promised: promised.clone(), written: written.clone() });
        };
        if version % 8 == 1 {
            cut(&promised);
        }
        assert!(drain(queue).iter().all(|completion| completion.result.is_ok()));
        through.into_iter().for_each(|sectors| promised[sectors].fill(version));
        if version % 6 == 0 {
            perform(queue, Request::flush()).unwrap();
            promised.clone_from(&written);
        }
        if version % 3 == 0 || version % 12 == 5 {
            cut(&promised);
        }
    }
    cuts
}

/// Checks each cut, given how to read the volume from its image.
fn check_cuts(cuts: Vec<Cut>, recover: impl Fn(Vec<u8>) -> Vec<u8>) {
    let mut lost = 0;
    for Cut { image, promised, written } in cuts {
        for (index, sector) in recover(image).chunks(512).take(SECTORS).enumerate() {
            assert!(sector.iter().all(|&byte| byte == sector[0]), "sector {index} is torn");
            assert!(
                (promised[index]..=written[index]).contains(&sector[0]),
                "sector {index} is lost"
            );
            lost += usize::from(sector[0] < written[index]);
        }
    }
    assert!(lost > 0, "the cuts dropped nothing, so they prove nothing");
}

fn power_cuts_under_a_file(is_direct: bool) {
    let disk = Disk::new(16 * MIB);
    need(&format!("mkfs.ext4 -q -F -b 4096 -E nodiscard {}", Disk::PATH));
    let (cuts, id) = {
        let _mount = Mount::new(&format!("-o loop {}", Disk::PATH), "before");
        let rig = Rig::new(
            Way::SHM,
            &format!("--data before/data --cache {}", if is_direct { "off" } else { "on" }),
        );
        let info = rig.admin().create("disk", SECTORS as u64 * 512, Medium::File).unwrap();
        if info.direct != is_direct {
            skip("this kernel does not say whether a file takes direct I/O");
        }
        (cut_while_writing(&disk, &mut rig.queue("disk")), info.id)
    };
    check_cuts(cuts, |image| {
        fs::write("image", image).unwrap();
        let _mount = Mount::new("-o loop image", "after");
        let rig = Rig::new(Way::SHM, "--data after/data");
        let mut volume = rig.open("disk");
        assert_eq!((&volume.info().id, volume.info().size), (&id, SECTORS as u64 * 512));
        contents(&mut volume)
    });
}

fn power_cuts_under_a_cached_file() {
    power_cuts_under_a_file(false);
}

fn power_cuts_under_a_direct_file() {
    power_cuts_under_a_file(true);
}

fn power_cuts_under_a_device() {
    let disk = Disk::new(SECTORS * 512);
    let device = Loop::over(Disk::PATH);
    let rig = Rig::new(Way::SHM, &format!("--writable {}", device.path));
    let cuts = cut_while_writing(&disk, &mut rig.queue(device.path.trim_start_matches("/dev/")));
    check_cuts(cuts, std::convert::identity);
}

fn a_failed_flush_stands() {
    let disk = Disk::new(MIB);
    let mut rig = Rig::new(Way::SHM, &format!("--writable {}", Disk::PATH));
    let (mut volume, mut other) = (rig.open("disk"), rig.open("disk"));
    volume.write_at(0, &[1; 512]).unwrap();
    disk.platter().fails_syncs = true;
    assert_eq!(kind(other.flush()), ErrorKind::FlushFailed);

    // As Linux does, the disk has dropped the write and would now say that all is well.
    disk.platter().fails_syncs = false;
    assert_eq!(kind(volume.flush()), ErrorKind::FlushFailed);
    assert_eq!(kind(volume.write_through_at(0, &[2; 512])), ErrorKind::FlushFailed);
    assert_eq!(kind(rig.open("disk").flush()), ErrorKind::FlushFailed);
    assert_says(sh("farlane volume list"), "failed a flush");
    rig.create("sound", MIB, Medium::File).flush().unwrap();

    rig.node.signal(rustix::process::Signal::TERM);
    rig.node.finish(1);
    rig.start_node();
    assert_eq!(kind(volume.flush()), ErrorKind::WritesLost);
    volume.write_through_at(0, &[3; 512]).unwrap();
}

fn a_file_that_has_lost_its_name_is_not_called_durable() {
    sh("truncate -s 4096 given other");
    let rig = Rig::new(Way::SHM, "--data data --writable given");
    let mut volume = rig.open("given");
    fails("farlane cp far:///given given", 1, "a node is serving it");
    volume.write_through_at(0, &[1; 512]).unwrap();
    assert_eq!(fs::read("given").unwrap()[0], 1);
    sh("mv other given");
    assert_eq!(kind(volume.flush()), ErrorKind::FlushFailed);

    // A removal that fails after the bytes are gone leaves no volume to write to.
    drop(rig.create("own", MIB, Medium::File));
    sh("rm data/volumes/own.json && mkdir data/volumes/own.json");
    assert_eq!(kind(rig.admin().remove("own")), ErrorKind::Io);
    assert_eq!(kind(rig.admin().describe("own")), ErrorKind::NotFound);
}

fn a_slow_change_holds_up_no_draft() {
    let disk = Disk::new(MIB);
    let rig = Rig::new(Way::SHM, &format!("--writable {}", Disk::PATH));
    disk.platter().stalls = true;
    std::thread::scope(|scope| {
        let resize = scope.spawn(|| rig.admin().resize("disk", MIB as u64, false));
        eventually("its sync began", || disk.platter().is_holding() || resize.is_finished());
        let memory = Memory::new(MIB).unwrap();
        let draft = Queue::draft("far:///", 512, Medium::File, &memory, &options());
        let grown = draft.and_then(|mut draft| draft.resize(1024));
        let was_held = !resize.is_finished();
        disk.platter().release();
        assert!(grown.is_ok() && was_held, "{grown:?}, {:?}", resize.join());
    });
}

fn flushes_share_a_sync_and_hold_up_nothing_else() {
    let disk = Disk::new(MIB);
    let cpu = rustix::thread::sched_getcpu();
    let rig = Rig::new(Way::SHM, &format!("--cpu {cpu} --writable {}", Disk::PATH));
    let mut queues: Vec<_> = (0..4).map(|_| rig.queue("disk")).collect();
    disk.platter().stalls = true;
    queues[0].push(0, Request::flush()).unwrap();
    queues[0].submit();
    eventually("the first sync began", || disk.platter().is_holding());

    for queue in &mut queues {
        (0..25).for_each(|_| queue.push(0, Request::flush()).unwrap());
        // This is answered by the volume's threads too, and after the flushes have come to them.
        queue.push(1, Request::trim(0..0)).unwrap();
        let mut early = Vec::new();
        queue.poll(&mut early, None).unwrap();
        assert!(early.len() == 1 && early[0].tag == 1, "a flush was answered before its sync");
    }
    rig.create("other", MIB, Medium::File).write_through_at(0, &[1; 512]).unwrap();
    disk.platter().release();
    assert!(queues.iter_mut().flat_map(drain).all(|completion| completion.result.is_ok()));
    let syncs = disk.platter().syncs;
    assert!((2..=5).contains(&syncs), "101 flushes took {syncs} syncs");
}

fn a_new_connection_waits_for_the_writes_of_the_old() {
    let disk = Disk::new(MIB);
    let mut rig = Rig::new(Way::bridge("shm"), &format!("--writable {}", Disk::PATH));
    let (mut queue, mut completions) = (rig.queue("disk"), Vec::new());
    disk.platter().stalls = true;
    queue.push(0, Request::write(0, 0..512)).unwrap();
    queue.submit();
    eventually("the write reached the disk", || disk.platter().is_holding());
    rig.bridge.as_mut().unwrap().kill();
    rig.start_bridge();

    // Not even what touches no disk may begin, for this initiator or for one that is new.
    queue.push(1, Request::trim(0..0)).unwrap();
    std::thread::scope(|scope| {
        let newcomer = scope.spawn(|| rig.open("disk"));
        queue.poll(&mut completions, Some(Duration::from_millis(500))).unwrap();
        let has_waited = completions.is_empty() && !newcomer.is_finished();
        disk.platter().release();
        assert!(has_waited);
    });
    assert!(drain(&mut queue).iter().filter(|completion| completion.result.is_ok()).count() == 2);
}
