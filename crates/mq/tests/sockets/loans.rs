//! Large parts on shm: no copy, no stall, and nothing seen by the wrong peer.

use std::collections::HashSet;

use farlane_mq::limits::HELD_LOANS;
use farlane_mq::{Dealer, Flags, Message, Pub, Pull, Push, Router, Sub};

use crate::harness::*;

cases! {
    Farlane: a_loan_is_a_message_on_any_transport;
    Once: subscribers_read_the_very_memory_that_was_filled, a_peer_maps_nothing_that_is_meant_for_another,
        a_receiver_that_keeps_everything_stalls_nobody, a_held_message_outlives_its_sender;
}

roles!(lender);

const LARGE: usize = 1 << 20;

/// The file that is mapped at these bytes, and the whole of its mapping.
fn mapping_of(bytes: &[u8]) -> (String, &[u8]) {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let found = maps.lines().find_map(|line| {
        let words: Vec<_> = line.split_whitespace().collect();
        let [start, end] = words[0]
            .split_once('-')
            .map(<[_; 2]>::from)?
            .map(|it| usize::from_str_radix(it, 16).unwrap());
        (start == bytes.as_ptr().addr()).then(|| (words[4].to_owned(), end - start))
    });
    let (inode, len) = found.expect("it starts a mapping");
    // SAFETY: the message keeps the mapping, and its sender leaves that alone meanwhile.
    (inode, unsafe { std::slice::from_raw_parts(bytes.as_ptr(), len) })
}

fn a_loan_is_a_message_on_any_transport(way: &Way) {
    let (mut push, endpoint): (Push, _) = way.bound(|_| {});
    let mut pull: Pull = way.connected(&endpoint, |_| {});
    drop(push.loan(LARGE).unwrap());
    for (number, len) in [8, LARGE, LARGE, 50_000].into_iter().enumerate() {
        let mut loan = push.loan(len).unwrap();
        loan.copy_from_slice(&numbered(number, len));
        loan.send_with(Flags::MORE).unwrap();
        push.send("and a tail").unwrap();
        let mut part = pull.recv().unwrap();
        assert_eq!((number_of(&part), pull.recv().unwrap()), (number, "and a tail".into()));
        assert_eq!(part.is_shared(), len > 8 && way.plan.lane == Some(farlane_mq::Lane::Shm));
        let kept = part.clone();
        part.make_mut().fill(0);
        assert_eq!(number_of(&kept), number);
    }
}

fn subscribers_read_the_very_memory_that_was_filled(way: &Way) {
    let (mut publisher, endpoint): (Pub, _) = way.bound(|_| {});
    let mut subscribers: Vec<Sub> = (0..4).map(|_| way.connected(&endpoint, |_| {})).collect();
    subscribers.iter_mut().for_each(|it| it.subscribe("frame").unwrap());
    publisher.wait_for_subscribers(4, Some(PATIENCE)).unwrap();
    let mut files = HashSet::new();
    for number in 0..10 {
        // The first has its topic in it, and so is built before anyone knows whom it is for.
        let body = if number == 0 { b"frame".repeat(LARGE / 5) } else { numbered(number, LARGE) };
        if number > 0 {
            publisher.send_with("frame", Flags::MORE).unwrap();
        }
        let mut loan = publisher.loan(body.len()).unwrap();
        loan.copy_from_slice(&body);
        let (file, _) = mapping_of(&loan);
        loan.send().unwrap();
        for subscriber in &mut subscribers {
            let part = subscriber.recv_parts().unwrap().pop().unwrap();
            assert!(part == body && mapping_of(&part).0 == file);
        }
        files.insert(file);
    }
    assert!(files.len() < 5, "buffers are not reused");
}

fn a_peer_maps_nothing_that_is_meant_for_another(way: &Way) {
    let (mut router, endpoint): (Router, _) = way.bound(|_| {});
    let name =
        |name: u8| move |it: &mut farlane_mq::Options| (it.identity, it.probe) = (vec![name], true);
    let mut peers: [Dealer; 2] = [1, 2].map(|it| way.connected(&endpoint, name(it)));
    (0..2).for_each(|_| drop(router.recv_parts().unwrap()));
    let mut files = [HashSet::new(), HashSet::new()];
    for round in 0..20 {
        let (place, name) = (round % 2, round as u8 % 2 + 1);
        router.send_parts([&[name][..], &vec![name; LARGE - round * 1000]]).unwrap();
        let part = peers[place].recv().unwrap();
        let (file, whole) = mapping_of(&part);
        assert!(whole.iter().all(|&byte| byte == name || byte == 0));
        files[place].insert(file);
    }
    assert!(files[0].is_disjoint(&files[1]));
}

fn a_receiver_that_keeps_everything_stalls_nobody(way: &Way) {
    let (mut push, endpoint): (Push, _) = way.bound(marks(2));
    let mut pull: Pull = way.connected(&endpoint, marks(2));
    let receive = |number| push.send(numbered(number, 100_000)).and_then(|()| pull.recv()).unwrap();
    let kept: Vec<Message> = (0..200).map(receive).collect();
    assert_eq!(kept.iter().filter(|part| part.is_shared()).count(), HELD_LOANS);
    assert!(kept.iter().map(|part| number_of(part)).eq(0..200));
}

fn lender(endpoint: &str) {
    let mut push: Push = socket(|_| {});
    println!("{}", push.bind(endpoint).unwrap());
    (0..usize::MAX).for_each(|number| push.send(numbered(number, LARGE)).unwrap());
}

fn a_held_message_outlives_its_sender(way: &Way) {
    let mut sender = Process::playing("lender", "tcp://127.0.0.1:*");
    let mut pull: Pull = way.connected(&sender.hear(), marks(2));
    let held = pull.recv().unwrap();
    (1..50).for_each(|number| assert_eq!(number_of(&pull.recv().unwrap()), number));
    drop((sender, pull));
    assert!(held.is_shared() && number_of(&held) == 0);
}
