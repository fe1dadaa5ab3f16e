use std::collections::HashSet;
use std::thread;
use std::time::Duration;

use farlane::mq::limits::*;
use farlane::mq::{
    Context, Dealer, Flags, Happened, Options, Pub, Pull, Push, Router, Security, Sub,
};

use crate::Case::{self, Edge, Growth, Vast};
use crate::{PATIENCE, refused, sparse};

pub const CASES: &[(&str, Case)] = &[
    ("names", Edge(names)),
    ("message", Edge(message)),
    ("largest_message", Vast(largest_message)),
    ("monitor", Edge(monitor)),
    ("subscription_bytes", Edge(subscription_bytes)),
    ("subscription_bytes_of_all", Vast(subscription_bytes_of_all)),
    ("parts_on_shm", Growth(MAX_PARTS, |count| parts("ipc://*", count))),
    ("parts_inproc", Growth(MAX_PARTS, |count| parts("inproc://parts", count))),
    ("subscriptions", Growth(500_000, subscriptions)),
    ("peers", Growth(1000, peers)),
];

fn patient(options: &mut Options) {
    (options.send_timeout, options.receive_timeout) = (Some(PATIENCE), Some(PATIENCE));
    options.linger = Some(Duration::ZERO);
}

fn names() {
    let context = Context::new().unwrap();
    let (mut router, mut dealer) = (Router::new(&context).unwrap(), Dealer::new(&context).unwrap());
    let [longest, over] = [MAX_IDENTITY, MAX_IDENTITY + 1].map(|len| vec![b'n'; len]);
    let plain = |name: &[u8], password: &[u8]| Security::PlainClient {
        name: name.into(),
        password: password.into(),
    };
    refused(dealer.configure(|it| it.identity = over.clone()), MAX_IDENTITY);
    refused(dealer.configure(|it| it.zap_domain = "d".repeat(over.len())), MAX_IDENTITY);
    refused(dealer.configure(|it| it.security = plain(&over, b"")), MAX_IDENTITY);
    refused(dealer.configure(|it| it.security = plain(b"", &over)), MAX_IDENTITY);

    let expected = longest.clone();
    let _handler = farlane::mq::zap::Handler::start(&context, move |request| {
        let farlane::mq::zap::Credentials::Plain { name, password } = &request.credentials else {
            return None;
        };
        ([name, password, request.domain.as_bytes()] == [&expected; 3]).then(Vec::new)
    })
    .unwrap();
    let domain = "n".repeat(MAX_IDENTITY);
    router.configure(|it| (it.security, it.zap_domain) = (Security::PlainServer, domain)).unwrap();
    dealer
        .configure(|it| (it.security, it.identity) = (plain(&longest, &longest), longest.clone()))
        .unwrap();
    router.configure(patient).unwrap();
    dealer.connect(&router.bind("tcp://127.0.0.1:*").unwrap()).unwrap();
    dealer.send("hello").unwrap();
    assert_eq!(*router.recv().unwrap(), *longest);
}

fn pipeline(endpoint: &str) -> (Push, Pull) {
    let context = Context::new().unwrap();
    let (mut push, mut pull) = (Push::new(&context).unwrap(), Pull::new(&context).unwrap());
    push.configure(patient).and(pull.configure(patient)).unwrap();
    push.connect(&pull.bind(endpoint).unwrap()).unwrap();
    (push, pull)
}

/// The bytes of one that is too large are never touched, so they take no memory.
fn message() {
    let (mut push, mut pull) = pipeline("ipc://*");
    refused(push.send(vec![0; MAX_MESSAGE + 1]), MAX_MESSAGE);
    push.send("next").unwrap();
    assert_eq!(pull.recv().unwrap(), "next");
}

fn largest_message() {
    let ((mut push, mut pull), bytes) = (pipeline("ipc://*"), sparse(MAX_MESSAGE));
    push.send(&bytes).unwrap();
    assert!(*pull.recv().unwrap() == *bytes);
}

fn parts(endpoint: &str, count: usize) {
    let (mut push, mut pull) = pipeline(endpoint);
    push.send_parts((0..count).map(usize::to_le_bytes)).unwrap();
    (0..count).for_each(|it| assert_eq!(*pull.recv().unwrap(), it.to_le_bytes()));
    if count == MAX_PARTS {
        refused((0..=count).try_for_each(|_| push.send_with([], Flags::MORE)), MAX_PARTS);
    }
}

fn monitor() {
    let mut socket = Pull::new(&Context::new().unwrap()).unwrap();
    let mut monitor = socket.monitor().unwrap();
    let mut fail = || assert!(socket.bind("ipc://no/such/directory").is_err());
    (0..MONITOR_EVENTS).for_each(|_| fail());
    assert_eq!(monitor.missed(), 0);
    fail();
    assert_eq!(monitor.missed(), 1);
    assert_eq!(std::iter::from_fn(|| monitor.next_timeout(Duration::ZERO)).count(), MONITOR_EVENTS);
}

fn broadcast() -> (Pub, Sub) {
    let context = Context::new().unwrap();
    let (mut publisher, mut subscriber) =
        (Pub::new(&context).unwrap(), Sub::new(&context).unwrap());
    subscriber.configure(patient).unwrap();
    subscriber.configure(|it| it.reconnect = None).unwrap();
    subscriber.connect(&publisher.bind("tcp://127.0.0.1:*").unwrap()).unwrap();
    (publisher, subscriber)
}

/// Publishes a topic until its subscriber has it, and so all that were subscribed to before.
fn reach(publisher: &mut Pub, subscriber: &mut Sub, topic: &[u8]) {
    while subscriber.ready().unwrap().is_empty() {
        publisher.send(topic).unwrap();
        thread::sleep(Duration::from_millis(20));
    }
    assert_eq!(*subscriber.recv().unwrap(), *topic);
}

fn subscriptions(count: usize) {
    let (mut publisher, mut subscriber) = broadcast();
    (0..count).for_each(|it| subscriber.subscribe(format!("topic/{it:08}")).unwrap());
    reach(&mut publisher, &mut subscriber, format!("topic/{:08}", count - 1).as_bytes());
}

fn subscription_bytes() {
    let (mut publisher, mut subscriber) = broadcast();
    let (mut events, count) = (publisher.monitor().unwrap(), MAX_PEER_SUBSCRIPTION_BYTES / 264);
    (0..count).for_each(|it| subscriber.subscribe(it.to_be_bytes()).unwrap());
    reach(&mut publisher, &mut subscriber, &(count - 1).to_be_bytes());
    (count..count + 2).for_each(|it| subscriber.subscribe(it.to_be_bytes()).unwrap());
    let mut events = std::iter::from_fn(|| events.next_timeout(PATIENCE));
    assert!(events.any(|it| matches!(it.what, Happened::Disconnected(_))));
}

/// Each subscriber stays just within its own limit, with long topics that differ at once.
fn subscription_bytes_of_all() {
    const TOPIC: usize = (64 << 10) - 256;
    let (context, each) = (Context::new().unwrap(), MAX_PEER_SUBSCRIPTION_BYTES / (64 << 10));
    let mut publisher = Pub::new(&context).unwrap();
    let (endpoint, mut events) =
        (publisher.bind("tcp://127.0.0.1:*").unwrap(), publisher.monitor().unwrap());
    let topic = |number: usize| [&number.to_le_bytes()[..], &[0; TOPIC - 8]].concat();
    let join = |numbers: std::ops::Range<usize>| {
        let mut subscriber = Sub::new(&context).unwrap();
        subscriber.configure(patient).and(subscriber.configure(|it| it.reconnect = None)).unwrap();
        subscriber.connect(&endpoint).unwrap();
        numbers.for_each(|it| subscriber.subscribe(topic(it)).unwrap());
        subscriber
    };
    let (all, mut subscribers) = (MAX_SUBSCRIPTION_BYTES / (64 << 10), Vec::new());
    for first in (0..all).step_by(each) {
        let subscriber = subscribers.push_mut(join(first..first + each));
        reach(&mut publisher, subscriber, &topic(first + each - 1));
    }
    let _another = join(all..all + 2);
    let mut events = std::iter::from_fn(|| events.next_timeout(PATIENCE));
    assert!(events.any(|it| matches!(it.what, Happened::Disconnected(_))));
}

/// So many dealers connect, and each connection carries one message.
fn peers(count: usize) {
    let context = Context::new().unwrap();
    let mut router = Router::new(&context).unwrap();
    router.configure(patient).unwrap();
    let endpoint = router.bind("tcp://127.0.0.1:*").unwrap();
    let mut dealers: Vec<_> = (0..count).map(|_| Dealer::new(&context).unwrap()).collect();
    for dealer in &mut dealers {
        dealer.connect(&endpoint).and_then(|()| dealer.send("here")).unwrap();
    }
    let names: HashSet<_> = (0..count).map(|_| router.recv_parts().unwrap()[0].to_vec()).collect();
    assert_eq!(names.len(), count);
}
