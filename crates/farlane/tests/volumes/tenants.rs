//! What a tenant may do with volumes, on every way. The node and the bridge may do everything.

use farlane::store::{ErrorKind, Medium, Memory, Node, Queue, Request, Volume};
use serde_json::json;

use crate::harness::*;

cases![way:
    a_reader_changes_nothing,
    a_tenant_has_only_its_own_volumes,
    anothers_memory_cannot_be_named,
    revoking_ends_a_queue,
];

/// A node with the volume `disk`, and a credential for each tenant and its flags.
fn rig(way: Way, tenants: &[&str]) -> Rig {
    sh("farlane auth new owner");
    for tenant in tenants {
        sh(&format!("farlane auth issue --auth owner {tenant}"));
    }
    let rig = Rig::guarded(way, "owner");
    rig.create("disk", MIB, Medium::File).write_at(0, &pattern(1, MIB)).unwrap();
    rig
}

fn a_reader_changes_nothing(way: Way) {
    let rig = rig(way, &["alice --volume '*' --read-only"]);
    let (address, memory) = (rig.address_for("alice", "disk"), Memory::new(MIB).unwrap());
    let mut queue = Queue::open(&address, &memory, &options()).unwrap();
    let mut node = Node::connect(&address, &options()).unwrap();
    assert!(queue.info().read_only && node.volumes().unwrap()[0].read_only);
    for request in
        [Request::write(0, 0..4096), Request::trim(0..4096), Request::write_zeroes(0..4096)]
    {
        assert_eq!(kind(perform(&mut queue, request)), ErrorKind::ReadOnly);
    }
    for refusal in [
        kind(queue.resize(0)),
        kind(node.resize("disk", 0, true)),
        kind(node.create("more", 512, Medium::Memory)),
        kind(node.remove("disk")),
        kind(Queue::draft(&address, 512, Medium::File, &memory, &options())),
    ] {
        assert_eq!(refusal, ErrorKind::ReadOnly);
    }
    perform(&mut queue, Request::read(0, 0..MIB)).unwrap();
    assert!(memory.to_vec(..).unwrap() == pattern(1, MIB));

    // The target does not count on the initiator's own checks.
    let mut raw = Raw::connect(&rig.address_for("alice", "")).configure("disk", 1, 1);
    for change in [
        json!({"request": "truncate", "size": 0}),
        json!({"request": "publish", "name": "disk", "replace": true}),
    ] {
        assert_eq!(raw.ask(change)["error"]["kind"], "read_only");
    }
    let mut raw = raw.start();
    for change in [
        request(WRITE, 0, 512, 0, &[]),
        request(WRITE, 0, 512, 0, &[1; 512]),
        request(TRIM, 0, 512, 0, &[]),
        request(WRITE_ZEROES, 0, 512, 0, &[]),
    ] {
        assert_eq!(raw.perform(&change), "read_only");
    }
    assert!(contents(&mut rig.open("disk")) == pattern(1, MIB));
}

fn a_tenant_has_only_its_own_volumes(way: Way) {
    let rig = rig(way, &["alice --volume 'alice-*'"]);
    let (own, memory) = (rig.address_for("alice", "alice-1"), Memory::new(MIB).unwrap());
    std::fs::write("image", pattern(2, MIB)).unwrap();
    sh(&format!("farlane cp image '{own}' && farlane cp '{own}' copy && cmp image copy"));

    let mut node = Node::connect(&own, &options()).unwrap();
    assert_eq!(node.volumes().unwrap().iter().map(|it| &*it.name).collect::<Vec<_>>(), ["alice-1"]);
    for name in ["disk", "missing"] {
        let address = rig.address_for("alice", name);
        let mut draft = Queue::draft(&own, 512, Medium::Memory, &memory, &options()).unwrap();
        for refusal in [
            kind(Volume::open(&address, &options())),
            kind(node.describe(name)),
            kind(node.remove(name)),
            kind(draft.publish(name, true)),
        ] {
            assert_eq!(refusal, ErrorKind::Refused);
        }
    }
    node.remove("alice-1").unwrap();
    if way.lane != "shm" || way.bridged {
        let bare = Volume::open(&rig.address_for("none", "disk"), &options());
        assert_says(bare.unwrap_err(), "a credential is missing");
    }
}

fn anothers_memory_cannot_be_named(way: Way) {
    let rig = rig(way, &["alice --volume disk", "bob --volume disk"]);
    let alice = Raw::connect(&rig.address_for("alice", "")).configure("disk", 1, 1).start();
    let mut bob = Raw::connect(&rig.address_for("bob", "")).configure("disk", 2, 1);
    assert_eq!(bob.offer(alice.region.descriptor())["error"]["kind"], "refused");
}

fn revoking_ends_a_queue(way: Way) {
    let rig = rig(way, &["alice --volume disk", "bob --volume disk"]);
    let [mut alice, mut bob] =
        ["alice", "bob"].map(|it| Volume::open(&rig.address_for(it, "disk"), &options()).unwrap());
    // Only the node's own file says so, and not the bridge's.
    sh("farlane auth revoke alice --auth owner.node");
    eventually("the queue was ended", || rig.admin().describe("disk").unwrap().queues == 1);
    assert_says(alice.read_at(0, &mut [0; 512]).unwrap_err(), "of tenant alice is revoked");
    bob.read_at(0, &mut [0; 512]).unwrap();
}
