//! Each pattern between two ends, of which either may be libzmq's.

use std::io::{Read, Write};

use farlane_mq::{Error, Kind, Rep, Req, Router, Stream};

use crate::harness::*;

cases! {
    All: requests_and_replies_take_turns, a_router_serves_a_req, a_dealer_talks_to_a_rep,
        routers_and_dealers_name_each_other, a_pipeline_keeps_its_order, pairs_carry_every_size,
        a_subscriber_gets_its_topics, an_xpub_and_an_xsub_trade_subscriptions;
    Farlane: turns_are_enforced, a_relaxed_req_takes_only_the_last_reply;
    Once: a_stream_talks_to_plain_tcp, a_stream_that_closes_before_it_has_connected_sends_and_goes;
}

fn requests_and_replies_take_turns(way: &Way) {
    let [mut server, mut client] = way.ends([Kind::Rep, Kind::Req]);
    for number in 0..20 {
        let request = numbered(number, 64);
        client.send(&[b"get", &request]);
        server.expect(&[b"get", &request]);
        server.send(&[&request, b""]);
        client.expect(&[&request, b""]);
    }
}

fn a_router_serves_a_req(way: &Way) {
    let [mut server, mut client] = way.ends([Kind::Router, Kind::Req]);
    client.send(&[b"ping"]);
    server.expect(&[b"second", b"", b"ping"]);
    server.send(&[b"nobody", b"", b"lost"]);
    // libzmq would hang up at this.
    if !way.has_libzmq() {
        server.send(&[b"second", b"no delimiter"]);
    }
    server.send(&[b"second", b"", b"pong"]);
    client.expect(&[b"pong"]);
}

fn a_dealer_talks_to_a_rep(way: &Way) {
    let [mut client, mut server] = way.ends([Kind::Dealer, Kind::Rep]);
    client.send(&[b"hop", b"another", b"", b"ping"]);
    server.expect(&[b"ping"]);
    server.send(&[b"pong"]);
    client.expect(&[b"hop", b"another", b"", b"pong"]);
}

fn routers_and_dealers_name_each_other(way: &Way) {
    let [mut dealer, mut router] = way.ends([Kind::Dealer, Kind::Router]);
    dealer.send(&[b"hello"]);
    router.expect(&[b"first", b"hello"]);
    router.send(&[b"first", b"one", b"two"]);
    dealer.expect(&[b"one", b"two"]);
}

fn a_pipeline_keeps_its_order(way: &Way) {
    let [mut push, mut pull] = way.ends([Kind::Push, Kind::Pull]);
    let count = if way.has_libzmq() { 200 } else { 5000 };
    std::thread::scope(|scope| {
        scope.spawn(|| (0..count).for_each(|number| push.send(&[&numbered(number, number % 700)])));
        (0..count).for_each(|number| pull.expect(&[&numbered(number, number % 700)]));
    });
}

fn pairs_carry_every_size(way: &Way) {
    let mut ends = way.ends([Kind::Pair, Kind::Pair]);
    let edges = [1, 256, 512, 1 << 10, 16 << 10, 32 << 10, 64 << 10, 1 << 20];
    for len in edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]) {
        let part = numbered(len, len);
        ends[0].send(&[&part]);
        ends[0].send(&[&part, b"", &part]);
        ends[1].expect(&[&part]);
        ends[1].expect(&[&part, b"", &part]);
        ends.swap(0, 1);
    }
}

fn a_subscriber_gets_its_topics(way: &Way) {
    let [mut publisher, mut subscriber] = way.ends([Kind::Pub, Kind::Sub]);
    subscriber.subscribe(b"weather", true);
    subscriber.subscribe(b"sync", true);
    // libzmq sends earlier subscriptions in its own order.
    for topic in [&b"sync"[..], b"weather"] {
        eventually("it is subscribed", || {
            publisher.send(&[topic]);
            subscriber.is_readable() && subscriber.recv() == [topic]
        });
    }
    for topic in [&b"sport"[..], b"weather.paris", b"weathe"] {
        publisher.send(&[topic, b"body"]);
    }
    publisher.send(&[b"sync.end"]);
    let news =
        std::iter::repeat_with(|| subscriber.recv()).take_while(|parts| parts[0] != b"sync.end");
    assert_eq!(
        news.filter(|parts| parts.len() == 2).collect::<Vec<_>>(),
        [[&b"weather.paris"[..], b"body"]]
    );
}

fn an_xpub_and_an_xsub_trade_subscriptions(way: &Way) {
    let [mut subscriber, mut publisher] = way.ends([Kind::XSub, Kind::XPub]);
    subscriber.send(&[b"\x01a"]);
    eventually("it has subscribed", || subscriber.is_readable() || publisher.is_readable());
    publisher.expect(&[b"\x01a"]);
    publisher.send(&[b"b"]);
    publisher.send(&[b"a"]);
    subscriber.expect(&[b"a"]);
    subscriber.send(&[b"upstream", b"too"]);
    subscriber.send(&[b"\x00a"]);
    publisher.expect(&[b"upstream", b"too"]);
    publisher.expect(&[b"\x00a"]);
}

fn turns_are_enforced(way: &Way) {
    let (mut server, endpoint): (Rep, _) = way.bound(|_| {});
    let mut client: Req = way.connected(&endpoint, |_| {});
    assert!(matches!(client.recv(), Err(Error::OutOfTurn(_))));
    assert!(matches!(server.send("early"), Err(Error::OutOfTurn(_))));
    client.send("one").unwrap();
    assert!(matches!(client.send("two"), Err(Error::OutOfTurn(_))));
    assert_eq!(server.recv().unwrap(), "one");
    assert!(matches!(server.recv(), Err(Error::OutOfTurn(_))));
    assert!(matches!(
        server.as_any().subscribe(""),
        Err(Error::Unsupported { kind: Kind::Rep, .. })
    ));
}

fn a_relaxed_req_takes_only_the_last_reply(way: &Way) {
    let (mut server, endpoint): (Router, _) = way.bound(|_| {});
    let mut client: Req = way.connected(&endpoint, |it| (it.relaxed, it.correlate) = (true, true));
    client.send("one").unwrap();
    client.send("two").unwrap();
    for _ in 0..2 {
        let request = server.recv_parts().unwrap();
        server.send_parts(request).unwrap();
    }
    assert_eq!(client.recv().unwrap(), "two");
    assert_eq!(client.counts().unwrap().unwanted, 1);
}

fn a_stream_talks_to_plain_tcp(way: &Way) {
    let (mut server, endpoint): (Stream, _) = way.bound(|_| {});
    let mut client = Raw::connect(&endpoint).0;
    client.write_all(b"GET /").unwrap();
    let [peer, hello] = &server.recv_parts().unwrap()[..] else { panic!() };
    assert_eq!(
        (hello, server.recv_parts().unwrap()),
        (&"".into(), vec![peer.clone(), "GET /".into()])
    );
    assert_eq!(server.send_parts(["nobody", "text"]), Err(Error::Unroutable));
    server.send_parts([peer, &"200 OK".into()]).unwrap();
    server.send_parts([peer, hello]).unwrap();
    let mut answer = String::new();
    client.read_to_string(&mut answer).unwrap();
    assert_eq!(answer, "200 OK");

    drop(Raw::connect(&endpoint));
    let [came, went] = [(); 2].map(|()| server.recv_parts().unwrap());
    assert!(came == went && came[0] != *peer && came[1].is_empty());
}

fn a_stream_that_closes_before_it_has_connected_sends_and_goes(way: &Way) {
    let (listener, endpoint, _first) = Raw::full_listener();
    let mut client: Stream =
        way.connected(&endpoint, |it| (it.peer_identity, it.linger) = (Some("it".into()), None));
    client.send_parts(["it", "last words"]).unwrap();
    let closing = std::thread::spawn(|| drop(client));
    std::thread::sleep(SETTLE);
    let [_, (mut peer, _)] = [(); 2].map(|()| listener.accept().unwrap());
    let mut heard = String::new();
    peer.set_read_timeout(Some(PATIENCE)).and_then(|()| peer.read_to_string(&mut heard)).unwrap();
    assert_eq!(heard, "last words");
    closing.join().unwrap();
}
