//! Publishers and subscribers.

use std::time::Duration;

use farlane_mq::{Error, Happened, Pub, Sub, XPub, XSub};

use crate::harness::*;

cases! {
    Farlane: a_publisher_that_connects_and_waits_loses_nothing, a_publisher_can_wait_for_its_subscribers,
        thousands_of_subscriptions_pass_any_mark, what_a_slow_subscriber_misses_is_counted;
    Tcp: a_restarted_publisher_gets_its_subscriptions_back, a_manual_xpub_grants_what_it_likes,
        a_topic_lasts_until_its_last_cancellation, a_new_subscriber_inherits_no_topic, a_topic_may_be_long;
    Once: a_peer_of_zmtp_3_0_subscribes_by_messages;
}

fn a_publisher_that_connects_and_waits_loses_nothing(way: &Way) {
    let (mut subscriber, endpoint): (Sub, _) = way.bound(|_| {});
    subscriber.subscribe("").unwrap();
    let mut publisher: Pub = way.socket(false, |_| {});
    let mut monitor = publisher.monitor().unwrap();
    publisher.connect(&endpoint).unwrap();
    // Neither program calls its socket meanwhile, which is what libzmq needs them to do.
    if !way.is_inproc() {
        opened(&mut monitor);
    }
    std::thread::sleep(Duration::from_secs(1));
    (0..10).for_each(|number| publisher.send(numbered(number, 8)).unwrap());
    (0..10).for_each(|number| assert_eq!(number_of(&subscriber.recv().unwrap()), number));
}

fn a_publisher_can_wait_for_its_subscribers(way: &Way) {
    let (mut publisher, endpoint): (Pub, _) = way.bound(|_| {});
    let mut subscribers: Vec<Sub> = (0..3).map(|_| way.connected(&endpoint, |_| {})).collect();
    subscribers[..2].iter_mut().for_each(|it| it.subscribe("news").unwrap());
    assert_eq!(publisher.wait_for_subscribers(2, Some(PATIENCE)), Ok(2));
    assert_eq!(publisher.wait_for_subscribers(3, Some(SETTLE)), Err(Error::NotReady));
    subscribers[2].subscribe("new").unwrap();
    assert_eq!(publisher.wait_for_subscribers(3, Some(PATIENCE)), Ok(3));
    publisher.send("news flash").unwrap();
    subscribers.iter_mut().for_each(|it| assert_eq!(it.recv().unwrap(), "news flash"));
}

fn thousands_of_subscriptions_pass_any_mark(way: &Way) {
    let (mut publisher, endpoint): (XPub, _) = way.bound(marks(10));
    let mut subscriber: Sub = way.socket(false, marks(10));
    (0..5000).for_each(|number| subscriber.subscribe(numbered(number, 8)).unwrap());
    subscriber.connect(&endpoint).unwrap();
    let mut numbers: Vec<_> =
        (0..5000).map(|_| number_of(&publisher.recv().unwrap()[1..])).collect();
    numbers.sort();
    assert!(numbers.into_iter().eq(0..5000));
    publisher.send(numbered(4999, 8)).unwrap();
    assert_eq!(number_of(&subscriber.recv().unwrap()), 4999);
}

fn what_a_slow_subscriber_misses_is_counted(way: &Way) {
    let (mut publisher, endpoint): (Pub, _) = way.bound(marks(5));
    let mut subscriber: Sub = way.connected(&endpoint, marks(5));
    publisher.send("before anyone has subscribed").unwrap();
    subscriber.subscribe("").unwrap();
    publisher.wait_for_subscribers(1, Some(PATIENCE)).unwrap();
    (0..100).for_each(|number| publisher.send(numbered(number, 8)).unwrap());
    (0..10).for_each(|number| assert_eq!(number_of(&subscriber.recv().unwrap()), number));
    assert_eq!(drain(subscriber.as_any()).len(), 0);
    let counts = publisher.counts().unwrap();
    assert_eq!(
        (counts.sent, counts.overflowed, counts.unroutable, counts.dropped()),
        (10, 90, 1, 91)
    );
}

fn a_restarted_publisher_gets_its_subscriptions_back(way: &Way) {
    let (mut publisher, endpoint): (Pub, _) = way.bound(|_| {});
    let mut subscriber: Sub = way.connected(&endpoint, |_| {});
    subscriber.subscribe("kept").unwrap();
    subscriber.subscribe("gone").unwrap();
    publisher.wait_for_subscribers(1, Some(PATIENCE)).unwrap();
    let mut monitor = subscriber.monitor().unwrap();
    drop(publisher);
    next_event(&mut monitor, |what| matches!(what, Happened::Disconnected(_)).then_some(()));
    subscriber.unsubscribe("gone").unwrap();

    let mut publisher: XPub = way.socket(true, |_| {});
    bind_again(&mut publisher, &endpoint);
    assert_eq!(publisher.recv().unwrap(), "\x01kept");
    assert_eq!(drain(publisher.as_any()).len(), 0);
    publisher.send("kept").unwrap();
    assert_eq!(subscriber.recv().unwrap(), "kept");
}

fn a_manual_xpub_grants_what_it_likes(way: &Way) {
    let (mut publisher, endpoint): (XPub, _) =
        way.bound(|it| (it.manual, it.welcome) = (true, b"a: hello".into()));
    let mut subscriber: Sub = way.socket(false, |_| {});
    subscriber.subscribe("a").unwrap();
    subscriber.connect(&endpoint).unwrap();
    assert_eq!(publisher.recv().unwrap(), "\x01a");
    publisher.grant("ab", true).unwrap();
    publisher.send("ac").unwrap();
    publisher.send("ab").unwrap();
    assert_eq!([(); 2].map(|()| subscriber.recv().unwrap()), ["a: hello", "ab"]);
    drop(subscriber);
    assert_eq!(publisher.recv().unwrap(), "\x00a");
}

fn a_topic_lasts_until_its_last_cancellation(way: &Way) {
    let (mut publisher, endpoint): (XPub, _) = way.bound(|_| {});
    let mut subscriber: Sub = way.connected(&endpoint, |_| {});
    (0..2).for_each(|_| subscriber.subscribe("a").unwrap());
    assert_eq!(publisher.recv().unwrap(), "\x01a");
    subscriber.unsubscribe("a").unwrap();
    subscriber.subscribe("b").unwrap();
    subscriber.unsubscribe("a").unwrap();
    assert_eq!([(); 2].map(|()| publisher.recv().unwrap()), ["\x01b", "\x00a"]);
}

fn a_peer_of_zmtp_3_0_subscribes_by_messages(way: &Way) {
    let (mut subscriber, endpoint): (Sub, _) = way.bound(|_| {});
    subscriber.subscribe("a").unwrap();
    assert_eq!(Raw::open(&endpoint, "PUB", 0).next_frame(), (0, b"\x01a".into()));
    assert_eq!(Raw::open(&endpoint, "PUB", 1).next_frame(), (4, b"\x09SUBSCRIBEa".into()));

    let (mut publisher, endpoint): (Pub, _) = way.bound(|_| {});
    let mut old = Raw::open(&endpoint, "SUB", 0);
    old.frame(0, b"\x01a");
    publisher.wait_for_subscribers(1, Some(PATIENCE)).unwrap();
    publisher.send("ab").unwrap();
    assert_eq!(old.next_frame(), (0, b"ab".into()));
}

fn a_new_subscriber_inherits_no_topic(way: &Way) {
    let (mut first, endpoint): (XSub, _) = way.bound(|_| {});
    let mut publisher: XPub = way.connected(&endpoint, |_| {});
    assert_eq!(first.subscribe("a").and_then(|()| publisher.recv()).unwrap(), "\x01a");
    drop(first);
    let mut second: XSub = way.socket(true, |_| {});
    second.subscribe("b").unwrap();
    bind_again(&mut second, &endpoint);
    assert_eq!([(); 2].map(|()| publisher.recv().unwrap()), ["\x00a", "\x01b"]);
    publisher.send("a").and_then(|()| publisher.send("b")).unwrap();
    assert_eq!(second.recv().unwrap(), "b");
}

fn a_topic_may_be_long(way: &Way) {
    let (mut publisher, endpoint): (Pub, _) = way.bound(|_| {});
    let mut subscriber: Sub = way.connected(&endpoint, |_| {});
    let topic = numbered(1, farlane_mq::limits::MAX_TOPIC + 1);
    assert!(matches!(subscriber.subscribe(&topic), Err(Error::TooLarge { .. })));
    subscriber.subscribe(&topic[..topic.len() - 1]).unwrap();
    publisher.wait_for_subscribers(1, Some(PATIENCE)).and_then(|_| publisher.send(&topic)).unwrap();
    assert!(subscriber.recv().unwrap() == topic);
}
