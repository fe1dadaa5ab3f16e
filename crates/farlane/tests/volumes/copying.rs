//! `farlane cp` with volumes.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;

use farlane::store::Medium;

use crate::harness::*;

cases![
    it_works_with_no_configuration_on_a_file_system_image,
    lengths_are_exact_through_files_and_pipes,
    it_goes_between_nodes_and_from_regions,
    only_force_overwrites,
    a_given_file_is_overwritten_in_place,
    an_interrupted_copy_leaves_what_was_there,
    verify_finds_a_difference,
    memory_does_not_grow_with_the_size,
];

fn serve(flags: &str) -> Running {
    let mut node = Running::start(&format!("farlane serve --json {flags}"));
    node.address();
    node
}

fn it_works_with_no_configuration_on_a_file_system_image() {
    need(concat!(
        "truncate -s 1G disk.img && mkfs.ext4 -q -d ",
        env!("CARGO_MANIFEST_DIR"),
        " disk.img"
    ));
    // Either may start first.
    let mut node = Running::start("sh -c 'sleep 0.2; exec farlane serve >said'");
    sh(
        "farlane cp --timeout 60 disk.img far:///disk && farlane cp far:///disk copy.img && cmp disk.img copy.img",
    );
    sh("e2fsck -fn share/farlane/volumes/disk.raw");
    assert!(
        fs::metadata("copy.img").unwrap().blocks() <= fs::metadata("disk.img").unwrap().blocks()
    );
    node.stop();
    assert_says(sh("cat said"), "serving at far:///");
    assert_says(sh("cat said"), "farlane cp disk.img far:///disk");
    assert_eq!(sh("ls -A run"), "");
}

fn lengths_are_exact_through_files_and_pipes() {
    let _node = serve("--cache off");
    for (index, len) in [0, 1, 511, 512, 4097, 4 * MIB, 13 * MIB + 5].into_iter().enumerate() {
        // Zeros at either end, which must not be taken for nothing.
        let mut bytes = pattern(len as u64, len);
        bytes[if index % 2 == 0 { len / 3..len } else { 0..len / 2 }].fill(0);
        fs::write("source", &bytes).unwrap();
        for there in [
            "farlane cp -f --verify source far:///v",
            "cat source | farlane cp -f --verify - far:///v",
        ] {
            sh(there);
            assert!(fs::read("share/farlane/volumes/v.raw").unwrap() == bytes, "{len}: {there}");
            sh(
                "farlane cp --verify far:///v copy && cmp source copy && farlane cp far:///v - | cmp source -",
            );
        }
    }
    assert!(
        fs::metadata("share/farlane/volumes/v.raw").unwrap().blocks() * 512 < 5 << 20,
        "a pipe's zeros take space"
    );
    sh(
        "mkdir there && farlane cp source far:/// && farlane cp far:///source there && cmp source there/source",
    );
}

fn it_goes_between_nodes_and_from_regions() {
    fs::write("source", pattern(1, 9 * MIB + 1)).unwrap();
    let (_near, far) = (serve(""), Rig::new(Way { lane: "tcp", bridged: false }, "--data far"));
    let mut owner = Running::start("farlane share source --json --name region");
    owner.address();
    sh(&format!(
        "farlane cp --verify far:///region far:///a && farlane cp --verify far:///a '{}'",
        far.address("b")
    ));
    sh(
        "farlane cp -f far:///a far:///a && cmp source share/farlane/volumes/a.raw && cmp source far/volumes/b.raw",
    );
}

fn only_force_overwrites() {
    let rig = Rig::new(Way::SHM, "");
    let mut volume = rig.create("disk", MIB, Medium::Memory);
    volume.write_at(0, &[1; 512]).unwrap();
    fails("printf new | farlane cp - far:///disk", 1, "--force");
    fails("printf new | farlane cp --force - far:///disk", 1, "is open in");
    fails("farlane cp --force missing far:///disk", 1, "cannot read missing");
    fails("farlane cp --force . far:///disk", 1, "directory");
    fails("farlane cp --verify far:///disk -", 2, "--verify");
    fails("farlane cp far:///other copy --timeout 0", 1, "there is no volume \"other\"");
    assert_eq!(contents(&mut volume)[0], 1);
    drop(volume);
    sh("printf new | farlane cp --force - far:///disk");
    let mut volume = rig.open("disk");
    assert_eq!((contents(&mut volume), volume.info().medium), (b"new".to_vec(), Medium::Memory));
}

fn a_given_file_is_overwritten_in_place() {
    fs::write("given", pattern(2, 10 * MIB)).unwrap();
    sh("ln given same; truncate -s 5M source; printf end >>source");
    let node = serve("given");
    fails("farlane cp --force source far:///given", 1, "--writable");
    drop(node);
    let _node = serve("--writable given");
    fails("farlane cp source far:///given", 1, "--force");
    sh("farlane cp --force --verify source far:///given && cmp source same");
    sh(
        "head -c 9000001 /dev/urandom | tee source | farlane cp --force - far:///given && cmp source same",
    );
    sh(
        "head -c 5000 /dev/zero | tee source | farlane cp --force - far:///given && cmp source same",
    );
}

fn an_interrupted_copy_leaves_what_was_there() {
    let mut rig = Rig::new(Way::SHM, "--data data");
    sh("printf old | farlane cp - far:///disk");
    let is_as_it_was =
        || sh("ls -A data/volumes; farlane cp far:///disk -") == "disk.json\ndisk.raw\nold";
    for kills_the_node in [false, true] {
        let mut copy = Running::start("farlane cp --force - far:///disk");
        copy.child.stdin.as_mut().unwrap().write_all(&pattern(3, 20 * MIB)).unwrap();
        if kills_the_node {
            rig.node.kill();
            rig.start_node();
            copy.finish(1);
        } else {
            copy.kill();
        }
        eventually("the draft was removed", is_as_it_was);
    }
}

fn verify_finds_a_difference() {
    let _node = serve("--data data");
    let mut copy = Running::start("farlane cp --verify - far:///disk");
    copy.child.stdin.as_mut().unwrap().write_all(&pattern(4, 20 * MIB)).unwrap();
    sh("printf rot | dd of=$(echo data/volumes/.*.draft) conv=notrunc");
    copy.finish(1);
    assert_says(copy.log(), "differs");
    assert!(results("farlane volume list --json").is_empty());
}

fn memory_does_not_grow_with_the_size() {
    let node = serve("");
    let (mut copy, bytes) =
        (Running::start("farlane cp --json --verify - far:///disk"), pattern(5, 4 * KIB));
    let chunk = [&bytes[..], &[0; MIB - 4 * KIB]].concat();
    let [small, large] = [100, 900].map(|count| {
        (0..count).for_each(|_| copy.child.stdin.as_mut().unwrap().write_all(&chunk).unwrap());
        copy.memory("VmHWM:") + node.memory("VmHWM:")
    });
    assert!(large < small + 2 * KIB, "{small} KiB grew to {large}");
    assert_eq!(copy.finish(0)[0]["bytes"], 1000 * MIB);
}
