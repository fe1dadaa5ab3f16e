//! Who gets which message: turns, credit, withdrawal and identities.

use farlane_mq::{Dealer, Error, Flags, Happened, Pull, Push, Router};

use crate::harness::*;

cases! {
    Streams: a_worker_that_never_reads_holds_two_jobs_at_most, a_second_peer_of_one_name_waits_for_the_first_to_go;
    Farlane: a_worker_withdraws_with_no_job_lost, peers_take_turns_both_ways;
    Tcp: a_handover_gives_the_name_to_the_newcomer, a_mandatory_router_drops_nothing,
        a_router_can_name_the_peer_that_it_connects_to, two_peers_of_one_endpoint_are_not_mixed_up,
        a_worker_that_has_withdrawn_is_dealt_nothing_until_it_is_back;
}

/// Workers that have each had a message, so that all are connected.
fn workers(way: &Way, push: &mut Push, endpoint: &str, mark: usize) -> [Pull; 2] {
    let mut workers: [Pull; 2] = [(); 2].map(|()| way.connected(endpoint, marks(mark)));
    let mut has_had_one = [false; 2];
    while has_had_one != [true; 2] {
        push.send("hello").unwrap();
        eventually("it has come", || {
            let mut has_it = |it: &mut Pull| it.recv_into(&mut "".into(), Flags::DONT_WAIT).is_ok();
            workers
                .iter_mut()
                .position(&mut has_it)
                .map(|place| has_had_one[place] = true)
                .is_some()
        });
    }
    workers
}

fn a_worker_that_never_reads_holds_two_jobs_at_most(way: &Way) {
    let (mut push, endpoint): (Push, _) = way.bound(marks(1));
    let [mut idle, mut busy] = workers(way, &mut push, &endpoint, 1);
    let mut done = std::thread::scope(|scope| {
        scope.spawn(|| (0..200).for_each(|number| push.send(numbered(number, 8)).unwrap()));
        (0..198).map(|_| busy.recv().unwrap()).collect::<Vec<_>>()
    });
    done.extend(drain(busy.as_any()));
    done.extend(drain(idle.as_any()));
    let mut numbers: Vec<_> = done.iter().map(|job| number_of(job)).collect();
    numbers.sort();
    assert!(numbers.into_iter().eq(0..200));
}

fn a_worker_withdraws_with_no_job_lost(way: &Way) {
    const JOBS: usize = 2000;
    let (mut push, endpoint): (Push, _) = way.bound(marks(10));
    let [mut leaver, mut stayer] = workers(way, &mut push, &endpoint, 10);
    let mut numbers = std::thread::scope(|scope| {
        scope.spawn(|| (0..JOBS).for_each(|number| push.send(numbered(number, 100)).unwrap()));
        let mut numbers: Vec<_> = (0..50).map(|_| number_of(&leaver.recv().unwrap())).collect();
        leaver.withdraw().unwrap();
        let rest = std::iter::from_fn(|| {
            leaver.recv().inspect_err(|it| assert_eq!(*it, Error::Withdrawn)).ok()
        });
        numbers.extend(rest.map(|job| number_of(&job)));
        assert!(numbers.len() <= 50 + 20);
        drop(leaver);
        numbers.extend((numbers.len()..JOBS).map(|_| number_of(&stayer.recv().unwrap())));
        numbers
    });
    numbers.sort();
    assert!(numbers.into_iter().eq(0..JOBS));
    assert_eq!(push.counts().unwrap().dropped(), 0);
}

fn peers_take_turns_both_ways(way: &Way) {
    let (mut hub, endpoint): (Dealer, _) = way.bound(|_| {});
    let mut peers: Vec<Dealer> =
        (0..3).map(|_| way.connected(&endpoint, |it| it.probe = true)).collect();
    (0..3).for_each(|_| assert_eq!(hub.recv().unwrap(), ""));
    (0..30).for_each(|number| hub.send(numbered(number, 8)).unwrap());
    for peer in &mut peers {
        let numbers: Vec<_> = (0..10).map(|_| number_of(&peer.recv().unwrap())).collect();
        assert!(numbers.array_windows().all(|[one, next]| next - one == 3), "{numbers:?}");
        numbers.iter().for_each(|&number| peer.send(numbered(number, 8)).unwrap());
    }
    // All have come before any is taken, so none may get a second turn before another's first.
    std::thread::sleep(SETTLE * 3);
    for _ in 0..10 {
        let mut senders = [(); 3].map(|()| number_of(&hub.recv().unwrap()) % 3);
        senders.sort();
        assert_eq!(senders, [0, 1, 2]);
    }
}

fn named(way: &Way, endpoint: &str, text: &str) -> Dealer {
    let mut dealer: Dealer = way.connected(endpoint, |options| options.identity = b"twin".into());
    dealer.send(text).unwrap();
    dealer
}

fn a_second_peer_of_one_name_waits_for_the_first_to_go(way: &Way) {
    let (mut router, endpoint): (Router, _) = way.bound(|_| {});
    let mut monitor = router.monitor().unwrap();
    let first = named(way, &endpoint, "first");
    assert_eq!(router.recv_parts().unwrap(), ["twin", "first"]);
    let _second = named(way, &endpoint, "second");
    next_event(&mut monitor, |what| {
        (what == Happened::IdentityRefused(b"twin".into())).then_some(())
    });
    assert_eq!(drain(router.as_any()).len(), 0);
    drop(first);
    assert_eq!(router.recv_parts().unwrap(), ["twin", "second"]);
}

fn a_handover_gives_the_name_to_the_newcomer(way: &Way) {
    let (mut router, endpoint): (Router, _) = way.bound(|options| options.handover = true);
    let mut first: Dealer =
        way.connected(&endpoint, |it| (it.identity, it.reconnect) = (b"twin".into(), None));
    first.send("first").unwrap();
    assert_eq!(router.recv_parts().unwrap(), ["twin", "first"]);
    let mut second = named(way, &endpoint, "second");
    assert_eq!(router.recv_parts().unwrap(), ["twin", "second"]);
    router.send_parts(["twin", "yours"]).unwrap();
    assert_eq!(second.recv().unwrap(), "yours");
    assert_eq!(drain(first.as_any()).len(), 0);
}

fn a_mandatory_router_drops_nothing(way: &Way) {
    let (mut router, endpoint): (Router, _) = way.bound(marks(2));
    let mut dealer: Dealer = way.connected(&endpoint, |it| (it.receive_mark, it.probe) = (2, true));
    let peer = router.recv_parts().unwrap().swap_remove(0);
    router.send_parts(["nobody", "dropped"]).unwrap();
    (0..5).for_each(|_| router.send_parts([&peer, &"four fit".into()]).unwrap());
    let counts = router.counts().unwrap();
    assert_eq!((counts.unroutable, counts.overflowed), (1, 1));

    router.configure(|options| options.mandatory = true).unwrap();
    assert_eq!(router.send_parts(["nobody", "refused"]), Err(Error::Unroutable));
    assert_eq!(router.send_with(&peer, Flags::MORE | Flags::DONT_WAIT), Err(Error::NotReady));
    (0..4).for_each(|_| assert_eq!(dealer.recv().unwrap(), "four fit"));
    router.send_parts([&peer, &"now there is room".into()]).unwrap();
    assert_eq!(
        (dealer.recv().unwrap(), router.counts().unwrap().dropped()),
        ("now there is room".into(), 2)
    );
}

fn a_router_can_name_the_peer_that_it_connects_to(way: &Way) {
    let (mut dealer, endpoint): (Dealer, _) =
        way.bound(|options| options.identity = b"its own".into());
    let mut router: Router =
        way.connected(&endpoint, |it| it.peer_identity = Some(b"chosen".into()));
    router.send_parts(["chosen", "before it has connected"]).unwrap();
    assert_eq!(dealer.recv().unwrap(), "before it has connected");
    dealer.send("back").unwrap();
    assert_eq!(router.recv_parts().unwrap(), ["chosen", "back"]);
}

fn two_peers_of_one_endpoint_are_not_mixed_up(way: &Way) {
    let (mut alice, endpoint): (Dealer, _) =
        way.bound(|options| options.identity = b"alice".into());
    let mut router: Router = way.connected(&endpoint, |_| {});
    let mut monitor = router.monitor().unwrap();
    alice.send("from alice").unwrap();
    drop(alice);
    next_event(&mut monitor, |what| matches!(what, Happened::Disconnected(_)).then_some(()));
    router.send_parts(["alice", "for alice"]).unwrap();
    let mut bob: Dealer = way.socket(true, |options| options.identity = b"bob".into());
    bind_again(&mut bob, &endpoint);
    bob.send("from bob").unwrap();
    opened(&mut monitor);
    assert_eq!(
        [(); 2].map(|()| router.recv_parts().unwrap()),
        [["alice", "from alice"], ["bob", "from bob"]]
    );
    assert_eq!((drain(bob.as_any()).len(), router.counts().unwrap().abandoned), (0, 1));
}

fn a_worker_that_has_withdrawn_is_dealt_nothing_until_it_is_back(way: &Way) {
    let [(mut leaver, its_place), (mut stayer, other_place)]: [(Pull, _); 2] =
        [(); 2].map(|()| way.bound(|_| {}));
    let mut push: Push = way.connected(&its_place, |_| {});
    push.send("hello").and_then(|()| leaver.recv()).unwrap();
    let mut monitor = push.monitor().unwrap();
    assert_eq!(leaver.withdraw().and_then(|()| leaver.recv()), Err(Error::Withdrawn));
    drop(leaver);
    next_event(&mut monitor, |what| matches!(what, Happened::Disconnected(_)).then_some(()));
    push.connect(&other_place).unwrap();
    (0..10).for_each(|number| push.send(numbered(number, 8)).unwrap());
    (0..10).for_each(|number| assert_eq!(number_of(&stayer.recv().unwrap()), number));

    let mut successor: Pull = way.socket(true, |_| {});
    push.disconnect(&other_place).unwrap();
    bind_again(&mut successor, &its_place);
    assert_eq!(push.send("welcome").and_then(|()| successor.recv()).unwrap(), "welcome");
}
