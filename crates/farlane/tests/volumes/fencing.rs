//! Volumes that honour tokens.

use std::time::Duration;

use farlane::lock::{self, Client};
use farlane::store::{ErrorKind, Medium, Memory, Queue, Request, Volume};
use rustix::process::Signal;

use crate::harness::*;

cases!(way:
    only_the_highest_token_changes_a_volume_even_after_a_crash,
    a_new_holder_reads_only_when_older_writes_have_landed,
    a_stopped_holder_finds_its_write_refused,
);

fn open(rig: &Rig, token: u64) -> Volume {
    Volume::open(&rig.address("disk"), &options().token(token)).unwrap()
}

fn only_the_highest_token_changes_a_volume_even_after_a_crash(way: Way) {
    let mut rig = Rig::new(way, "");
    let (mut plain, mut early) = (rig.create("disk", 4096, Medium::File), open(&rig, 9));
    plain.write_at(0, &[1; 512]).unwrap();
    rig.admin().fence("disk", "ledger").unwrap();
    assert_says(plain.write_at(0, &[2; 512]).unwrap_err(), "fenced by the lock \"ledger\"");
    assert_eq!(kind(early.write_at(0, &[2; 512])), ErrorKind::Fenced);

    let mut first = open(&rig, 5);
    first.write_through_at(0, &[5; 512]).unwrap();
    let mut second = open(&rig, 6);
    let mut stranger =
        Volume::open(&rig.address("disk"), &options().token(7).lock("other")).unwrap();
    rig.node.kill();
    rig.start_node();
    for stale in [&mut first, &mut stranger, &mut open(&rig, 4)] {
        let changes =
            [stale.write_at(0, &[4; 512]), stale.trim(0..512), stale.write_zeroes(0..512)];
        assert_eq!(changes.map(kind), [ErrorKind::Fenced; 3]);
        assert_eq!(contents(stale)[..512], [5; 512]);
    }
    second.write_at(0, &[6; 512]).unwrap();
    assert_eq!(rig.admin().describe("disk").unwrap().fence.unwrap().mark, 6);

    drop((plain, early, first, second, stranger));
    let mut admin = rig.admin();
    assert_eq!(
        [kind(admin.remove("disk")), kind(admin.resize("disk", 512, true))],
        [ErrorKind::Fenced; 2]
    );
    assert_says(admin.fence("disk", "other").unwrap_err(), "unfence it first");
    admin.unfence("disk").unwrap();
    rig.open("disk").write_at(0, &[0; 512]).unwrap();
}

fn a_new_holder_reads_only_when_older_writes_have_landed(way: Way) {
    let disk = Disk::new(MIB);
    let rig = Rig::new(way, &format!("--writable {}", Disk::PATH));
    rig.admin().fence("disk", "ledger").unwrap();
    let memory = Memory::new(512).unwrap();
    memory.write_at(0, &[1; 512]).unwrap();
    let mut old = Queue::open(&rig.address("disk"), &memory, &options().token(1)).unwrap();
    disk.platter().stalls = true;
    old.push(0, Request::write(0, 0..512)).unwrap();
    old.submit();
    eventually("the write reached the disk", || disk.platter().is_holding());
    std::thread::scope(|scope| {
        let newcomer = scope.spawn(|| open(&rig, 2));
        std::thread::sleep(Duration::from_millis(300));
        let has_waited = !newcomer.is_finished();
        disk.platter().release();
        assert!(has_waited);
        assert_eq!(contents(&mut newcomer.join().unwrap())[..512], [1; 512]);
    });
    assert!(drain(&mut old)[0].result.is_ok());
}

fn a_stopped_holder_finds_its_write_refused(way: Way) {
    let rig = Rig::new(way, "");
    drop(rig.create("disk", MIB, Medium::File));
    rig.admin().fence("disk", "disk").unwrap();
    let mut first =
        crate::bank::start_role("", &format!("holder far:///?lane=shm {}", rig.address("disk")));
    first.address();
    first.signal(Signal::STOP);

    let client = Client::connect("far:///", &lock::Options::new()).unwrap();
    let guard = client.acquire(lock::Request::exclusive("disk")).unwrap();
    let mut second = open(&rig, guard.token());
    assert_eq!(contents(&mut second), vec![1; MIB]);
    first.signal(Signal::CONT);
    assert_eq!(first.finish(0), [serde_json::json!({"is_held": false, "write": "fenced"})]);
    assert_eq!(contents(&mut second), vec![1; MIB]);
}
