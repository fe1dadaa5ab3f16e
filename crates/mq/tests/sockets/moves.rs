//! The move from ZMTP to a lane, and each reason to stay.

use std::process::Command;

use farlane_mq::{Happened, Key, Keypair, Kind, Lane, Options, Rep, Req, Security};

use crate::harness::*;

cases! {
    Once: peers_in_two_containers_move_if_they_share_the_directory, whatever_fails_they_stay_on_zmtp,
        a_libzmq_peer_stays, ofi_is_taken_on_request, verbs_is_taken_on_request, curve_never_moves_to_rdma,
        a_lane_that_is_misspelt_is_an_error;
}

roles!(echo, curve_echo);

const SECRET: Key = Key([7; 32]);

fn serve(endpoint: &str, security: Security) {
    let mut server: Rep = socket(|options| options.security = security);
    println!("{}", server.bind(endpoint).unwrap());
    while let Ok(request) = server.recv() {
        server.send(request).unwrap();
    }
}

fn echo(endpoint: &str) {
    serve(endpoint, Security::Null);
}

fn curve_echo(endpoint: &str) {
    serve(endpoint, Security::CurveServer(Keypair::from_secret(SECRET)));
}

/// What becomes of the move to such a server. Messages must get through either way.
fn outcome(server: &mut Command, configure: impl FnOnce(&mut Options)) -> Happened {
    let (mut server, mut client): (_, Req) = (Process::start(server), socket(configure));
    let mut monitor = client.monitor().unwrap();
    client.connect(&server.hear()).unwrap();
    let mut lanes = [8, 1 << 20, 100]
        .map(|len| {
            client.send(numbered(len, len)).unwrap();
            let reply = client.recv().unwrap();
            assert_eq!(number_of(&reply), len);
            reply.origin().unwrap().lane()
        })
        .to_vec();
    lanes.dedup();
    let what = opened(&mut monitor);
    assert_eq!(lanes, [if let Happened::Moved(lane) = what { Some(lane) } else { None }]);
    what
}

fn server_with(variable: &str, value: &str) -> Command {
    let mut command = Process::command("echo", "tcp://127.0.0.1:*");
    command.env(variable, value);
    command
}

fn stays_because(what: Happened, reason: &str) {
    assert!(matches!(&what, Happened::Stayed(given) if given.contains(reason)), "{what:?}");
}

fn peers_in_two_containers_move_if_they_share_the_directory(_: &Way) {
    let apart = ["--map-root-user", "--net", "--ipc", "--mount", "--pid", "--fork", "--kill-child"];
    if !Command::new("unshare").args(apart).arg("true").output().is_ok_and(|it| it.status.success())
    {
        skip("namespaces cannot be made here");
    }
    let place = tempfile::tempdir().unwrap();
    let inner = Process::command("echo", &format!("ipc://{}/socket", place.path().display()));
    let mut command = Command::new("unshare");
    command.args(apart).arg(inner.get_program()).args(inner.get_args());
    assert_eq!(outcome(&mut command, |_| {}), Happened::Moved(Lane::Shm));
    command.env("FARLANE_RUNTIME_DIR", place.path());
    stays_because(outcome(&mut command, |_| {}), "different runtime directories");
}

fn whatever_fails_they_stay_on_zmtp(_: &Way) {
    stays_because(
        outcome(&mut server_with("FARLANE_LANE", "tcp"), |_| {}),
        "turned off at the peer",
    );
    stays_because(
        outcome(&mut server_with("FARLANE_LANE", ""), |it| it.moves = false),
        "turned off here",
    );
    stays_because(
        outcome(&mut server_with("FARLANE_RUNTIME_DIR", "/dev/null/x"), |_| {}),
        "FARLANE_RUNTIME_DIR",
    );
    stays_because(
        outcome(&mut server_with("FARLANE_ALLOW", "no such user"), |_| {}),
        "FARLANE_ALLOW",
    );
    let mut no_device = server_with("FARLANE_LANE", "verbs");
    stays_because(outcome(no_device.env("FARLANE_DEVICE", "missing"), |_| {}), "");
}

fn a_libzmq_peer_stays(_: &Way) {
    let (mut server, mut client): (_, Req) =
        (End::libzmq(Kind::Rep, "rep", &Security::Null), socket(|_| {}));
    let mut monitor = client.monitor().unwrap();
    client.connect(&server.ask("bind tcp://127.0.0.1:*")).unwrap();
    stays_because(opened(&mut monitor), "not farlane");
}

fn takes(lane: Lane) {
    let listener =
        farlane_fabric::Domain::new().unwrap().listen(&format!("far://127.0.0.1:0?lane={lane}"));
    listener.map_err(skip).unwrap();
    assert_eq!(
        outcome(&mut server_with("FARLANE_LANE", lane.name()), |_| {}),
        Happened::Moved(lane)
    );
}

fn ofi_is_taken_on_request(_: &Way) {
    takes(Lane::Ofi);
}

fn verbs_is_taken_on_request(_: &Way) {
    takes(Lane::Verbs);
}

fn curve_never_moves_to_rdma(_: &Way) {
    let (keys, server) = (Keypair::generate(), Keypair::from_secret(SECRET).public);
    let mut command = Process::command("curve_echo", "tcp://127.0.0.1:*");
    let what = outcome(command.env("FARLANE_LANE", "ofi"), |it| {
        it.security = Security::CurveClient { keys, server }
    });
    stays_because(what, "would not encrypt");
}

fn a_lane_that_is_misspelt_is_an_error(_: &Way) {
    let output = server_with("FARLANE_LANE", "smh").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("is no lane"));
}
