//! What each request does, on every way to a node.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use farlane::store::limits::{MAX_DEPTH, MAX_EXTENTS, MAX_TRANSFER};
use farlane::store::{ErrorKind, Medium, Queue, Request};

use crate::harness::*;

cases![way:
    every_medium_matches_a_model,
    a_refused_request_changes_nothing,
    a_whole_queue_of_long_requests_completes,
    a_long_map_comes_in_parts,
    initiators_share_volumes_across_threads,
    a_disk_image_goes_there_and_back,
];

/// Rounds of random requests, of which those of one round do not overlap, beside a plain vector.
pub fn check_against_a_model(queue: &mut Queue, seed: u64) {
    const AT_ONCE: usize = 8;
    let (mut random, size) = (fastrand::Rng::with_seed(seed), queue.info().size as usize);
    let (mut model, stripe) = (vec![0; size], size.div_ceil(AT_ONCE).next_multiple_of(512));
    for _ in 0..if emulated() { 12 } else { 60 } {
        let mut expected = Vec::new();
        for slot in 0..AT_ONCE {
            let (first, last) = (slot * stripe, size.min((slot + 1) * stripe));
            let start = random.usize(first..last) / 512 * 512;
            let longest = [8, 32, 2048][random.usize(..3)];
            let range = start..last.min(start + 512 * random.usize(..=longest));
            let wide = range.start as u64..range.end as u64;
            // Direct I/O cannot use memory that is not aligned.
            let at = slot * MIB + [0, 512, 3][random.usize(..3)];
            let memory = at..at + range.len();
            let choice = random.usize(..10);
            let request = match choice {
                0..3 => Request::read(wide.start, memory.clone()),
                3..7 => {
                    random.fill(&mut model[range.clone()]);
                    queue.memory().write_at(at, &model[range.clone()]).unwrap();
                    Request::write(wide.start, memory.clone())
                }
                7 => Request::trim(wide),
                8 => Request::write_zeroes(wide),
                _ => Request::map(wide),
            };
            if matches!(choice, 7 | 8) {
                model[range.clone()].fill(0);
            }
            queue
                .push(slot as u64, if random.u8(..40) == 0 { request.through() } else { request })
                .unwrap();
            expected.push((range, (choice < 3).then_some(memory)));
        }
        for (completion, (range, read)) in drain(queue).into_iter().zip(expected) {
            completion.result.unwrap();
            if let Some(memory) = read {
                assert!(
                    queue.memory().to_vec(memory).unwrap() == model[range.clone()],
                    "{range:?}"
                );
            }
            if let Some(map) = completion.map {
                assert_eq!(map.end, range.end as u64);
                let is_hole =
                    |at: &usize| !map.data.iter().any(|data| data.contains(&(*at as u64)));
                assert!(
                    range
                        .step_by(512)
                        .filter(is_hole)
                        .all(|at| model[at..size.min(at + 512)].iter().all(|&it| it == 0))
                );
            }
        }
    }
    perform(queue, Request::flush()).unwrap();
    perform(queue, Request::read(0, 0..size)).unwrap();
    assert!(queue.memory().to_vec(..size).unwrap() == model);
}

fn every_medium_matches_a_model(way: Way) {
    let rig = Rig::new(way, "--cache off");
    // A file that ends within a sector is cached, whatever was asked for.
    for (name, size, medium) in [
        ("memory", 3 * MIB + 77, Medium::Memory),
        ("cached", 3 * MIB + 77, Medium::File),
        ("direct", 3 * MIB, Medium::File),
    ] {
        rig.admin().create(name, size as u64, medium).unwrap();
        check_against_a_model(&mut rig.queue(name), size as u64);
    }
}

fn a_refused_request_changes_nothing(way: Way) {
    const SIZE: u64 = 6 << 20;
    let bytes = pattern(1, SIZE as usize);
    fs::write("given", &bytes).unwrap();
    let rig = Rig::new(way, "given");
    let mut volume = rig.create("disk", bytes.len(), Medium::File);
    volume.write_at(0, &bytes).unwrap();
    let mut queue = rig.queue("disk");
    for (request, expected) in [
        (Request::write(SIZE - 512, 0..1024), ErrorKind::OutOfRange),
        (Request::write(u64::MAX - 511, 0..1024), ErrorKind::OutOfRange),
        (Request::read(SIZE, 0..512), ErrorKind::OutOfRange),
        (Request::trim(0..SIZE + 512), ErrorKind::OutOfRange),
        (Request::write_zeroes(512..u64::MAX), ErrorKind::OutOfRange),
        (Request::write(0, 8 * MIB - 512..8 * MIB + 512), ErrorKind::OutOfRange),
        (Request::write(1, 0..512), ErrorKind::Misaligned),
        (Request::write(0, 0..511), ErrorKind::Misaligned),
        (Request::trim(0..100), ErrorKind::Misaligned),
        (Request::write(0, 0..MAX_TRANSFER + 512), ErrorKind::TooLarge),
    ] {
        assert_eq!(kind(perform(&mut queue, request.clone())), expected, "{request:?}");
    }
    assert_eq!(kind(volume.write_at(512, &vec![0; bytes.len()])), ErrorKind::OutOfRange);
    assert_eq!(kind(volume.write_at(0, &vec![0; 5 * MIB + 1])), ErrorKind::Misaligned);
    assert_eq!(kind(volume.write_at(u64::MAX, &[0; 512])), ErrorKind::OutOfRange);
    assert!(contents(&mut volume) == bytes);

    let mut given = rig.queue("given");
    for request in [Request::write(0, 0..512), Request::trim(0..512), Request::write_zeroes(0..512)]
    {
        assert_eq!(kind(perform(&mut given, request)), ErrorKind::ReadOnly);
    }
    assert_eq!(kind(given.resize(0)), ErrorKind::ReadOnly);
    perform(&mut given, Request::flush()).unwrap();
    assert!(contents(&mut rig.open("given")) == bytes);
}

fn a_whole_queue_of_long_requests_completes(way: Way) {
    let rig = Rig::new(way, "");
    let mut volume = rig.create("disk", 8 * MIB, Medium::File);
    let (mut queue, bytes) = (rig.queue("disk"), pattern(2, 8 * MIB));
    queue.memory().write_at(0, &bytes).unwrap();
    // More than credit allows of those that ride in their messages, then more than can be staged.
    for (count, len) in [(MAX_DEPTH, 8 * KIB), (8, MAX_TRANSFER)] {
        for request in [Request::write, Request::read] {
            for start in (0..count).map(|index| index * len % bytes.len()) {
                queue.push(0, request(start as u64, start..start + len)).unwrap();
            }
            if count == MAX_DEPTH {
                assert_eq!(kind(queue.push(0, Request::flush())), ErrorKind::Full);
            }
            let completions = drain(&mut queue);
            assert!(completions.len() == count && completions.iter().all(|it| it.result.is_ok()));
            assert!(contents(&mut volume) == bytes && queue.memory().to_vec(..).unwrap() == bytes);
        }
    }
}

fn a_long_map_comes_in_parts(way: Way) {
    let (rig, count) = (Rig::new(way, "--memory-limit 3G"), MAX_EXTENTS as u64 + 3);
    for (name, medium) in [("memory", Medium::Memory), ("file", Medium::File)] {
        let (mut volume, mut queue) = (rig.create(name, 3 << 30, medium), rig.queue(name));
        assert_eq!(volume.map(0..3 << 30).unwrap().data, []);
        let written: Vec<_> = (0..count).map(|index| index * 16384..index * 16384 + 4096).collect();
        for ranges in written.chunks(MAX_DEPTH) {
            ranges.iter().for_each(|it| queue.push(0, Request::write(it.start, 0..4096)).unwrap());
            drain(&mut queue);
        }
        let first = volume.map(0..3 << 30).unwrap();
        let second = volume.map(first.end..3 << 30).unwrap();
        assert_eq!((first.data.len(), second.end), (MAX_EXTENTS, 3 << 30));
        assert_eq!([first.data, second.data].concat(), written);
        volume.trim(0..3 << 30).unwrap();
        assert_eq!(volume.map(0..3 << 30).unwrap().data, []);
    }
}

fn initiators_share_volumes_across_threads(way: Way) {
    let cpu = rustix::thread::sched_getcpu();
    let rig = Rig::new(way, &format!("--cpu {cpu} --cpu {cpu} --cpu {cpu}"));
    let mut volumes =
        [rig.create("0", 4 * MIB, Medium::Memory), rig.create("1", 4 * MIB, Medium::File)];
    let bytes = pattern(3, 4 * MIB);
    std::thread::scope(|scope| {
        for index in 0..4 {
            let (mut volume, bytes) = (rig.open(&(index % 2).to_string()), &bytes);
            // Two initiators write alternate runs of sectors, which share pages.
            scope.spawn(move || {
                for (run, part) in bytes.chunks(33 * 512).enumerate().skip(index / 2).step_by(2) {
                    volume.write_at(run as u64 * 33 * 512, part).unwrap();
                }
            });
        }
    });
    assert!(volumes.iter_mut().all(|volume| contents(volume) == bytes));
}

fn a_disk_image_goes_there_and_back(way: Way) {
    let image = fs::File::create("disk.img").unwrap();
    for (offset, len) in [(4096, 512), (9 * MIB - 100, 5 * MIB), (40 * MIB, 1001)] {
        image.write_all_at(&pattern(4, len), offset as u64).unwrap();
    }
    let rig = Rig::new(way, "");
    let (address, lane) = (rig.address("disk"), if way.bridged { "shm" } else { way.lane });
    for (from, to) in [("disk.img", &*address), (&address, "copy.img")] {
        let copied =
            &results(&format!("farlane cp --json --verify --timeout 60 '{from}' '{to}'"))[0];
        assert_eq!((&copied["lane"], &copied["bytes"]), (&lane.into(), &(40 * MIB + 1001).into()));
    }
    for copy in ["copy.img", "share/farlane/volumes/disk.raw"] {
        sh(&format!("cmp disk.img {copy}"));
        assert!(fs::metadata(copy).unwrap().blocks() * 512 < 6 << 20, "{copy} has no holes");
    }
}
