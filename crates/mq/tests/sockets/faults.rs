//! Peers that die, freeze or write what they should not.

use std::io::Write;
use std::time::Duration;

use farlane_mq::{
    Error, Failure, Flags, Happened, Monitor, Pull, Push, Rep, Req, Router, Violation,
};
use rustix::process::Signal;

use crate::harness::*;

cases! {
    Tcp: a_sender_that_is_killed_leaves_only_whole_messages, a_frozen_peer_is_dropped_by_the_heartbeat,
        a_lone_message_needs_no_further_call, a_forked_child_cannot_touch_its_parents_socket;
    Once: a_peer_that_leaves_in_mid_message_delivers_nothing_of_it, what_is_over_a_limit_is_refused_with_no_memory,
        no_bytes_at_all_upset_a_socket, a_silent_stranger_is_dropped, an_unfinished_message_shuts_out_no_other,
        a_peer_cannot_claim_a_user_id, a_handshake_has_limits,
        a_flood_of_unwanted_messages_holds_up_no_timeout, a_connect_that_gets_no_answer_takes_no_processor;
}

roles!(spewer, sink, sleeper, forker, caller);

fn disconnection(monitor: &mut Monitor) -> Failure {
    next_event(monitor, |what| {
        if let Happened::Disconnected(failure) = what { Some(failure) } else { None }
    })
}

fn size_of_part(number: usize) -> usize {
    [8, 3000, 20_000, 300_000][number % 4]
}

fn spewer(endpoint: &str) {
    let mut push: Push = socket(marks(10));
    push.connect(endpoint).unwrap();
    (0..usize::MAX).for_each(|number| {
        push.send_parts([number; 3].map(|it| numbered(it, size_of_part(it)))).unwrap()
    });
}

fn a_sender_that_is_killed_leaves_only_whole_messages(way: &Way) {
    let (mut pull, endpoint): (Pull, _) = way.bound(|_| {});
    let (mut monitor, mut random) = (pull.monitor().unwrap(), fastrand::Rng::with_seed(6));
    for _ in 0..10 {
        let sender = Process::playing("spewer", &endpoint);
        let mut parts: Vec<_> = (0..random.usize(1..200)).map(|_| pull.recv().unwrap()).collect();
        drop(sender);
        parts.extend(drain(pull.as_any()));
        disconnection(&mut monitor);
        parts.extend(drain(pull.as_any()));
        assert_eq!(parts.len() % 3, 0);
        for (place, part) in parts.iter().enumerate() {
            assert_eq!((number_of(part), part.more()), (place / 3, place % 3 < 2));
        }
    }
}

/// Sends one message when told to, and stops all its threads at once.
fn sleeper(endpoint: &str) {
    let mut push: Push = socket(|options| options.immediate = true);
    push.connect(endpoint).unwrap();
    push.send("hello").unwrap();
    Process::await_order();
    push.send("alone").unwrap();
    rustix::process::kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
}

fn a_lone_message_needs_no_further_call(way: &Way) {
    let (mut pull, endpoint): (Pull, _) = way.bound(|_| {});
    let mut sender = Process::playing("sleeper", &endpoint);
    assert_eq!(pull.recv().unwrap(), "hello");
    std::thread::sleep(SETTLE);
    sender.tell("send");
    assert_eq!(pull.recv().unwrap(), "alone");
}

fn a_frozen_peer_is_dropped_by_the_heartbeat(way: &Way) {
    let (interval, timeout) = (Some(Duration::from_millis(50)), Some(Duration::from_secs(1)));
    let (mut pull, endpoint): (Pull, _) =
        way.bound(|it| (it.heartbeat, it.heartbeat_timeout) = (interval, timeout));
    let (mut monitor, sender) = (pull.monitor().unwrap(), Process::playing("sleeper", &endpoint));
    opened(&mut monitor);
    assert_eq!(monitor.next_timeout(Duration::from_millis(1500)), None);
    sender.signal(Signal::STOP);
    assert_eq!(disconnection(&mut monitor), Failure::Lost(libc::ETIMEDOUT));
}

fn forker(endpoint: &str) {
    let mut push: Push = socket(|options| options.immediate = true);
    push.connect(endpoint).unwrap();
    push.send("before").unwrap();
    // SAFETY: the child only drops what it has, and exits.
    match unsafe { nix::unistd::fork() }.unwrap() {
        nix::unistd::ForkResult::Child => {
            assert_eq!(push.send("from the child"), Err(Error::Forked))
        }
        nix::unistd::ForkResult::Parent { child } => {
            assert_eq!(
                nix::sys::wait::waitpid(child, None),
                Ok(nix::sys::wait::WaitStatus::Exited(child, 0))
            );
            push.send("after").unwrap();
        }
    }
}

fn a_forked_child_cannot_touch_its_parents_socket(way: &Way) {
    let (mut pull, endpoint): (Pull, _) = way.bound(|_| {});
    Process::playing("forker", &endpoint).finish();
    assert_eq!([(); 2].map(|()| pull.recv().unwrap()), ["before", "after"]);
    assert_eq!(drain(pull.as_any()).len(), 0);
}

fn a_peer_that_leaves_in_mid_message_delivers_nothing_of_it(way: &Way) {
    let (mut pull, endpoint): (Pull, _) = way.bound(|_| {});
    let mut monitor = pull.monitor().unwrap();
    for unfinished in [&b"\x01\x03one\x01\x03two"[..], b"\x01\x03one\x00\x09cut", b"\x02\0\0"] {
        Raw::open(&endpoint, "PUSH", 1).write(&[b"\x00\x05whole", unfinished].concat());
        disconnection(&mut monitor);
    }
    assert_eq!(drain(pull.as_any()), ["whole"; 3]);
    assert_eq!(pull.counts().unwrap().abandoned, 3);

    let mut push: Push = way.connected(&endpoint, |_| {});
    push.send("whole").unwrap();
    push.send_with("begun", Flags::MORE).unwrap();
    drop(push);
    assert_eq!((pull.recv().unwrap(), drain(pull.as_any()).len()), ("whole".into(), 0));
}

/// Receives for ever, and says why each peer was dropped.
fn sink(endpoint: &str) {
    let mut pull: Pull = socket(|options| options.receive_timeout = None);
    pull.observe(|event| {
        if let Happened::Disconnected(failure) = event.what {
            println!("{failure:?}");
        }
    })
    .unwrap();
    println!("{}", pull.bind(endpoint).unwrap());
    while pull.recv().is_ok() {}
}

fn what_is_over_a_limit_is_refused_with_no_memory(way: &Way) {
    let mut server = Process::playing("sink", "tcp://127.0.0.1:*");
    let (endpoint, before) = (server.hear(), server.peak_memory());
    let empty_parts = [1, 0].repeat(1 << 16);
    for (bytes, times) in
        [(Raw::header(0, 1 << 62), 1), (Raw::header(4, 1 << 62), 1), (empty_parts, 1000)]
    {
        let mut peer = Raw::open(&endpoint, "PUSH", 1);
        let _ = (0..times).try_for_each(|_| peer.0.write_all(&bytes));
        peer.await_end();
        assert_eq!(server.hear(), "Violation(TooLarge)");
    }
    // Claims that are allowed cost nothing either, until their bytes come.
    let mut claimants: Vec<_> = (0..100).map(|_| Raw::open(&endpoint, "PUSH", 1)).collect();
    claimants.iter_mut().for_each(|peer| peer.write(&Raw::header(0, 1 << 31)));
    std::thread::sleep(SETTLE);
    assert!(server.peak_memory() - before < 8 << 20);

    let (mut pull, endpoint): (Pull, _) = way.bound(|options| options.max_part = 10);
    let mut monitor = pull.monitor().unwrap();
    Raw::open(&endpoint, "PUSH", 1).write(b"\x00\x0aten bytes.\x00\x0beleven byte");
    assert_eq!(disconnection(&mut monitor), Violation::TooLarge.into());
    assert_eq!(drain(pull.as_any()), ["ten bytes."]);
}

fn a_handshake_has_limits(way: &Way) {
    let property = |name: &str, len: usize| {
        [&[name.len() as u8], name.as_bytes(), &(len as u32).to_be_bytes(), &vec![0; len]].concat()
    };
    let start = b"\x05READY\x0bSocket-Type\0\0\0\x04PUSH";
    let padded = |len| property("X-Pad", len - start.len() - 10);
    let many = |count| (1..count).flat_map(|it| property(&format!("X-{it}"), 0)).collect();
    for (rest, is_taken) in [
        (padded(64 << 10), true),
        (padded((64 << 10) + 1), false),
        (many(256), true),
        (many(257), false),
    ] {
        let (mut pull, endpoint): (Pull, _) = way.bound(|_| {});
        let (ready, mut peer) = ([&start[..], &rest].concat(), Raw::connect(&endpoint));
        let script =
            [Raw::greeting(1), Raw::header(4, ready.len() as u64), ready, b"\0\x02hi".into()];
        let _ = peer.0.write_all(&script.concat());
        match is_taken {
            true => assert_eq!(pull.recv().unwrap(), "hi"),
            false => peer.await_end(),
        }
    }
}

fn no_bytes_at_all_upset_a_socket(way: &Way) {
    let (mut router, endpoint): (Router, _) = way.bound(|_| {});
    let mut random = fastrand::Rng::with_seed(7);
    let offer = [&b"\x07Farlane\0\0\0\x1a\x01\0"[..], &[0, 0, 0, 0, 0, 0, 0, 1], &[9; 16]].concat();
    let ready = [&b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"[..], &offer].concat();
    let names = "PING PONG SUBSCRIBE CANCEL CREDIT WITHDRAW WITHDRAWN FORGET MEET MET MOVE STAY READY ERROR";
    for round in 0..400 {
        let mut script =
            [&Raw::greeting(1)[..], &Raw::header(4, ready.len() as u64), &ready].concat();
        for _ in 0..8 {
            let name = random.choice(names.split(' ').collect::<Vec<_>>()).unwrap();
            let body = [&[name.len() as u8], name.as_bytes(), &numbered(round, random.usize(..12))]
                .concat();
            script.extend(
                [Raw::header(random.choice([4, 4, 4, 0, 1]).unwrap(), body.len() as u64), body]
                    .concat(),
            );
        }
        for _ in 0..round % 3 {
            let place = random.usize(..script.len());
            script[place] = random.u8(..);
        }
        let mut peer = Raw::connect(&endpoint);
        let _ = peer.0.write_all(&script).and_then(|()| peer.0.shutdown(std::net::Shutdown::Write));
        peer.await_end();
    }
    drain(router.as_any());
    Raw::open(&endpoint, "DEALER", 1).frame(0, b"still here");
    assert_eq!(router.recv_parts().unwrap()[1], "still here");
}

fn a_silent_stranger_is_dropped(way: &Way) {
    for (bytes, timeout, failure) in [
        (&b""[..], Some(SETTLE), Failure::Lost(libc::ETIMEDOUT)),
        (b"GET /", None, Violation::Greeting.into()),
    ] {
        let (mut pull, endpoint): (Pull, _) = way.bound(|it| it.handshake_timeout = timeout);
        let mut monitor = pull.monitor().unwrap();
        let mut stranger = Raw::connect(&endpoint);
        stranger.write(bytes);
        stranger.await_end();
        assert_eq!(disconnection(&mut monitor), failure);
    }
}

fn an_unfinished_message_shuts_out_no_other(way: &Way) {
    let (mut pull, endpoint): (Pull, _) = way.bound(|options| options.receive_bytes = 100_000);
    let mut hog = Raw::open(&endpoint, "PUSH", 1);
    hog.write(&[Raw::header(0, 1 << 20), vec![0; 200_000]].concat());
    std::thread::sleep(SETTLE);
    let mut push: Push = way.connected(&endpoint, |options| options.moves = false);
    push.send("small ones get by").unwrap();
    assert_eq!(pull.recv().unwrap(), "small ones get by");
    push.send(numbered(1, 500_000)).unwrap();
    assert_eq!(number_of(&pull.recv().unwrap()), 1);
    hog.await_end();
}

fn a_peer_cannot_claim_a_user_id(way: &Way) {
    let (mut pull, endpoint): (Pull, _) = way.bound(|_| {});
    let mut peer = Raw::connect(&endpoint);
    peer.write(&[&b"\xff\0\0\0\0\0\0\0\0\x7f\x03\x01NULL"[..], &[0; 48]].concat());
    peer.frame(4, b"\x05READY\x07user-id\0\0\0\x04root\x06X-Role\0\0\0\x04cook");
    peer.frame(0, b"hello");
    let message = pull.recv().unwrap();
    assert_eq!(
        ["User-Id", "X-Role"].map(|name| message.origin().unwrap().property(name)),
        [None, Some(&b"cook"[..])]
    );
}

fn a_flood_of_unwanted_messages_holds_up_no_timeout(way: &Way) {
    let (mut server, endpoint): (Rep, _) =
        way.bound(|options| options.receive_timeout = Some(SETTLE));
    let mut peer = Raw::open(&endpoint, "DEALER", 1);
    let flood =
        std::thread::spawn(move || (0..1 << 20).try_for_each(|_| peer.0.write_all(&[0; 1 << 16])));
    eventually("a wait has ended in the flood", || {
        assert_eq!(server.recv(), Err(Error::NotReady));
        server.counts().unwrap().unwanted > 0
    });
    drop(server);
    assert!(flood.join().unwrap().is_err(), "the flood had to end first");
}

/// Says how much processor time a wait of a second takes, in milliseconds.
fn caller(endpoint: &str) {
    let mut client: Req = socket(|options| options.receive_timeout = Some(Duration::from_secs(1)));
    client.connect(endpoint).unwrap();
    assert_eq!(client.send("hello").and_then(|()| client.recv()), Err(Error::NotReady));
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    println!("{}", Duration::try_from(time).unwrap().as_millis());
}

fn a_connect_that_gets_no_answer_takes_no_processor(_: &Way) {
    let (_listener, endpoint, _first) = Raw::full_listener();
    assert!(Process::playing("caller", &endpoint).hear().parse::<u32>().unwrap() < 300);
}
