//! An address says where, and the lane is negotiated.

use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use farlane_fabric::{Connection, Domain, Error, Event, Lane, Options, Result, limits};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::*;

cases![
    neighbours_get_shm_by_any_address,
    another_runtime_directory_is_another_host,
    a_forced_lane_never_falls_back,
    a_name_has_one_owner,
    a_failed_accept_loses_no_peer,
    peers_that_came_and_went_are_bounded,
    long_names_in_long_directories,
    nothing_listens_beyond_loopback_unless_told,
    the_program_may_supply_the_channel,
];

fn connect(address: impl std::fmt::Display) -> Result<Connection> {
    Domain::new()?.connect(&address.to_string(), Duration::ZERO)
}

fn neighbours_get_shm_by_any_address(_: &Test) {
    let listener = Domain::new().unwrap().listen(here()).unwrap();
    let port = listener.address().host().unwrap().1;
    for address in [
        DIAL.into(),
        format!("far://127.0.0.1:{port}/case"),
        format!("far://localhost:{port}/case"),
    ] {
        assert_eq!(connect(address).unwrap().lane(), Lane::Shm);
    }
    let wrong = connect(format!("far://127.0.0.1:{port}/other"));
    assert_says(refused!(wrong, Error::Refused(_)), r#"has "case", not "other""#);
    match Domain::new().unwrap().listen("far://[::1]:0") {
        Ok(it) => {
            assert_eq!(connect(format!("{}?lane=tcp", it.address())).unwrap().lane(), Lane::Tcp)
        }
        Err(error) => skip(format!("no IPv6: {error}")),
    }
}

fn another_runtime_directory_is_another_host(test: &Test) {
    let stranger = test.role(|side| {
        let address = side.hear();
        let connection = connect(&address).unwrap();
        assert_ne!(connection.lane(), Lane::Shm);
        assert_says(connection.info().why_not_faster.as_ref().unwrap(), "runtime directory");
        refused!(connect(format!("{address}?lane=shm")), Error::NoLane { lane: Lane::Shm, .. });
        refused!(connect(DIAL), Error::Unreachable(_));
    });
    let listener = Domain::new().unwrap().listen(here()).unwrap();
    let mut peer = stranger.spawn_with(&[("FARLANE_RUNTIME_DIR", "elsewhere")]);
    peer.say(listener.address());
    peer.finish();
}

fn a_forced_lane_never_falls_back(_: &Test) {
    let domain = Domain::new().unwrap();
    assert_says(refused!(domain.listen("far:///a?lane=tcp"), Error::NoLane { .. }), "--listen");
    let _local = domain.listen("far:///a").unwrap();
    assert_says(refused!(connect("far:///a?lane=tcp"), Error::NoLane { .. }), "--listen");
    let _only = domain.listen("far:///b?lane=tcp&listen=127.0.0.1:0").unwrap();
    assert_eq!(connect("far:///b").unwrap().lane(), Lane::Tcp);
    assert_says(refused!(connect("far:///b?lane=shm"), Error::NoLane { .. }), "allows only tcp");
}

fn a_name_has_one_owner(_: &Test) {
    let domain = Domain::new().unwrap();
    let first = domain.listen(here()).unwrap();
    refused!(domain.listen(DIAL), Error::InUse(_));
    refused!(domain.listen(&first.address().to_string()), Error::InUse(_));
    drop(first);
    refused!(connect(DIAL), Error::Unreachable(_));
    domain.listen(DIAL).unwrap();
}

fn a_failed_accept_loses_no_peer(_: &Test) {
    let mut listener = Domain::new().unwrap().listen(DIAL).unwrap();
    let mut client = connect(DIAL).unwrap();
    client.flush().unwrap();
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
    assert_says(refused!(listener.accept(), Error::System { .. }), "ulimit -n");
    setrlimit(Resource::Nofile, limit).unwrap();
    listener.accept_timeout(Duration::ZERO).unwrap();
}

fn peers_that_came_and_went_are_bounded(_: &Test) {
    let mut listener = Domain::new().unwrap().listen(DIAL).unwrap();
    let visit = |time| Domain::new()?.connect(DIAL, time)?.send(b"kept");
    (0..limits::MAX_UNCOLLECTED).for_each(|_| visit(PATIENCE).unwrap());
    assert!((0..10).any(|_| visit(Duration::from_millis(1)).is_err()));
    (0..10).for_each(|_| assert_eq!(&*listener.accept().unwrap().receive().unwrap(), b"kept"));
    visit(PATIENCE).unwrap();
}

fn long_names_in_long_directories(test: &Test) {
    let both = test.role(|_| {
        let address = format!("far:///{}", "é".repeat(limits::MAX_NAME / 2));
        let _listener = Domain::new().unwrap().listen(&address).unwrap();
        assert_eq!(connect(&address).unwrap().lane(), Lane::Shm);
    });
    both.spawn_with(&[("FARLANE_RUNTIME_DIR", &"deep down/".repeat(20))]).finish();
}

fn nothing_listens_beyond_loopback_unless_told(_: &Test) {
    let domain = Domain::new().unwrap();
    assert_says(refused!(domain.listen("far://0.0.0.0:0"), Error::Refused(_)), "?insecure");
    assert_eq!(domain.listen(DIAL).unwrap().address().host(), None);

    let open = domain.listen("far://127.0.0.1:0?insecure").unwrap();
    let (host, port) = open.address().host().unwrap();
    assert_says(refused!(connect(format!("far://{host}:{port}")), Error::Refused(_)), "?insecure");
    connect(open.address()).unwrap();
    let behind = domain.listen("far://127.0.0.1:0?advertise=gateway:9").unwrap();
    assert_eq!(behind.address().host(), Some(("gateway", 9)));
}

fn the_program_may_supply_the_channel(test: &Test) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    let tcp = (TcpStream::connect(port.local_addr().unwrap()).unwrap(), port.accept().unwrap().0);
    let unix = UnixStream::pair().unwrap();
    let channels: [(OwnedFd, OwnedFd, _); 2] =
        [(unix.0.into(), unix.1.into(), true), (tcp.0.into(), tcp.1.into(), false)];
    for (near, far, is_local) in channels {
        let mut pump = Pump::new(test);
        let id = pump.poller.connect_over(&pump.domain, near, &Options::new()).unwrap();
        pump.poller.accept_over(&pump.domain, far, &Options::new()).unwrap();
        pump.find(|event| {
            matches!(event, Event::Connected { connection, info, .. }
                if *connection == id && (info.lane == Lane::Shm) == is_local)
        });
        pump.poller.send(id, b"over").unwrap();
        assert_eq!(&*pump.message(), b"over");
    }
}
