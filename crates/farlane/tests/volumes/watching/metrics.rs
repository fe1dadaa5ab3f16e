//! `farlane serve --metrics`

use std::io::{Read, Write};
use std::net::TcpStream;

use super::{node, open};
use crate::harness::*;

cases![
    counts_outlast_their_clients_and_name_nobody,
    promtool_takes_every_metric_and_any_name,
    a_node_with_no_locks_is_unhealthy,
    so_is_one_that_is_cut_off_from_etcd,
    clients_that_misbehave_keep_nobody_out,
    a_port_beyond_loopback_must_say_insecure,
];

fn watched(flags: &str) -> (Running, String) {
    let (node, serving) = node(flags);
    (node, serving["metrics"].as_str().unwrap().into())
}

/// The status and the body.
fn ask(port: &str, request: &[u8]) -> (u16, String) {
    let (mut socket, mut text) = (TcpStream::connect(port).unwrap(), String::new());
    socket.write_all(request).unwrap();
    socket.read_to_string(&mut text).unwrap();
    (text[9..12].parse().unwrap(), text.split_once("\r\n\r\n").unwrap().1.into())
}

fn get(port: &str, path: &str) -> (u16, String) {
    ask(port, format!("GET {path} HTTP/1.1\r\nHost: {port}\r\n\r\n").as_bytes())
}

/// Gives the first page that has all these lines.
#[track_caller]
fn await_lines(port: &str, lines: &[&str]) -> String {
    let mut page = String::new();
    eventually(&format!("the metrics have {lines:?}"), || {
        page = get(port, "/metrics").1;
        lines.iter().all(|line| page.lines().any(|it| it == *line))
    });
    page
}

fn counts_outlast_their_clients_and_name_nobody() {
    sh(
        "farlane auth new owner && farlane auth issue --auth owner alice --volume 'secret*' --lock 'secret*'",
    );
    let (_node, serving) = node("--auth owner --listen 127.0.0.1:0 --metrics 127.0.0.1:0");
    let [port, address] = ["metrics", "address"].map(|key| serving[key].as_str().unwrap());
    sh("farlane volume create secret --size 1M --auth owner");
    sh(&format!("farlane lock secret-lock --node {address} --auth alice.credential -- true"));
    for _ in 0..3 {
        let address =
            format!("{}/secret?lane=tcp&auth=alice.credential", address.trim_end_matches('/'));
        open(&address).write_at(0, &[1; 4096]).unwrap();
    }
    let page = await_lines(
        port,
        &[
            r#"farlane_client_requests_total{lane="tcp",operation="write"} 3"#,
            r#"farlane_client_written_bytes_total{lane="tcp"} 12288"#,
            r#"farlane_client_request_seconds_bucket{lane="tcp",le="+Inf"} 3"#,
            r#"farlane_clients{lane="tcp"} 0"#,
            r#"farlane_connections{lane="tcp"} 0"#,
            "farlane_lock_requests_total 1",
            "farlane_volumes 1",
            "farlane_healthy 1",
        ],
    );
    assert!(["secret", "alice", "127.0.0.1"].iter().all(|name| !page.contains(name)), "{page}");
    assert_eq!(get(port, "/health"), (200, "ok\n".into()));
}

fn promtool_takes_every_metric_and_any_name() {
    need("promtool --version");
    std::fs::write("node.toml", r#"metrics = "localhost:0?names""#).unwrap();
    let (_node, port) = watched("--config node.toml");
    let mut admin = farlane::store::Node::connect("far:///", &options()).unwrap();
    let mut create = |name: &str| admin.create(name, 4096, farlane::store::Medium::Memory).unwrap();
    create(r#"a"} 1 \ é"#);
    create("plain");
    (0..300).for_each(|number| _ = create(&number.to_string()));
    open("far:///plain").read_at(0, &mut [0; 512]).unwrap();
    let page = await_lines(
        &port,
        &[
            r#"farlane_volume_read_bytes_total{volume="a\"} 1 \\ é"} 0"#,
            r#"farlane_volume_read_bytes_total{volume="plain"} 512"#,
            "farlane_volumes 302",
        ],
    );
    assert_eq!(page.matches("farlane_volume_read_bytes_total{").count(), 256);
    for family in ["connection", "poller", "client", "volume", "lock"] {
        assert_says(&page, &format!("# TYPE farlane_{family}_"));
    }
    std::fs::write("page", page).unwrap();
    assert_eq!(sh("promtool check metrics <page 2>&1"), "");
}

fn a_node_with_no_locks_is_unhealthy() {
    sh("mkdir data && touch data/locks");
    let (_node, port) = watched("--data data --metrics 127.0.0.1:0");
    assert_eq!(get(&port, "/health"), (503, "no locks are served; see the log\n".into()));
    await_lines(&port, &["farlane_healthy 0"]);
}

fn so_is_one_that_is_cut_off_from_etcd() {
    let mut etcd = crate::cluster::Etcd::on_loopback(1, "http", "");
    let flags = format!("--metrics 127.0.0.1:0 --listen 127.0.0.1:0 --cluster {}", etcd.url());
    let (_node, port) = watched(&flags);
    eventually("it was healthy", || get(&port, "/health").0 == 200);
    etcd.members[0] = None;
    eventually(
        "it said why not",
        || matches!(get(&port, "/health"), (503, why) if why.contains("etcd")),
    );
    etcd.restart(0);
    eventually("it was healthy again", || get(&port, "/health").0 == 200);
}

fn clients_that_misbehave_keep_nobody_out() {
    let (mut node, port) = watched("--metrics 127.0.0.1:0");
    let padded = |len: usize| format!("{:a<1$}\n\n", "GET /health HTTP/1.1\nPadding: ", len - 2);
    for (request, status) in [
        (&b"GET /nothing HTTP/1.1\r\n\r\n"[..], 404),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi", 405),
        (b"\xff\xfe\0\n\n", 400),
        (b"\n\n", 400),
        (b"GET /healthz?verbose HTTP/1.0\n\n", 200),
        (padded(8 * KIB).as_bytes(), 200),
        (padded(8 * KIB + 1).as_bytes(), 431),
        (&[b'a'; 100 * KIB], 431),
    ] {
        assert_eq!(ask(&port, request).0, status, "{:.40}", request.escape_ascii().to_string());
    }
    assert_eq!(ask(&port, b"HEAD /metrics HTTP/1.1\r\n\r\n"), (200, String::new()));

    let before = node.holdings().0;
    let mut silent: Vec<_> = (0..120).map(|_| TcpStream::connect(&port).unwrap()).collect();
    assert_eq!(get(&port, "/health").0, 200);
    assert!(node.holdings().0 <= before + 65);
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
    node.stop();
}

fn a_port_beyond_loopback_must_say_insecure() {
    fails("farlane serve --metrics 9460", 2, "write HOST:PORT");
    fails("farlane serve --metrics '127.0.0.1:0?tls'", 2, "there are insecure and names");
    let (_node, port) = watched("--metrics 127.0.0.1:0");
    let second = "farlane serve --data second --listen 127.0.0.1:0";
    fails(&format!("{second} --metrics {port}"), 1, "give --metrics another address");

    let alone = "unshare --map-root-user --net env FARLANE_RUNTIME_DIR=alone";
    need(&format!("{alone} true"));
    let serve = format!("{alone} farlane serve --json --data alone --metrics");
    fails(&format!("{serve} 0.0.0.0:9460"), 2, "0.0.0.0:9460?insecure");
    let mut open = Running::start(&format!("{serve} '0.0.0.0:9460?insecure'"));
    assert_eq!(open.result()["metrics"], "0.0.0.0:9460");
    open.logs("anyone who reaches");
}
