//! Files and devices in unusual surroundings.

use std::fs;
use std::os::unix::process::CommandExt;

use farlane::store::{ErrorKind, Medium, Memory, Queue, Request};

use crate::harness::*;
use crate::requests::check_against_a_model;

cases![
    files_work_where_io_uring_is_blocked,
    files_work_where_a_ring_cannot_be_entered,
    a_block_device_is_a_volume,
    a_full_disk_fails_that_request_alone,
    a_file_that_is_cut_short_gives_errors,
    memory_is_given_back,
];

fn files_work_where_io_uring_is_blocked() {
    files_work_without(libc::SYS_io_uring_setup);
}

fn files_work_where_a_ring_cannot_be_entered() {
    files_work_without(libc::SYS_io_uring_enter);
}

fn files_work_without(call: libc::c_long) {
    let mut command = shell("exec farlane serve --json --verbose --cache off");
    // SAFETY: the function makes two system calls and allocates nothing.
    unsafe { command.pre_exec(move || forbid([call; 2])) };
    let mut node = Running::spawn(command);
    node.address();
    node.logs("io_uring fails");
    for size in [2 << 20, (2 << 20) + 9] {
        let memory = Memory::new(8 * MIB).unwrap();
        check_against_a_model(
            &mut Queue::draft("far:///", size, Medium::File, &memory, &options()).unwrap(),
            size,
        );
    }
}

fn a_block_device_is_a_volume() {
    sh("truncate -s 3M small && truncate -s 3M large");
    for device in [Loop::over("small"), Loop::over("--sector-size 4096 large")] {
        let (rig, name) =
            (Rig::new(Way::SHM, &format!("--writable {}", device.path)), &device.path[5..]);
        assert_eq!(rig.admin().describe(name).unwrap().medium, Medium::Device);
        check_against_a_model(&mut rig.queue(name), 6);
        assert_eq!(kind(rig.admin().resize(name, 4 << 20, false)), ErrorKind::Invalid);
        fails(&format!("farlane serve --data other --writable {}", device.path), 1, "unmount it");

        // A hole must clear what was there, and what follows the copy's last sector must stay.
        let mut expected = contents(&mut rig.open(name));
        sh("rm -f image; truncate -s 1M image && printf end >>image");
        sh(&format!("farlane cp --force --verify image far:///{name}"));
        expected[..MIB + 512].fill(0);
        expected[MIB..][..3].copy_from_slice(b"end");
        assert!(contents(&mut rig.open(name)) == expected);
        fails(
            &format!("truncate -s 4M image; farlane cp --force image far:///{name}"),
            1,
            "more than the device's",
        );
    }
}

fn a_full_disk_fails_that_request_alone() {
    private_mounts();
    need("truncate -s 8M image && mkfs.ext4 -q -b 4096 -O ^has_journal image");
    for (what, cache) in
        [("-t tmpfs -o size=6m none", "on"), ("-o loop image", "on"), ("-o loop image", "off")]
    {
        let _mount = Mount::new(what, "small");
        let rig = Rig::new(Way::SHM, &format!("--data small/data --cache {cache}"));
        let (mut volume, bytes) = (rig.create("disk", 64 * MIB, Medium::File), pattern(7, MIB));
        let results: Vec<_> = (0..12).map(|index| volume.write_at(index << 20, &bytes)).collect();
        let fitted = results.iter().take_while(|result| result.is_ok()).count();
        assert!((2..8).contains(&fitted));
        assert!(results.into_iter().skip(fitted).all(|result| kind(result) == ErrorKind::NoSpace));

        volume.flush().unwrap();
        volume.write_through_at(0, &bytes).unwrap();
        assert!(contents(&mut volume)[..fitted * MIB] == bytes.repeat(fitted));
        fails("head -c 3M /dev/urandom | farlane cp - far:///new", 1, "make room");
        volume.trim(0..2 << 20).unwrap();
        volume.write_through_at(60 << 20, &bytes).unwrap();
        drop(volume);
        rig.admin().remove("disk").unwrap();
        assert_eq!(sh("ls -A small/data/volumes"), "");
    }
}

fn a_file_that_is_cut_short_gives_errors() {
    fs::write("given", pattern(8, MIB)).unwrap();
    let rig = Rig::new(Way::SHM, "given");
    let mut queue = rig.queue("given");
    sh("truncate -s 4096 given");
    assert_eq!(kind(perform(&mut queue, Request::read(0, 0..8192))), ErrorKind::Io);
    perform(&mut queue, Request::read(0, 0..4096)).unwrap();
    fails("farlane cp far:///given copy", 1, "cut the file short");
}

fn memory_is_given_back() {
    let rig = Rig::new(Way { lane: "tcp", bridged: false }, "--memory-limit 100M");
    let mut volume = rig.create("disk", 64 * MIB, Medium::Memory);
    let before = rig.node.memory("RssAnon:");
    volume.write_at(0, &pattern(9, 64 * MIB)).unwrap();
    assert!(rig.node.memory("RssAnon:") > before + 60 * KIB);
    volume.trim(0..64 << 20).unwrap();
    eventually("the volume and the staging were freed", || {
        rig.node.memory("RssAnon:") < before + 2 * KIB
    });

    assert_eq!(kind(rig.admin().create("more", 40 << 20, Medium::Memory)), ErrorKind::NoSpace);
    assert_eq!(kind(rig.admin().resize("disk", 101 << 20, false)), ErrorKind::NoSpace);
    drop(volume);
    rig.admin().remove("disk").unwrap();
    rig.admin().create("more", 100 << 20, Medium::Memory).unwrap();
}
