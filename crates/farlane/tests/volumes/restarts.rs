//! What an initiator sees when its node dies, stops or stays away, on every way to it.

use std::time::Duration;

use farlane::store::{ErrorKind, Medium, Options, Request, Volume};

use crate::harness::*;

cases![way:
    a_queue_carries_on_across_kills,
    only_writes_that_may_be_lost_are_reported,
    another_volume_is_not_taken_for_the_same,
    requests_fail_while_the_node_stays_away,
];

fn a_queue_carries_on_across_kills(way: Way) {
    const LEN: usize = 16 * KIB;
    let mut rig = Rig::new(way, "");
    let (mut volume, mut queue) = (rig.create("disk", 64 * LEN, Medium::File), rig.queue("disk"));
    for round in 0..if emulated() || way.lane == "ofi" { 2 } else { 10 } {
        let (bytes, mut completions) = (pattern(round, 64 * LEN), Vec::new());
        queue.memory().write_at(0, &bytes).unwrap();
        for start in (0..bytes.len()).step_by(LEN) {
            queue
                .push(start as u64, Request::write(start as u64, start..start + LEN).through())
                .unwrap();
        }
        queue.submit();
        if round % 2 == 1 {
            queue.poll(&mut completions, None).unwrap();
        }
        rig.node.kill();
        let file = std::fs::read("share/farlane/volumes/disk.raw").unwrap();
        for start in completions.iter().map(|it| it.tag as usize) {
            assert!(file[start..][..LEN] == bytes[start..][..LEN]);
        }
        rig.start_node();
        completions.extend(drain(&mut queue));
        assert!(completions.len() == 64 && completions.iter().all(|it| it.result.is_ok()));
        assert!(contents(&mut volume) == bytes);
    }
    perform(&mut queue, Request::flush()).unwrap();
}

fn only_writes_that_may_be_lost_are_reported(way: Way) {
    let mut rig = Rig::new(way, "");
    let (mut careful, mut careless) = (rig.create("disk", MIB, Medium::File), rig.open("disk"));
    careful.write_at(0, &[1; 512]).unwrap();
    careful.flush().unwrap();
    careful.write_through_at(512, &[2; 512]).unwrap();
    careless.write_at(1024, &[3; 512]).unwrap();
    rig.node.kill();
    rig.start_node();
    careful.flush().unwrap();
    assert!(contents(&mut careful)[..1024] == [[1; 512], [2; 512]].concat());
    careless.write_at(2048, &[4; 512]).unwrap();
    assert_eq!(kind(careless.flush()), ErrorKind::WritesLost);
    careless.flush().unwrap();

    // A node that is asked to stop flushes first, and says so.
    careless.write_at(1024, &[5; 512]).unwrap();
    rig.node.stop();
    rig.start_node();
    careless.flush().unwrap();
    assert_eq!(contents(&mut careless)[1024], 5);
}

fn another_volume_is_not_taken_for_the_same(way: Way) {
    let mut rig = Rig::new(way, "");
    let (mut in_memory, mut in_file) =
        (rig.create("a", MIB, Medium::Memory), rig.create("b", MIB, Medium::File));
    rig.node.kill();
    rig.start_node();
    rig.admin().remove("b").unwrap();
    let mut other = rig.create("b", MIB, Medium::File);
    assert_eq!(kind(in_memory.write_at(0, &[1; 512])), ErrorKind::NotFound);
    assert_eq!(kind(in_file.write_at(0, &[1; 512])), ErrorKind::Replaced);
    assert!(contents(&mut other) == [0; MIB]);
}

fn requests_fail_while_the_node_stays_away(way: Way) {
    let mut rig = Rig::new(way, "");
    rig.create("disk", MIB, Medium::File).write_at(0, &[1; 512]).unwrap();
    let impatient: Options = options().reconnect_timeout(Duration::from_millis(50));
    let (mut volume, mut sector) =
        (Volume::open(&rig.address("disk"), &impatient).unwrap(), [0; 512]);
    rig.node.kill();
    assert_eq!(kind(volume.read_at(0, &mut sector)), ErrorKind::Unreachable);
    assert_eq!(kind(volume.write_at(0, &sector)), ErrorKind::Unreachable);
    rig.start_node();
    eventually("it came back", || volume.read_at(0, &mut sector).is_ok());
    assert_eq!(sector, [1; 512]);
}
