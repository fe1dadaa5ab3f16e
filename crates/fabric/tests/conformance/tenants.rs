//! What a credential admits and allows, on every lane.

use farlane_fabric::auth::{self, Access, Resource};
use farlane_fabric::{Block, Descriptor, Domain, Error, Op, Options, Rights};

use crate::harness::*;

cases![
    a_permit_names_what_may_be_opened,
    a_reader_changes_nothing,
    anothers_descriptor_is_of_no_use,
    a_relay_gets_the_keys_of_neither_tenant,
    each_refusal_has_its_own_words,
    revoking_ends_live_connections,
    a_bad_file_leaves_the_old_one_in_force,
];

fn listen_as(file: &str) -> String {
    format!("{}&auth={file}", here())
}

fn dial_as(file: &str) -> String {
    format!("{DIAL}?auth={file}")
}

fn a_permit_names_what_may_be_opened(test: &Test) {
    let tenants = test.role(|_| {
        let domain = Domain::new().unwrap();
        let why = refused!(domain.open(&dial_as("bob"), PATIENCE), Error::Refused(_));
        assert_says(why, "tenant bob has no permit");
        let mut remote = domain.open(&dial_as("alice"), PATIENCE).unwrap();
        test.check_lane(remote.info());
        let lane = remote.lane().name();
        assert_eq!(remote.info().encrypted, lane == "tcp");
        assert_eq!(remote.parts().1.as_ptr().is_some(), lane == "shm");
        remote.write_at(0, b"hello").unwrap();
        remote.notify(5).unwrap();
    });
    let mut authority = Authority::new("owner");
    authority.issue("alice", Resource::Region, "ca*", Access::Write);
    authority.issue("bob", Resource::Volume, "case", Access::Write);
    let domain = Domain::new().unwrap();
    let region = domain.allocate(5, Rights::REMOTE_WRITE).unwrap();
    let (mut publication, peer) =
        (domain.publish(&listen_as("owner"), &region).unwrap(), tenants.spawn());
    assert_eq!(publication.wait_timeout(PATIENCE).unwrap().from.peer.tenant(), Some("alice"));
    assert_eq!(contents(&region), b"hello");
    peer.finish();
}

fn a_reader_changes_nothing(test: &Test) {
    let reader = test.role(|_| {
        let domain = Domain::new().unwrap();
        let (mut remote, mut bytes) =
            (domain.open(&dial_as("alice"), PATIENCE).unwrap(), vec![0; MIB]);
        remote.read_at(0, &mut bytes).unwrap();
        assert_same(&bytes, &pattern(1, MIB));
        let (local, (connection, import)) =
            (domain.allocate(8, Rights::empty()).unwrap(), remote.parts());
        assert_eq!(import.as_ptr(), None);
        let blocks = [Block { local: 0, remote: 0, len: 8 }];
        for attempt in [
            connection.write(import, 0, &bytes),
            connection.run(Op::write_inline(&[1], import, 0)).map(drop).map_err(Error::from),
            connection
                .run(Op::write_blocks(local.local_key(), import, &blocks))
                .map(drop)
                .map_err(Error::from),
            connection.fetch_add(import, 0, 1).map(drop),
            connection.compare_swap(import, 0, 0, 1).map(drop),
            connection.notify(1),
        ] {
            assert_says(refused!(attempt, Error::Refused(_)), "read-only");
        }
        remote.read_at(0, &mut bytes).unwrap();
    });
    Authority::new("owner").issue("alice", Resource::Region, "case", Access::Read);
    let domain = Domain::new().unwrap();
    for region in both_routes(&domain, &pattern(1, MIB), Rights::all()) {
        let _publication = domain.publish(&listen_as("owner"), &region).unwrap();
        reader.spawn().finish();
        assert_same(&contents(&region), &pattern(1, MIB));
    }
}

fn anothers_descriptor_is_of_no_use(test: &Test) {
    let tenant = test.role(|side| {
        let mut end = test.connect_to(&dial_as(&side.hear()));
        for _ in 0..3 {
            let descriptor: Descriptor = side.hear().parse().unwrap();
            let import = end.connection.import(&descriptor);
            match import.and_then(|import| end.read(&import, 0, 5)) {
                Ok(bytes) => side.say(String::from_utf8(bytes).unwrap()),
                Err(error) => side.say(format_args!("{error:?}")),
            }
        }
    });
    let (mut authority, domain) = (Authority::new("owner"), Domain::new().unwrap());
    let domains = [domain.tenant("alice").unwrap(), domain.tenant("bob").unwrap(), domain.clone()];
    let regions: Vec<_> = (domains.iter().zip([b"alice", b"bob's", b"owner"]))
        .map(|(domain, bytes)| domain.register(bytes.to_vec(), Rights::REMOTE_READ).unwrap())
        .collect();
    let _listener = domain.listen(&listen_as("owner")).unwrap();
    for (name, answers) in [
        ("alice", ["alice", "WrongDomain", "WrongDomain"]),
        ("bob", ["WrongDomain", "bob's", "WrongDomain"]),
    ] {
        authority.issue(name, Resource::Region, "*", Access::Write);
        let mut peer = tenant.spawn();
        peer.say(name);
        for (region, answer) in regions.iter().zip(answers) {
            peer.say(region.descriptor());
            peer.expect(answer);
        }
        peer.finish();
    }
}

fn a_relay_gets_the_keys_of_neither_tenant(test: &Test) {
    let relay = test.role(|side| {
        let mut alice = farlane_fabric::Peer::default();
        alice.credentials.push(auth::Source::file("alice").read().unwrap().identity().clone());
        let options = Options::new().on_behalf_of(&alice);
        let mut connection =
            Domain::new().unwrap().connect_with(&dial_as("relay"), &options).unwrap();
        for _ in 0..2 {
            refused!(connection.import(&side.hear().parse().unwrap()), Error::WrongDomain);
        }
    });
    let (mut authority, domain) = (Authority::new("owner"), Domain::new().unwrap());
    let regions = ["alice", "relay"].map(|name| {
        authority.issue(name, Resource::Region, "*", Access::Write);
        domain.tenant(name).unwrap().allocate(8, Rights::REMOTE_READ).unwrap()
    });
    let (mut listener, mut peer) = (domain.listen(&listen_as("owner")).unwrap(), relay.spawn());
    let accepted = test.accept(&mut listener);
    assert_says(accepted.info().peer.to_string(), "tenant relay for alice");
    regions.iter().for_each(|region| peer.say(region.descriptor()));
    peer.finish();
}

fn each_refusal_has_its_own_words(test: &Test) {
    let client = test.role(|side| {
        loop {
            let address = side.hear();
            side.say(refused!(
                Domain::new().unwrap().connect(&address, PATIENCE),
                Error::Refused(_)
            ));
        }
    });
    let (mut authority, _other) = (Authority::new("owner"), Authority::new("other"));
    authority.issue("alice", Resource::Region, "*", Access::Write);
    authority.issue("server", Resource::Serve, "elsewhere", Access::Write);
    authority.revoke("alice");
    let (domain, mut peer) = (Domain::new().unwrap(), client.spawn());
    let mut refuses = |listen: &str, options: &str, words| {
        let listener = domain.listen(listen).unwrap();
        let (host, port) = listener.address().host().unwrap();
        peer.say(format_args!("far://{host}:{port}/case?{options}"));
        assert_says(peer.hear(), words);
    };
    refuses(&listen_as("owner"), "auth=none", "a credential is missing");
    refuses(&listen_as("owner"), "auth=other", "wrong credential");
    refuses(&listen_as("owner"), "auth=alice", "of tenant alice is revoked");
    refuses(&listen_as("owner"), "insecure", "plain text met TLS");
    refuses(&format!("{}&insecure", here()), "auth=owner", "TLS met plain text");
    // The client is as careful as the listener.
    let nameless = listen_as("server").replace(DIAL, "far:///");
    refuses(&nameless, "auth=owner", "may not serve \"case\"");
    authority.issue("node", Resource::Serve, "*", Access::Write);
    authority.revoke("node");
    refuses(&listen_as("node"), "auth=owner", "of tenant node is revoked");
    for unfit in ["alice", "server"] {
        assert_says(refused!(domain.listen(&listen_as(unfit)), Error::Refused(_)), "--serve");
    }
}

fn revoking_ends_live_connections(test: &Test) {
    let tenant = test.role(|side| {
        let mut end = test.connect_to(&dial_as(&side.hear()));
        end.connection.set_timeout(Some(PATIENCE));
        match end.connection.receive() {
            Ok(message) => side.say(str::from_utf8(&message).unwrap()),
            Err(error) => side.say(error),
        }
    });
    let (mut authority, mut pump) = (Authority::new("owner"), Pump::new(test));
    pump.poller.listen(&pump.domain, &listen_as("owner"), &Options::new()).unwrap();
    let [(mut alice, first), (mut bob, second)] = ["alice", "bob"].map(|name| {
        authority.issue(name, Resource::Region, "*", Access::Write);
        let mut peer = tenant.spawn();
        peer.say(name);
        (peer, pump.accept())
    });
    // The program is told nothing and does nothing.
    authority.revoke("alice");
    assert_says(alice.hear(), "revoked");
    assert_says(pump.closed(first).to_string(), "of tenant alice is revoked");
    pump.poller.send(second, b"still here").unwrap();
    bob.expect("still here");
}

fn a_bad_file_leaves_the_old_one_in_force(test: &Test) {
    let (mut authority, domain) = (Authority::new("owner"), Domain::new().unwrap());
    authority.issue("alice", Resource::Region, "*", Access::Write);
    let mut listener = domain.listen(&listen_as("owner")).unwrap();
    let good = std::fs::read_to_string("owner").unwrap();
    std::fs::write("owner", good.replace("\nkey ", "\nkey !")).unwrap();
    assert_says(refused!(auth::reload(), Error::Invalid(_)), "line 5: the key is damaged");
    let _end = test.connect_to(&dial_as("alice"));
    let mut accepted = test.accept(&mut listener);

    Authority::new("owner");
    auth::reload().unwrap();
    accepted.set_timeout(Some(PATIENCE));
    assert_says(refused!(accepted.receive(), Error::Refused(_)), "replaced");
}
