use std::time::Duration;

use farlane::lock::limits::*;
use farlane::lock::{self, Client, Guard, Options, Request, Server, ServerOptions};
use farlane::{Domain, Event, Events, Poller};

use crate::Case::{self, Edge, Growth, Vast};
use crate::{PATIENCE, refused};

pub const CASES: &[(&str, Case)] = &[
    ("name", Edge(name)),
    ("lease", Edge(lease)),
    ("setting", Edge(setting)),
    #[cfg(feature = "switch")]
    ("switch", Edge(switch)),
    ("listing", Edge(listing)),
    ("sessions", Edge(sessions)),
    ("holds_at_a_node", Vast(holds_at_a_node)),
    ("holds", Growth(CLIENT_CLAIMS, holds)),
    ("waits", Growth(500_000, waits)),
    ("clients", Growth(500, clients)),
];

const ADDRESS: &str = "far:///";

fn start() -> Server {
    let server = Server::start("locks", &ServerOptions::default()).unwrap();
    server.listen("far:///.node").unwrap();
    server
}

fn connect(lease: Duration) -> lock::Result<Client> {
    Client::connect(ADDRESS, &Options::new().lease(lease).timeout(PATIENCE))
}

fn hold(client: &Client, count: usize) -> Vec<Guard> {
    let asked = Vec::from_iter((0..count as u64).map(|it| client.request(Request::exclusive(it))));
    asked.into_iter().map(|it| it.wait().unwrap()).collect()
}

fn name() {
    let (_server, name) = (start(), "n".repeat(MAX_NAME + 1));
    let client = connect(*LEASES.end()).unwrap();
    client.acquire(Request::exclusive(&name[1..])).unwrap().release().unwrap();
    refused(client.acquire(Request::exclusive(&*name)), MAX_NAME);
}

fn lease() {
    let (_server, step) = (start(), Duration::from_millis(1));
    for (lease, beyond) in
        [(*LEASES.start(), *LEASES.start() - step), (*LEASES.end(), *LEASES.end() + step)]
    {
        connect(lease).unwrap();
        refused(connect(beyond), format_args!("{lease:?}"));
    }
}

fn setting() {
    let (server, mut options) = (start(), ServerOptions::default());
    options.per_client = MAX_CLIENT_CLAIMS;
    server.reconfigure(&options).unwrap();
    options.per_client += 1;
    refused(server.reconfigure(&options), MAX_CLIENT_CLAIMS);
}

/// What is within the limits gets as far as looking for its interface.
#[cfg(feature = "switch")]
fn switch() {
    let start = |slots, servers| {
        let mut options = lock::SwitchOptions::default();
        options.slots = slots;
        lock::Switch::start("absent0", &vec!["far://127.0.0.1"; servers], &options)
    };
    refused(start(MAX_SWITCH_SLOTS, MAX_SWITCH_SERVERS), "absent0");
    refused(start(MAX_SWITCH_SLOTS + 1, 1), MAX_SWITCH_SLOTS);
    refused(start(1, MAX_SWITCH_SERVERS + 1), MAX_SWITCH_SERVERS);
}

fn listing() {
    let (_server, client) = (start(), connect(*LEASES.end()).unwrap());
    let list = || lock::list(ADDRESS, "", &Options::new()).map(|it| (it.entries.len(), it.omitted));
    let longest = |it| client.acquire(Request::exclusive(&*format!("{it:\"^MAX_NAME$}"))).unwrap();
    let _held = Vec::from_iter((0..MAX_LISTED).map(longest));
    assert_eq!(list().unwrap(), (MAX_LISTED, 0));
    let _another = longest(MAX_LISTED);
    assert_eq!(list().unwrap(), (MAX_LISTED, 1));
}

fn holds(count: usize) {
    let (_server, client) = (start(), connect(*LEASES.end()).unwrap());
    let held = hold(&client, count);
    if count == CLIENT_CLAIMS {
        refused(client.acquire(Request::exclusive("another")), CLIENT_CLAIMS);
    }
    assert!(held.iter().all(Guard::is_held));
}

fn holds_at_a_node() {
    let (server, mut options) = (start(), ServerOptions::default());
    options.per_client = MAX_CLIENT_CLAIMS;
    server.reconfigure(&options).unwrap();
    let take = |first: usize| {
        let client = connect(*LEASES.end()).unwrap();
        let ask = |it| client.request(Request::exclusive(it as u64));
        let asked = Vec::from_iter((first..first + MAX_CLIENT_CLAIMS).map(ask));
        Vec::from_iter(asked.into_iter().map(|it| it.wait().unwrap()))
    };
    let mut held = Vec::from_iter((0..MAX_CLAIMS).step_by(MAX_CLIENT_CLAIMS).map(take));
    let another = connect(*LEASES.end()).unwrap();
    refused(another.acquire(Request::exclusive("another")), MAX_CLAIMS);
    held[0].pop().unwrap().release().unwrap();
    another.acquire(Request::exclusive("another")).unwrap().release().unwrap();
}

/// So many clients would take more threads and descriptors than a process has. A lease that was got over
/// the network outlives its connection, so each of these only asks for one.
fn sessions() {
    const AT_ONCE: usize = 128;
    let server = start();
    let address = server.listen("far://127.0.0.1:0?lane=tcp").unwrap().to_string();
    let (domain, mut poller, mut events) =
        (Domain::new().unwrap(), Poller::new().unwrap(), Events::new());
    let hello = r#"{"lock":1,"request":"session","lease_ms":60000,"datagrams":false}"#;
    let options = farlane::Options::new().greeting(hello.as_bytes().to_vec()).timeout(PATIENCE);
    let (mut asked, mut welcomed) = (0, 0);
    while welcomed < MAX_CLIENTS {
        while asked < MAX_CLIENTS.min(welcomed + AT_ONCE) {
            poller.connect(&domain, &address, &options).unwrap();
            asked += 1;
        }
        poller.poll(&mut events, None).unwrap();
        for event in &mut events {
            if let Event::Message { connection, message } = event {
                assert!(message.starts_with(br#"{"response":"welcome""#));
                poller.abort(connection);
                welcomed += 1;
            }
        }
    }
    refused(connect(*LEASES.end()), MAX_CLIENTS);
}

/// So many wait for one lock, and get it in turn.
fn waits(count: usize) {
    let (_server, client) = (start(), connect(*LEASES.end()).unwrap());
    let line = Vec::from_iter((0..count).map(|_| client.request(Request::exclusive(1))));
    assert!(line.into_iter().map(|it| it.wait().unwrap().token()).is_sorted());
}

fn clients(count: usize) {
    let _server = start();
    let clients = Vec::from_iter((0..count).map(|_| connect(*LEASES.end()).unwrap()));
    let held = Vec::from_iter(clients.iter().map(|it| it.acquire(Request::shared(1)).unwrap()));
    assert!(held.iter().all(Guard::is_held));
}
