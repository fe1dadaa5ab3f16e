use std::thread;

use farlane::limits::*;
use farlane::{Address, Block, Connection, Domain, Event, Events, Options, Poller, Rights};

use crate::Case::{self, Edge, Growth, Vast};
use crate::{PATIENCE, refused, sparse};

pub const CASES: &[(&str, Case)] = &[
    ("addresses", Edge(addresses)),
    ("greeting", Edge(greeting)),
    ("credit", Edge(credit)),
    ("message_on_shm", Vast(|| message("shm"))),
    ("message_on_tcp", Vast(|| message("tcp"))),
    ("blocks_on_shm", Growth(MAX_BLOCKS, |count| blocks("shm", count))),
    ("blocks_on_tcp", Growth(MAX_BLOCKS, |count| blocks("tcp", count))),
    ("connections_on_shm", Growth(1000, |count| connections("shm", count))),
    ("connections_on_tcp", Growth(1000, |count| connections("tcp", count))),
];

/// The end that has connected, and the one that has listened.
fn pair(options: &Options) -> farlane::Result<[Connection; 2]> {
    let domain = Domain::new()?;
    let mut listener = domain.listen_with("far://127.0.0.1:0", options)?;
    let near = domain.connect_with(&listener.address().to_string(), options)?;
    Ok([near, listener.accept_timeout(PATIENCE)?])
}

fn addresses() {
    let named = |len| format!("far:///{}", "n".repeat(len));
    let (domain, longest) = (Domain::new().unwrap(), named(MAX_NAME));
    let _listener = domain.listen(&longest).unwrap();
    assert_eq!(domain.connect(&longest, PATIENCE).unwrap().info().name.len(), MAX_NAME);
    refused(domain.listen(&named(MAX_NAME + 1)), MAX_NAME);

    let hosts = |count| Vec::from_iter((1..=count).map(|it| format!("127.0.0.{it}"))).join(",");
    let parsed = |count| format!("far://{}/name", hosts(count)).parse::<Address>();
    assert!(parsed(MAX_ADDRESS_HOSTS).unwrap().to_string().contains("127.0.0.64"));
    refused(parsed(MAX_ADDRESS_HOSTS + 1), MAX_ADDRESS_HOSTS);
}

fn greeting() {
    let with = |len| pair(&Options::new().greeting(vec![0xff; len]));
    for end in with(MAX_GREETING).unwrap() {
        assert_eq!(end.info().greeting, [0xff; MAX_GREETING]);
    }
    refused(with(MAX_GREETING + 1), MAX_GREETING);
}

fn credit() {
    let with = |messages, bytes| pair(&Options::new().credit(messages, bytes));
    let [mut near, mut far] = with(MAX_CREDIT_MESSAGES, MAX_CREDIT_BYTES).unwrap();
    near.set_timeout(Some(PATIENCE));
    (0..MAX_CREDIT_MESSAGES).for_each(|it| near.send(&it.to_le_bytes()).unwrap());
    (0..MAX_CREDIT_MESSAGES).for_each(|it| assert_eq!(*far.receive().unwrap(), it.to_le_bytes()));
    refused(with(MAX_CREDIT_MESSAGES + 1, 1), MAX_CREDIT_MESSAGES);
    refused(with(1, MAX_CREDIT_BYTES + 1), MAX_CREDIT_BYTES);
}

fn message(lane: &str) {
    let (domain, bytes) = (Domain::new().unwrap(), sparse(MAX_MESSAGE + 1));
    let mut listener = domain.listen(&format!("far://127.0.0.1:0?lane={lane}")).unwrap();
    let mut near = domain.connect(&listener.address().to_string(), PATIENCE).unwrap();
    let mut far = listener.accept_timeout(PATIENCE).unwrap();
    refused(near.send(&bytes), MAX_MESSAGE);
    near.send(&bytes[1..]).unwrap();
    assert!(*far.receive().unwrap() == bytes[1..]);
}

/// Writes so many words in reverse order, in one operation.
fn blocks(lane: &str, count: usize) {
    let domain = Domain::new().unwrap();
    let region = domain.allocate(8 * count, Rights::REMOTE_WRITE).unwrap();
    let published = domain.publish(&format!("far://127.0.0.1:0/r?lane={lane}"), &region).unwrap();
    let mut remote = domain.open(&published.address().to_string(), PATIENCE).unwrap();
    assert_eq!(remote.lane().name(), lane);
    let (connection, import) = remote.parts();
    let block = |it| Block { local: 8 * it, remote: 8 * (count - 1 - it) as u64, len: 8 };
    let mut blocks = Vec::from_iter((0..count).map(block));
    let words = Vec::from_iter((0..count).flat_map(usize::to_le_bytes));
    connection.write_blocks(import, &blocks, &words).unwrap();
    connection.flush().unwrap();
    assert!(region.to_vec(..).unwrap().chunks(8).eq(words.chunks(8).rev()));
    if count == MAX_BLOCKS {
        blocks.push(blocks[0]);
        refused(connection.write_blocks(import, &blocks, &words), MAX_BLOCKS);
    }
}

/// Opens so many between two pollers, and sends a message on each.
fn connections(lane: &str, count: usize) {
    let (domain, options) = (Domain::new().unwrap(), Options::new().timeout(PATIENCE));
    let [mut near, mut far] = [(); 2].map(|()| Poller::new().unwrap());
    let (_, address) =
        far.listen(&domain, &format!("far://127.0.0.1:0?lane={lane}"), &options).unwrap();
    let next = |poller: &mut Poller, events: &mut Events| loop {
        match events.next() {
            Some(event) => break event,
            None => poller.poll(events, None).unwrap(),
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut events = Events::new();
            let all = std::iter::repeat_with(|| next(&mut far, &mut events));
            all.filter(|it| matches!(it, Event::Message { .. })).take(count).for_each(drop);
        });
        let mut events = Events::new();
        for _ in 0..count {
            let id = near.connect(&domain, &address.to_string(), &options).unwrap();
            let event = next(&mut near, &mut events);
            assert!(matches!(event, Event::Connected { .. }), "{event:?}");
            near.send(id, b"here").unwrap();
        }
    });
}
