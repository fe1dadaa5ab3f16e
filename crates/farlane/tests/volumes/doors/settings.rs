//! Opening doors, by flags and by a file.

use std::io::Read;
use std::net::{SocketAddrV4, TcpStream};
use std::os::unix::net::UnixStream;

use farlane::store::limits;
use rustix::net::{self, AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit, Signal, getrlimit};

use super::clients::{Client, HOST, Nbd, Nvme, NvmeQueue, Op, nqn};
use super::{House, assert_ends};
use crate::harness::*;

cases![
    a_door_that_would_be_unsafe_or_makes_no_sense_is_refused,
    a_socket_replaces_only_what_a_dead_node_left,
    a_file_opens_doors_and_a_reload_takes_an_export_back,
    another_user_is_refused,
    strangers_fill_neither_the_doors_nor_the_log,
    a_port_takes_so_many_strangers_and_leaves_room_for_this_host,
];

fn a_door_that_would_be_unsafe_or_makes_no_sense_is_refused() {
    for (flags, status, words) in [
        ("--nvme 127.0.0.1:0", 1, "?insecure"),
        ("--nbd 0.0.0.0:0", 1, "beyond loopback"),
        ("--nbd 10809", 2, "HOST:PORT"),
        ("--nbd nbd://localhost", 2, "HOST:PORT"),
        ("--nvme ./socket", 2, "HOST:PORT"),
        ("--vhost ./socket", 2, "VOLUME=PATH"),
        ("--export disk", 2, "--nbd or --nvme"),
        ("--nbd nbd.sock --insecure", 2, "concern a port"),
        ("--nbd nbd.sock --export a/b", 1, "a/b"),
        ("--nbd missing/nbd.sock", 1, "missing/nbd.sock"),
    ] {
        fails(&format!("farlane serve {flags}"), status, words);
    }
    for (text, words) in [
        ("\nnbd = 10809", "line 2"),
        ("export = [{volume = 'a', host = 'x'}]", "unknown field `host`"),
        ("export = [{volume = 'a', hosts = []}]", "lists no hosts"),
        ("export = [{volume = 'a', hosts = 'vm1'}]", "/etc/nvme/hostnqn"),
    ] {
        std::fs::write("node.toml", text).unwrap();
        fails("farlane serve --config node.toml", 1, words);
    }
    std::fs::write("node.toml", "auth = 'owner'").unwrap();
    fails("farlane serve --config node.toml --nvme 127.0.0.1:0 --insecure", 2, "every port");
    // The file's word is for its own ports.
    std::fs::write("node.toml", "insecure = true").unwrap();
    fails("farlane serve --config node.toml --nvme 127.0.0.1:0", 1, "?insecure");
    Running::start("farlane serve --json --nvme 127.0.0.1:0 --insecure").logs("--export");
}

fn a_socket_replaces_only_what_a_dead_node_left() {
    let mut house = House::new("");
    sh("echo precious >file");
    for path in ["nbd.sock", "file"] {
        fails(
            &format!("farlane serve --data other --listen 127.0.0.1:0 --nbd {path}"),
            1,
            "is taken",
        );
    }
    assert_eq!(sh("cat file"), "precious\n");
    house.node.kill();
    let _house = House::with_disk("1M");
    Nbd::open("disk").run(Op::Flush).unwrap();
}

fn a_file_opens_doors_and_a_reload_takes_an_export_back() {
    let write = |exports: &str| {
        let doors = "nbd = '../nbd.sock'\r\nnvme = ['127.0.0.1:0']\r\ninsecure = true\r\n";
        std::fs::write("etc/node.toml", format!("\u{feff}{doors}{exports}")).unwrap();
    };
    sh("mkdir etc");
    write(&format!(
        "export = ['kept', {{ volume = 'db', hosts = '{HOST}' }}, {{ volume = 'web', door = 'nbd' }}]"
    ));
    let mut node = Running::start("farlane serve --json --config etc/node.toml");
    let port = node.result()["doors"][1]["address"].as_str().unwrap().to_owned();
    sh("for name in kept db web; do farlane volume create $name --size 1M; done");
    let (mut kept, db) = (Nvme::open(&port, "kept"), Nvme::open(&port, "db"));
    assert!(NvmeQueue::admin(&port, HOST, &nqn("web"), 0).is_err());

    write("[[export]]\nvolume = 'kept'\n[[export]]\nvolume = 'db'\nread-only = true");
    node.signal(Signal::HUP);
    assert_ends(db.io.socket);
    assert!(Nvme::open(&port, "db").is_read_only() && Nbd::open("db").is_read_only());
    kept.run(Op::Write(0, vec![1; 512])).unwrap();
}

fn another_user_is_refused() {
    need("setpriv --reuid 12345 nbdinfo --version");
    let mut node =
        Running::start("farlane serve --json --nbd nbd.sock --nbd 127.0.0.1:0 --export disk");
    let port = node.result()["doors"][1]["address"].as_str().unwrap().to_owned();
    sh("chmod 755 . && farlane volume create disk --size 1M");
    for uri in ["'nbd+unix:///disk?socket=nbd.sock'".into(), format!("nbd://{port}/disk")] {
        sh(&format!("nbdinfo {uri}"));
        fails(&format!("setpriv --reuid 12345 nbdinfo {uri}"), 1, "");
    }
    assert_eq!(node.log().matches("FARLANE_ALLOW=12345").count(), 2);
}

fn allow_many_files() {
    let limit = Rlimit { current: Some(2048), ..getrlimit(Resource::Nofile) };
    rustix::process::setrlimit(Resource::Nofile, limit).unwrap();
}

fn a_port_takes_so_many_strangers_and_leaves_room_for_this_host() {
    allow_many_files();
    let mut node = Running::start(
        "farlane serve --json --nbd nbd.sock --nbd '127.0.0.1:0?insecure' --export disk",
    );
    let port: SocketAddrV4 =
        node.result()["doors"][1]["address"].as_str().unwrap().parse().unwrap();
    sh("farlane volume create disk --size 1M");
    let greeted = |host: usize| {
        let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        net::bind(&socket, &SocketAddrV4::new([127, 0, 0, 1 + host as u8].into(), 0)).unwrap();
        net::connect(&socket, &port).unwrap();
        let mut socket = TcpStream::from(socket);
        socket.read_exact(&mut [0]).ok().map(|()| socket)
    };
    let mut strangers: Vec<_> = (0..1000).map_while(|it| greeted(it % 3)).collect();
    assert_eq!(strangers.len(), limits::MAX_STRANGERS);

    strangers.clear();
    let most = limits::MAX_VISITORS - limits::LOCAL_VISITORS;
    let _local: Vec<_> = (1..most).map(|_| Nbd::open("disk")).collect();
    eventually("the last place is free", || {
        strangers.extend(greeted(0));
        !strangers.is_empty()
    });
    assert!(greeted(0).is_none());
    Nbd::open("disk").run(Op::Flush).unwrap();
}

fn strangers_fill_neither_the_doors_nor_the_log() {
    let house = House::with_disk("1M");
    let mut hosts: Vec<_> = (0..70).map(|_| Nvme::open(&house.port, "disk")).collect();
    let strangers: Vec<_> =
        (0..limits::MAX_STRANGERS_OF_HOST).map(|_| NvmeQueue::new(&house.port)).collect();
    (0..100).for_each(|_| assert_ends(TcpStream::connect(&house.port).unwrap()));
    assert!((1..=10).contains(&house.node.log().matches("in their handshake").count()));
    hosts[0].run(Op::Flush).unwrap();
    drop(strangers);

    allow_many_files();
    let local: Vec<_> =
        (2 * hosts.len()..limits::MAX_VISITORS - 64).map(|_| Nbd::open("disk")).collect();
    let is_greeted = |mut socket: &UnixStream| socket.read(&mut [0]).unwrap() == 1;
    let more: Vec<_> = (0..65)
        .map(|_| UnixStream::connect("nbd.sock").unwrap())
        .take_while(|it| is_greeted(it))
        .collect();
    assert_eq!(2 * hosts.len() + local.len() + more.len(), limits::MAX_VISITORS);
}
