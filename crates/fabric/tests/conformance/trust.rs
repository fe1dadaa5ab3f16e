//! Who is admitted: other users, containers, and hosts. These take root.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use farlane_fabric::{Domain, Error, Lane, Options, Rights};

use crate::harness::*;

cases![
    containers_of_users_that_allow_each_other_get_shm,
    other_users_get_nothing,
    other_hosts_get_tcp_and_a_cut_cable_is_noticed,
];

fn open_the_runtime_directory_to_all() {
    need_root();
    let directory = farlane_fabric::runtime_directory().unwrap();
    fs::set_permissions(directory, fs::Permissions::from_mode(0o1777)).unwrap();
}

fn containers_of_users_that_allow_each_other_get_shm(test: &Test) {
    let owner = test.role(|_| {
        enter_container(1001);
        let domain = Domain::new().unwrap();
        let region = domain.allocate(5, Rights::REMOTE_WRITE).unwrap();
        let from = domain.publish(DIAL, &region).unwrap().wait().unwrap().from;
        assert_eq!((from.lane, from.peer.uid, from.peer.pid), (Lane::Shm, Some(1002), None));
        assert_eq!(contents(&region), b"hello");
    });
    let writer = test.role(|_| {
        enter_container(1002);
        let mut remote = Domain::new().unwrap().open(DIAL, PATIENCE).unwrap();
        assert!(remote.parts().1.as_ptr().is_some());
        remote.write_at(0, b"hello").unwrap();
        remote.notify(0).unwrap();
    });
    open_the_runtime_directory_to_all();
    let peers = [
        owner.spawn_with(&[("FARLANE_ALLOW", "1002")]),
        writer.spawn_with(&[("FARLANE_ALLOW", "@1001")]),
    ];
    peers.into_iter().for_each(Peer::finish);
}

fn other_users_get_nothing(test: &Test) {
    let stranger = test.role(|side| {
        let (uid, port) = (side.hear().parse().unwrap(), side.hear());
        become_user(uid);
        for address in [DIAL, &port, &format!("{port}?lane=tcp"), &format!("{port}?insecure")] {
            match Domain::new().unwrap().open(address, Duration::ZERO) {
                Err(Error::Refused(why)) => side.say(why),
                other => side.say(format_args!("{:?}", other.map(|remote| remote.lane()))),
            }
        }
    });
    let owner = test.role(|side| {
        let domain = Domain::new().unwrap();
        let region = domain.allocate(8, Rights::all()).unwrap();
        let publication = domain.publish(here(), &region).unwrap();
        side.say(publication.address());
        side.linger();
    });
    open_the_runtime_directory_to_all();
    let mut owner = owner.spawn_with(&[("FARLANE_ALLOW", "1001")]);
    let port = owner.hear();
    for (uid, allows, answers) in [
        (1002, "0", ["FARLANE_ALLOW=1002"; 3]),
        (1001, "", ["the client does not trust user 0"; 3]),
        (1001, "root", ["Ok(Shm)", "Ok(Shm)", "Ok(Tcp)"]),
    ] {
        let mut peer = stranger.spawn_with(&[("FARLANE_ALLOW", allows)]);
        peer.say(format_args!("{uid}\n{port}"));
        answers.into_iter().for_each(|answer| assert_says(peer.hear(), answer));
        // A client's `insecure` waives its own check and never the listener's.
        assert_eq!(peer.hear().starts_with("Ok"), uid == 1001);
        peer.finish();
    }
}

fn other_hosts_get_tcp_and_a_cut_cable_is_noticed(test: &Test) {
    let far = test.role(|side| {
        enter_network();
        side.say("apart");
        let address = side.hear();
        ip("address add 198.51.100.2/24 dev far");
        ip("link set far up");
        let (domain, guarded) = (Domain::new().unwrap(), address.replace("?insecure", ""));
        assert_says(refused!(domain.connect(&guarded, PATIENCE), Error::Refused(_)), "?insecure");
        let mut connection = domain.connect(&address, PATIENCE).unwrap();
        assert_eq!(connection.lane(), Lane::Tcp);
        connection.send(&pattern(1, MIB)).unwrap();
        side.linger();
    });
    need_root();
    if fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some()) {
        skip("both namespaces would see this host's RDMA device");
    }
    enter_network();
    let mut peer = far.spawn_with(&[("FARLANE_RUNTIME_DIR", "elsewhere")]);
    peer.expect("apart");
    ip(&format!("link add near type veth peer name far netns {}", peer.pid()));
    ip("address add 198.51.100.1/24 dev near");
    ip("link set near up");

    let (mut pump, options) = (Pump::new(test), Options::new().silence(Duration::from_secs(2)));
    peer.say(
        pump.poller.listen(&pump.domain, "far://198.51.100.1:0?insecure", &options).unwrap().1,
    );
    let id = pump.accept();
    assert_same(&pump.message(), &pattern(1, MIB));
    ip("link set near down");
    assert!(matches!(pump.closed(id), Error::PeerLost(_)));
}
