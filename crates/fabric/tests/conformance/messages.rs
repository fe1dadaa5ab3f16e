//! Messages: any size, in order, under credit, and never lost once sent.

use farlane_fabric::{Domain, Error, Event, Op, Options, limits};

use crate::harness::*;

cases![
    every_size_arrives_whole,
    the_largest_message,
    an_oversized_message_is_refused,
    a_borrowed_buffer_is_not_copied,
    kept_messages_stay_whole,
    credit_holds_back_one_peer_only,
    a_flood_does_not_starve_others,
    a_lone_send_needs_no_further_call,
    flushed_messages_outlive_their_sender,
];

fn every_size_arrives_whole(test: &Test) {
    let edges = [1, 48, 56, 4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 128 * KIB, 4 * MIB];
    let sizes = || edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]);
    let (peer, mut end) = test.pair(|_, end| {
        while let Ok(message) = end.connection.receive() {
            end.connection.send_buffer(message.into_vec().into()).unwrap();
        }
    });
    for len in sizes() {
        let bytes = pattern(len as u64, len);
        end.connection.send(&bytes).unwrap();
        assert_same(&end.connection.receive().unwrap(), &bytes);
    }
    drop(end);
    peer.finish();
}

fn the_largest_message(test: &Test) {
    let len = if full() && !emulated() { limits::MAX_MESSAGE } else { 40 * MIB };
    let (peer, mut end) = test.pair(|_, end| {
        let message = end.connection.receive().unwrap();
        assert_eq!(message.len(), len);
        (0..).zip(message.chunks(MIB)).for_each(|(seed, it)| assert_same(it, &pattern(seed, MIB)));
    });
    let mut buffer = end.connection.buffer(len).unwrap();
    (0..)
        .zip(buffer.chunks_mut(MIB))
        .for_each(|(seed, it)| it.copy_from_slice(&pattern(seed, MIB)));
    end.connection.send_buffer(buffer).unwrap();
    peer.finish();
}

fn an_oversized_message_is_refused(test: &Test) {
    let sender = test.role(|_| {
        let End { connection, .. } = &mut test.connect();
        let text = refused!(connection.send(&[0; 1001]), Error::TooLarge { limit: 1000, .. });
        assert_says(text, "1001");
        refused!(connection.buffer(1001), Error::TooLarge { .. });
        let rejected = connection.send_buffer(vec![1; 1001].into()).unwrap_err();
        assert_eq!(*rejected.buffer.unwrap(), [1; 1001]);
        connection.send(&[2; 1000]).unwrap();
    });
    let (peer, mut pump) =
        (sender.spawn(), Pump::listening(test, &Options::new().max_message(1000)));
    assert_eq!(*pump.message(), [2; 1000]);
    let beyond = Options::new().max_message(limits::MAX_MESSAGE + 1);
    refused!(pump.poller.connect(&pump.domain, DIAL, &beyond), Error::TooLarge { .. });
    peer.finish();
}

fn a_borrowed_buffer_is_not_copied(test: &Test) {
    let (mut peer, mut end) = test.pair(|side, end| {
        let mut buffer = end.connection.buffer(MIB).unwrap();
        buffer.copy_from_slice(&pattern(1, MIB));
        let place = buffer.as_mut_ptr();
        end.connection.send_buffer(buffer).unwrap();
        side.expect("received");
        if end.connection.info().capabilities.shared_buffers {
            // SAFETY: the connection keeps a lent buffer mapped, and its receiver is not looking.
            unsafe { place.write(!place.read()) };
        }
        side.say("changed");
    });
    let (message, mut expected) = (end.connection.receive().unwrap(), pattern(1, MIB));
    assert_eq!(message.is_shared(), end.connection.info().capabilities.shared_buffers);
    peer.say("received");
    peer.expect("changed");
    expected[0] ^= if message.is_shared() { !0 } else { 0 };
    assert_same(&message, &expected);
    peer.finish();
}

/// More are kept than a sender can lend, and for longer than it lives.
fn kept_messages_stay_whole(test: &Test) {
    const COUNT: u64 = 100;
    let (peer, mut end) = test.pair(|_, end| {
        (0..COUNT).for_each(|seed| end.connection.send(&pattern(seed, 100 * KIB)).unwrap());
    });
    let kept: Vec<_> = (0..COUNT).map(|_| end.connection.receive().unwrap()).collect();
    refused!(end.connection.receive(), Error::Closed);
    peer.finish();
    drop(end);
    let lent = kept.iter().filter(|it| it.is_shared()).count();
    assert!([0, farlane_fabric::limits::MAX_LOANS].contains(&lent), "{lent} were lent");
    (0..).zip(kept).for_each(|(seed, message)| assert_same(&message, &pattern(seed, 100 * KIB)));
}

fn credit_holds_back_one_peer_only(test: &Test) {
    let sender = test.role(|side| {
        let mut pump = Pump::new(test);
        let (id, len) = (pump.dial(&Options::new()), side.hear().parse().unwrap());
        let sent = (0u8..).take_while(|&n| pump.poller.send(id, &vec![n; len]).is_ok()).count();
        refused!(pump.poller.notify(id, 0), Error::Full);
        side.say(sent);
        pump.find(|event| matches!(event, Event::Ready { .. }));
        pump.poller.send(id, &vec![sent as u8; len]).unwrap();
    });
    let mut pump = Pump::listening(test, &Options::new().credit(8, 1000));
    // One runs out of messages, and the other of bytes.
    let held = [(1, 8), (400, 3)].map(|(len, allowed)| {
        let (mut peer, id) = (sender.spawn(), pump.accept());
        pump.poller.pause(id, true);
        peer.say(len);
        peer.expect(&allowed.to_string());
        (peer, id, len, allowed)
    });
    for (peer, id, len, allowed) in held.into_iter().rev() {
        pump.poll_for_ms(20);
        assert!(pump.backlog.is_empty(), "{:?}", pump.backlog);
        pump.poller.pause(id, false);
        (0..=allowed).for_each(|number| assert_eq!(*pump.message(), vec![number; len]));
        assert_eq!(pump.closed(id), Error::Closed);
        peer.finish();
    }
}

fn a_flood_does_not_starve_others(test: &Test) {
    const FLOOD: usize = 10_000;
    let sender = test.role(|side| {
        let (mut end, count) = (test.connect(), side.hear().parse().unwrap());
        (0..count).for_each(|_: usize| end.connection.send(&count.to_le_bytes()).unwrap());
        end.connection.flush().unwrap();
        side.say("arrived");
        side.linger();
    });
    let mut pump = Pump::listening(test, &Options::new());
    let mut peers = [(); 2].map(|()| (sender.spawn(), pump.accept()));
    for ((peer, _), count) in peers.iter_mut().zip([FLOOD, 1]) {
        peer.say(count);
        peer.expect("arrived");
    }
    let ahead = (0..).take_while(|_| *pump.message() != 1usize.to_le_bytes()).count();
    assert!(ahead < FLOOD / 20, "{ahead} messages of the flood came first");
}

/// The end of a burst is held back in the hope of more, and must go out all the same.
fn a_lone_send_needs_no_further_call(test: &Test) {
    let (peer, mut end) = test.pair(|side, end| {
        (0..100u8).for_each(|number| end.connection.send(&[number]).unwrap());
        side.linger();
    });
    (0..100).for_each(|number| assert_eq!(*end.connection.receive().unwrap(), [number]));
    peer.finish();
}

fn flushed_messages_outlive_their_sender(test: &Test) {
    let sizes = [8, 100 * KIB, 0, MIB, 3000];
    let sender = test.role(|side| {
        let mut end = test.connect();
        sizes.iter().for_each(|&len| end.connection.send(&pattern(1, len)).unwrap());
        end.connection.run(Op::send(b"last".to_vec())).unwrap().result.unwrap();
        side.say("arrived");
        side.linger();
    });
    let (mut peer, mut listener) = (sender.spawn(), Domain::new().unwrap().listen(here()).unwrap());
    peer.expect("arrived");
    peer.kill();
    let mut connection = test.accept(&mut listener);
    sizes.iter().for_each(|&len| assert_same(&connection.receive().unwrap(), &pattern(1, len)));
    assert_eq!(&*connection.receive().unwrap(), b"last");
    refused!(connection.receive(), Error::PeerLost(_));
}
