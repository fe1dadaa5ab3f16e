//! Marks, limits, lingering and reconnecting: what waits, and that none of it is lost.

use std::io::Read;
use std::sync::mpsc;
use std::time::Duration;

use farlane_mq::{Context, Error, Flags, Happened, Kind, Pull, Push, Security};

use crate::harness::*;

cases! {
    Farlane: low_marks_are_kept_exactly, what_was_accepted_is_sent_after_the_socket_is_dropped,
        conflation_keeps_the_newest, a_disconnect_ends_one_endpoint;
    Streams: heartbeats_go_on_beside_a_full_queue, one_thread_can_send_far_beyond_the_default_marks;
    Tcp: a_connect_may_come_first_and_outlives_a_restart, a_socket_keeps_to_its_limit_of_bytes,
        an_immediate_socket_queues_only_for_who_is_there;
    Once: libzmq_and_farlane_keep_each_other_alive_when_full, an_inproc_connect_may_come_first_and_close,
        linger_bounds_the_wait_for_nobody, a_socket_has_many_endpoints,
        room_that_a_heartbeat_finds_is_not_overlooked, a_port_is_free_once_its_socket_is_dropped;
}

roles!(hoarder, rebinder);

fn low_marks_are_kept_exactly(way: &Way) {
    let (mut push, endpoint): (Push, _) = way.bound(marks(3));
    let mut pull: Pull = way.connected(&endpoint, marks(4));
    push.send("hello").unwrap();
    (0..3 + 4 - 1).for_each(|number| push.send(numbered(number, 100)).unwrap());
    assert_eq!(fill(push.as_any(), 100), 0);
    assert_eq!(pull.recv().unwrap(), "hello");
    (0..6).for_each(|number| assert_eq!(number_of(&pull.recv().unwrap()), number));
}

fn what_was_accepted_is_sent_after_the_socket_is_dropped(way: &Way) {
    let (mut pull, endpoint): (Pull, _) = way.bound(marks(8));
    let mut push: Push = way.connected(&endpoint, |options| options.linger = None);
    (0..100).for_each(|number| push.send(numbered(number, 8 + number * 3000)).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| drop(push));
        std::thread::sleep(SETTLE);
        (0..100).for_each(|number| assert_eq!(number_of(&pull.recv().unwrap()), number));
    });
}

fn conflation_keeps_the_newest(way: &Way) {
    let (mut pull, endpoint): (Pull, _) = way.bound(|options| options.conflate = true);
    let mut push: Push = way.connected(&endpoint, |_| {});
    (0..50).for_each(|number| push.send(numbered(number, 8)).unwrap());
    eventually("all have come", || pull.counts().unwrap().conflated == 49);
    assert_eq!(number_of(&pull.recv().unwrap()), 49);
}

fn a_disconnect_ends_one_endpoint(way: &Way) {
    let (mut pull, endpoint): (Pull, _) = way.bound(|_| {});
    let mut push: Push = way.connected(&endpoint, |options| options.linger = None);
    push.send("sent before").unwrap();
    push.disconnect(&endpoint).unwrap();
    assert_eq!(push.send_with("after", Flags::DONT_WAIT), Err(Error::NotReady));
    assert!(matches!(push.disconnect(&endpoint), Err(Error::NoEndpoint(_))));
    assert_eq!(pull.recv().unwrap(), "sent before");
}

const BEAT: Duration = Duration::from_millis(100);

fn beating(options: &mut farlane_mq::Options) {
    (options.heartbeat, options.heartbeat_timeout) = (Some(BEAT), Some(BEAT * 10));
}

fn heartbeats_go_on_beside_a_full_queue(way: &Way) {
    // The limit of bytes stops the receiver reading at all, which its mark alone would not.
    let (mut pull, endpoint): (Pull, _) = way.bound(|options| options.receive_bytes = 1);
    let mut push: Push = way.connected(&endpoint, |options| {
        beating(options);
        options.send_bytes = 1 << 20;
    });
    let mut monitors = [pull.monitor().unwrap(), push.monitor().unwrap()];
    push.send("hello").unwrap();
    assert_eq!(pull.recv().unwrap(), "hello");
    let count = fill(push.as_any(), 20_000);
    std::thread::sleep(BEAT * 20);
    (0..count).for_each(|number| assert_eq!(number_of(&pull.recv().unwrap()), number));
    for monitor in &mut monitors {
        let mut events = std::iter::from_fn(|| monitor.next_timeout(Duration::ZERO));
        assert_eq!(events.find(|event| matches!(event.what, Happened::Disconnected(_))), None);
    }
}

fn room_that_a_heartbeat_finds_is_not_overlooked(way: &Way) {
    let (mut push, endpoint): (Push, _) =
        way.bound(|it| (it.heartbeat, it.heartbeat_timeout) = (Some(BEAT), Some(PATIENCE)));
    let (mut peer, (tell, emptied)) = (Raw::open(&endpoint, "PULL", 1).0, mpsc::channel());
    push.send("hello").unwrap();
    fill(push.as_any(), 200);
    // The socket stands still while it is observed, and then learns of room with a heartbeat due.
    peer.set_read_timeout(Some(BEAT * 2)).unwrap();
    push.observe(move |event| {
        if event.what == Happened::Accepted {
            let _ = tell.send(peer.read_to_end(&mut Vec::new()));
        }
    })
    .unwrap();
    let _stranger = Raw::connect(&endpoint);
    emptied.recv().unwrap().expect_err("the peer is still connected");
    std::thread::sleep(BEAT);
    push.send("more").unwrap();
}

fn libzmq_and_farlane_keep_each_other_alive_when_full(way: &Way) {
    // Here libzmq pings, and farlane's queue is full.
    let (mut pull, endpoint): (Pull, _) = way.bound(marks(10));
    let mut monitor = pull.monitor().unwrap();
    let mut push = End::libzmq(Kind::Push, "push", &Security::Null);
    for order in [
        "set HEARTBEAT_IVL 100",
        "set HEARTBEAT_TIMEOUT 1000",
        "set SNDHWM 0",
        &format!("connect {endpoint}"),
    ] {
        push.ask(order);
    }
    opened(&mut monitor);
    std::thread::sleep(BEAT * 5);
    push.ask("flood 2000 10000");
    std::thread::sleep(BEAT * 20);
    (0..2000usize).for_each(|number| assert_eq!(pull.recv().unwrap()[..8], number.to_le_bytes()));
    assert_eq!(monitor.next_timeout(Duration::ZERO), None);

    // And here the other way about.
    let (mut push, endpoint): (Push, _) = way.bound(|options| {
        beating(options);
        options.send_mark = 10;
    });
    let mut monitor = push.monitor().unwrap();
    let mut pull = End::libzmq(Kind::Pull, "pull", &Security::Null);
    pull.ask("set RCVHWM 10");
    pull.ask(&format!("connect {endpoint}"));
    opened(&mut monitor);
    assert!(fill(push.as_any(), 10_000) > 20);
    assert_eq!(monitor.next_timeout(BEAT * 20), None);
    pull.expect(&[&numbered(0, 10_000)]);
}

/// Programs written for libzmq do this, since its kernel buffers hide the marks.
fn one_thread_can_send_far_beyond_the_default_marks(way: &Way) {
    let (mut push, endpoint): (Push, _) = way.bound(|_| {});
    let mut pull: Pull = way.connected(&endpoint, |_| {});
    (0..20_000).for_each(|number| push.send(numbered(number, 64)).unwrap());
    (0..20_000).for_each(|number| assert_eq!(number_of(&pull.recv().unwrap()), number));
}

fn a_connect_may_come_first_and_outlives_a_restart(way: &Way) {
    let (first, endpoint): (Pull, _) = way.bound(|_| {});
    drop(first);
    let mut push: Push = way.socket(false, |_| {});
    let mut monitor = push.monitor().unwrap();
    push.connect(&endpoint.replace("127.0.0.1", "localhost")).unwrap();
    for number in 0..3 {
        next_event(&mut monitor, |what| matches!(what, Happened::ConnectRetried(_)).then_some(()));
        push.send(numbered(number, 8)).unwrap();
        let mut pull: Pull = way.socket(true, |_| {});
        bind_again(&mut pull, &endpoint);
        assert_eq!(number_of(&pull.recv().unwrap()), number);
        opened(&mut monitor);
    }
}

/// Serves a peer at one endpoint with one socket after another.
fn rebinder(endpoint: &str) {
    let (mut endpoint, mut push): (_, Push) = (endpoint.to_owned(), socket(|_| {}));
    for moves in [true, false, true] {
        let mut pull: Pull = socket(|options| options.moves = moves);
        endpoint = pull.bind(&endpoint).unwrap();
        push.connect(&endpoint).and_then(|()| push.send("hello")).unwrap();
        assert_eq!(pull.recv().unwrap(), "hello");
        drop(pull);
        push.disconnect(&endpoint).unwrap();
    }
}

/// In a process of its own, no other case's child can inherit the listener.
fn a_port_is_free_once_its_socket_is_dropped(_: &Way) {
    Process::playing("rebinder", "tcp://127.0.0.1:*").finish();
}

fn an_immediate_socket_queues_only_for_who_is_there(way: &Way) {
    let (mut pull, endpoint): (Pull, _) = way.bound(|_| {});
    let mut push: Push = way.connected("ipc://@nobody-is-here", |options| options.immediate = true);
    assert_eq!(push.send_with("early", Flags::DONT_WAIT), Err(Error::NotReady));
    push.connect(&endpoint).unwrap();
    (0..10).for_each(|number| push.send(numbered(number, 8)).unwrap());
    (0..10).for_each(|number| assert_eq!(number_of(&pull.recv().unwrap()), number));
}

const CLIENTS: usize = 200;
const LIMIT: usize = 16 << 20;

fn hoarder(endpoint: &str) {
    let mut pull: Pull = socket(|options| options.receive_bytes = LIMIT);
    println!("{}", pull.bind(endpoint).unwrap());
    Process::await_order();
    let mut numbers: Vec<_> = (0..CLIENTS).map(|_| number_of(&pull.recv().unwrap())).collect();
    numbers.sort();
    println!("{}", numbers.into_iter().eq(0..CLIENTS));
    Process::await_order();
}

fn a_socket_keeps_to_its_limit_of_bytes(way: &Way) {
    let mut server = Process::playing("hoarder", "tcp://127.0.0.1:*");
    let (endpoint, before, context) =
        (server.hear(), server.peak_memory(), Context::new().unwrap());
    for number in 0..CLIENTS {
        let mut push = Push::new(&context).unwrap();
        push.configure(|it| (it.moves, it.linger) = (way.plan.lane.is_some(), Some(PATIENCE)))
            .unwrap();
        push.connect(&endpoint).unwrap();
        push.send(numbered(number, 1 << 20)).unwrap();
    }
    let senders = std::thread::spawn(|| drop(context));
    std::thread::sleep(Duration::from_secs(2));
    assert!(!senders.is_finished(), "the senders did not wait");
    // Each loan is a mapping of 1 MiB, which is not resident here until it is read.
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", server.id())).unwrap();
    let held = server.peak_memory() - before + (maps.matches("farlane-message").count() << 20);
    // Beyond the limit are one message, small allowances, and the connections themselves.
    assert!(held < LIMIT + (16 << 20), "it holds {} MiB", held >> 20);
    server.tell("read");
    assert_eq!(server.hear(), "true");
    senders.join().unwrap();
}

fn an_inproc_connect_may_come_first_and_close(_: &Way) {
    let context = Context::new().unwrap();
    let mut push = Push::new(&context).unwrap();
    push.connect("inproc://later").unwrap();
    assert_eq!(fill(push.as_any(), 8), 1000);
    drop(push);
    let mut pull = Pull::new(&context).unwrap();
    pull.bind("inproc://later").unwrap();
    assert_eq!(drain(pull.as_any()).len(), 1000);
    let taken = Pull::new(&context).unwrap().bind("inproc://later");
    assert!(matches!(taken, Err(Error::System { errno: libc::EADDRINUSE, .. })));
}

fn linger_bounds_the_wait_for_nobody(_: &Way) {
    let mut push: Push = socket(|options| options.linger = Some(SETTLE));
    push.connect("ipc://@nobody-is-here").unwrap();
    push.send("never taken").unwrap();
    let start = std::time::Instant::now();
    drop(push);
    assert!(start.elapsed() >= SETTLE);
}

fn a_socket_has_many_endpoints(_: &Way) {
    let mut pull: Pull = socket(|_| {});
    let mut pushes: Vec<Push> = (0..5).map(|_| socket(|_| {})).collect();
    for (place, push) in pushes.iter_mut().enumerate() {
        let endpoint = ["tcp://lo:*", "ipc://*", "far://127.0.0.1:0"][place % 3];
        match place {
            ..3 => push.connect(&pull.bind(endpoint).unwrap()).unwrap(),
            _ => pull.connect(&push.bind(endpoint).unwrap()).unwrap(),
        }
        push.send(numbered(place, 8)).unwrap();
    }
    assert_eq!((0..5).map(|_| 1 << number_of(&pull.recv().unwrap())).sum::<u32>(), 0b11111);
}
