//! What is particular to the bridge: no copy, isolation, several targets, and deaths.

use std::ops::Range;
use std::time::Duration;

use farlane::store::{ErrorKind, Medium, Node, Request, Volume};
use rustix::process::Signal;

use crate::harness::*;

cases![
    on_tcp_payload_calls_point_into_the_initiators_mapping,
    on_shm_it_never_touches_the_pages,
    on_verbs_it_never_touches_the_pages,
    an_initiator_cannot_name_anothers_memory,
    volumes_are_found_among_several_targets,
    a_name_on_two_targets_stays_one_volume,
    a_hung_target_holds_up_no_other,
    each_death_is_reported_and_survived,
];

/// Writes and reads back blocks of several sizes, and gives how many bytes went each way.
fn exercise(queue: &mut farlane::store::Queue) -> usize {
    let mut total = 0;
    for (count, len) in [(1, 512), (1, 4096), (32, 4096), (3, MIB)] {
        let bytes = pattern(len as u64, count * len);
        for (request, before) in [
            (Request::write as fn(_, _) -> _, bytes.clone()),
            (Request::read, vec![0; bytes.len()]),
        ] {
            queue.memory().write_at(0, &before).unwrap();
            (0..count * len)
                .step_by(len)
                .for_each(|at| queue.push(0, request(at as u64, at..at + len)).unwrap());
            assert!(drain(queue).iter().all(|completion| completion.result.is_ok()));
        }
        assert!(queue.memory().to_vec(..bytes.len()).unwrap() == bytes);
        total += bytes.len();
    }
    total
}

/// The entry of the one region in a file of a process's mappings.
fn region_in(maps: &str) -> &str {
    let name = maps.find("farlane-region").expect("the region is mapped");
    &maps[maps[..name].rfind('\n').unwrap() + 1..]
}

fn on_tcp_payload_calls_point_into_the_initiators_mapping() {
    let mut rig = Rig::new(Way::bridge("tcp"), "");
    rig.admin().create("disk", 4 << 20, Medium::Memory).unwrap();
    let (mut queue, bridge) = (rig.queue("disk"), rig.bridge.as_mut().unwrap());
    let maps = bridge.proc_file("maps");
    let edges = region_in(&maps).split([' ', '-']).map(|it| u64::from_str_radix(it, 16).unwrap());
    let &[start, end] = &edges.take(2).collect::<Vec<_>>()[..] else { unreachable!() };

    let mut payload = 0;
    let traffic = trace(bridge, || payload = exercise(&mut queue) as u64);
    for moved in [traffic.sent, traffic.received] {
        let (inside, outside) = moved.into_iter().partition(|it| (start..end).contains(&it.start));
        let bytes =
            |ranges: Vec<Range<u64>>| ranges.iter().map(|it| it.end - it.start).sum::<u64>();
        assert_eq!(bytes(inside), payload);
        assert!(bytes(outside) < payload / 100);
    }
}

/// How many KiB of the initiator's memory the bridge's own page tables have been used for.
fn touched_by_the_bridge(lane: &'static str) -> usize {
    Way::bridge(lane).require();
    let rig = Rig::new(Way::bridge(lane), "--data data");
    rig.admin().create("disk", 4 << 20, Medium::Memory).unwrap();
    let (mut queue, bridge) = (rig.queue("disk"), rig.bridge.as_ref().unwrap());
    // A device has had the pages mapped, to pin them. Any use from now on marks them again.
    std::fs::write(format!("/proc/{}/clear_refs", bridge.child.id()), "1").unwrap();
    exercise(&mut queue);
    kibibytes(region_in(&bridge.proc_file("smaps")), "Referenced:")
}

fn on_shm_it_never_touches_the_pages() {
    assert_eq!(touched_by_the_bridge("shm"), 0);
    assert!(touched_by_the_bridge("tcp") >= 3 * KIB, "a touch would not show");
}

fn on_verbs_it_never_touches_the_pages() {
    assert_eq!(touched_by_the_bridge("verbs"), 0);
    assert!(touched_by_the_bridge("tcp") >= 3 * KIB, "a touch would not show");
}

fn an_initiator_cannot_name_anothers_memory() {
    for lane in ["shm", "tcp"] {
        let rig = Rig::new(Way::bridge(lane), "");
        let mut volume = rig.create("disk", MIB, Medium::Memory);
        let victim = rig.queue("disk");
        victim.memory().write_at(0, &vec![0x5e; 8 * MIB]).unwrap();
        let stolen = victim.memory().descriptor();

        // With the victim's own descriptor: through the bridge's setup, and then past it.
        let mut thief = Raw::connect(&rig.address("")).configure("disk", 1, 1);
        assert_eq!(thief.offer(stolen)["error"]["kind"], "refused");
        let mut thief = thief.start();
        for memory in [MIB as u64, 4 << 20, victim.memory().as_ptr().addr() as u64, u64::MAX - 511]
        {
            for operation in [READ, WRITE] {
                assert_eq!(thief.perform(&request(operation, 0, 512, memory, &[])), "out_of_range");
            }
        }
        assert_eq!(thief.perform(&request(WRITE, 0, MIB as u64, 0, &[])), "done");
        assert_eq!(thief.perform(&request(READ, 0, MIB as u64, 0, &[])), "done");
        for stage in ["stop", "destroy"] {
            thief.ask(serde_json::json!({"request": stage}));
        }
        assert_eq!(thief.configure("disk", 1, 2).offer(stolen)["error"]["kind"], "refused");

        assert!(contents(&mut volume) == [0; MIB]);
        assert!(victim.memory().to_vec(..).unwrap().iter().all(|&byte| byte == 0x5e));
    }
}

/// Two nodes with a volume each, which hold `a` and `b`.
fn two_targets(names: [&str; 2]) -> [Rig; 2] {
    let way = Way { lane: "tcp", bridged: false };
    let rigs = [Rig::new(way, "--data one"), Rig::new(way, "--data two")];
    for ((rig, name), byte) in rigs.iter().zip(names).zip(*b"ab") {
        rig.create(name, 512, Medium::File).write_through_at(0, &[byte; 512]).unwrap();
    }
    rigs
}

fn bridge_to(rigs: &[Rig; 2]) -> Running {
    let servers = rigs.each_ref().map(|rig| format!("--storage-server '{}'", rig.address("")));
    let line = "farlane store bridge --report json --command-channel-name bridge";
    let mut bridge = Running::start(&format!("{line} {}", servers.join(" ")));
    bridge.address();
    bridge
}

fn at(name: &str) -> String {
    format!("far:///{name}?via=bridge")
}

fn volumes_are_found_among_several_targets() {
    let mut rigs = two_targets(["a", "b"]);
    let _bridge = bridge_to(&rigs);
    let names =
        |node: &mut Node| node.volumes().unwrap().into_iter().map(|it| it.name).collect::<String>();

    let (mut node, mut volumes) = (
        Node::connect(&at(""), &options()).unwrap(),
        ["a", "b"].map(|it| Volume::open(&at(it), &options()).unwrap()),
    );
    assert_eq!(volumes.each_mut().map(|it| contents(it)[0]), *b"ab");
    assert_eq!(kind(Volume::open(&at("c"), &options())), ErrorKind::NotFound);
    assert_eq!(kind(node.create("b", 512, Medium::File)), ErrorKind::Exists);
    node.create("c", 512, Medium::File).unwrap();
    assert_eq!(
        [names(&mut node), names(&mut rigs[0].admin()), names(&mut rigs[1].admin())],
        ["abc", "ac", "b"]
    );

    // While a target is away, the other's volumes work and no name can be called free.
    rigs[0].node.kill();
    assert_eq!(contents(&mut Volume::open(&at("b"), &options()).unwrap())[0], b'b');
    assert_eq!(kind(node.create("a", 512, Medium::File)), ErrorKind::Unreachable);
    rigs[0].start_node();
    assert_eq!(contents(&mut volumes[0])[0], b'a');

    drop(volumes);
    sh(&format!("printf new | farlane cp --force - '{}'", at("b")));
    assert_eq!(rigs[1].admin().describe("b").unwrap().size, 3);
}

fn a_name_on_two_targets_stays_one_volume() {
    let mut rigs = two_targets(["twin", "twin"]);
    let (mut bridge, brief) = (bridge_to(&rigs), Duration::from_millis(50));
    let mut volume = Volume::open(&at("twin"), &options().reconnect_timeout(brief)).unwrap();
    rigs[0].node.kill();
    assert_eq!(kind(Volume::open(&at("twin"), &options().timeout(brief))), ErrorKind::Unreachable);

    // A new bridge knows nothing of the first target, but the initiator knows its volume.
    bridge.kill();
    let _bridge = bridge_to(&rigs);
    assert_eq!(kind(volume.write_at(0, &[0; 512])), ErrorKind::Unreachable);
    rigs[0].start_node();
    eventually("it came back", || volume.flush().is_ok());
    assert_eq!([contents(&mut volume)[0], contents(&mut rigs[1].open("twin"))[0]], *b"ab");
}

fn a_hung_target_holds_up_no_other() {
    let rigs = two_targets(["a", "b"]);
    let bridge = bridge_to(&rigs);
    rigs[0].node.signal(Signal::STOP);
    assert_eq!(contents(&mut Volume::open(&at("b"), &options()).unwrap())[0], b'b');
    assert_says(bridge.log(), "slow to answer");
    rigs[0].node.signal(Signal::CONT);
    assert_eq!(contents(&mut Volume::open(&at("a"), &options()).unwrap())[0], b'a');
}

fn each_death_is_reported_and_survived() {
    let mut rig = Rig::new(Way::bridge("tcp"), "");
    let validate = "farlane store initiator --report json --command-channel-name bridge --operation write --validate-writes --run-limit-operation-count 1000000000";
    let is_busy = |rig: &Rig| {
        let served = |it: &serde_json::Value| it["served"].as_u64() > Some(50);
        results(&format!("farlane stat --json {}", rig.bridge.as_ref().unwrap().child.id()))
            .iter()
            .any(served)
    };
    let mut initiator = Running::start(validate);
    eventually("it began", || is_busy(&rig));

    rig.node.kill();
    rig.bridge.as_ref().unwrap().logs("lost the target");
    initiator.logs("lost the target");
    eventually("the bridge let the memory go", || rig.bridge.as_ref().unwrap().holdings().1 == 0);
    rig.start_node();
    initiator.logs("is back");
    initiator.logs("may be lost");
    eventually("it resumed", || is_busy(&rig));

    rig.bridge.as_mut().unwrap().kill();
    rig.node.logs("lost the initiator");
    rig.start_bridge();
    eventually("it resumed", || is_busy(&rig));
    assert!(initiator.stop()[0]["verified"].as_u64() > Some(0));

    let mut initiator = Running::start(validate);
    eventually("another began", || is_busy(&rig));
    initiator.kill();
    rig.bridge.as_ref().unwrap().logs("lost the initiator");
    eventually("the node said so too", || {
        rig.node.log().matches("lost the initiator").count() == 2
    });
    eventually("the bridge let the memory go", || rig.bridge.as_ref().unwrap().holdings().1 == 0);
}
