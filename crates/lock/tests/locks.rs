//! Real clients and a real server in one process, on each transport.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use farlane_fabric::Lane;
use farlane_fabric::auth::{Access, Credential, Permit, Resource};
use farlane_lock::limits::MAX_NAME;
use farlane_lock::{
    Client, Error, Mode, Options, Priority, Quota, Request, Server, ServerOptions, Transport,
};

/// A wait that only a hang outlasts.
const PATIENCE: Duration = Duration::from_secs(60);

struct Rig {
    server: Option<Server>,
    options: ServerOptions,
    address: String,
    /// What the server adds to its address.
    auth: String,
    place: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        Self::with(ServerOptions::default(), &[])
    }

    /// Each tenant may take the locks that start with its name, and share `common`.
    fn with(options: ServerOptions, tenants: &[&str]) -> Self {
        // An address of its own, so that no other case takes the port while the server is down.
        static RIGS: AtomicU64 = AtomicU64::new(1);
        let ([.., a, b], c) =
            (std::process::id().to_be_bytes(), RIGS.fetch_add(1, Ordering::Relaxed));
        let (address, place) = (format!("far://127.{a}.{b}.{c}:0/"), tempfile::tempdir().unwrap());
        let mut rig = Self { server: None, options, address, auth: "none".into(), place };
        let mut authority = Credential::new().unwrap();
        for tenant in tenants {
            let permits = [(&*format!("{tenant}*"), Access::Write), ("common", Access::Read)]
                .map(|(pattern, access)| Permit::new(Resource::Lock, pattern, access).unwrap());
            rig.save(tenant, &authority.issue(tenant, &permits).unwrap());
            rig.auth = rig.save("owner", &authority);
        }
        rig.start();
        rig
    }

    fn save(&self, name: &str, credential: &Credential) -> String {
        let path = self.place.path().join(name);
        std::fs::write(&path, credential.to_text()).unwrap();
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600))
            .unwrap();
        path.to_str().unwrap().into()
    }

    fn start(&mut self) {
        let server = Server::start(self.place.path().join("locks"), &self.options).unwrap();
        self.address =
            server.listen(&format!("{}?auth={}", self.address, self.auth)).unwrap().to_string();
        self.server = Some(server);
    }

    fn connect(&self, lane: &str, options: Options) -> Client {
        Client::connect(
            &format!("{}?lane={lane}&auth={}", self.address, self.auth),
            &options.timeout(PATIENCE),
        )
        .unwrap()
    }

    fn address_for(&self, tenant: &str) -> String {
        format!("{}?auth={}", self.address, self.place.path().join(tenant).display())
    }

    /// Each claim's lock, and whether it is held.
    fn claims(&self) -> Vec<(String, bool)> {
        let listing = farlane_lock::list(
            &format!("{}?auth={}", self.address, self.auth),
            "",
            &Options::new(),
        );
        listing.unwrap().entries.into_iter().map(|it| (it.lock, it.token.is_some())).collect()
    }

    fn await_claims(&self, count: usize) {
        let start = Instant::now();
        while self.claims().len() != count {
            assert!(start.elapsed() < PATIENCE, "{:?}", self.claims());
            thread::sleep(Duration::from_millis(2));
        }
    }
}

/// Runs a case with a server of its own for each way to reach it.
fn on_each_transport(case: impl Fn(&mut Rig, &dyn Fn(&Rig, Duration) -> Client)) {
    for (lane, transport) in [
        (Lane::Shm, Transport::Fabric),
        (Lane::Tcp, Transport::Udp),
        (Lane::Tcp, Transport::Fabric),
    ] {
        println!("{transport:?} on {lane}");
        case(&mut Rig::new(), &|rig, lease| {
            let client = rig.connect(lane.name(), Options::new().transport(transport).lease(lease));
            assert_eq!(client.transport(), Some((transport, lane)));
            client
        });
    }
}

#[test]
fn threads_take_turns_under_rising_tokens() {
    on_each_transport(|rig, connect| {
        let (clients, last) = ([(); 2].map(|()| connect(rig, PATIENCE)), AtomicU64::new(0));
        let take_turns = |client: &Client| {
            for _ in 0..300 {
                let guard = client.acquire(Request::exclusive("counter")).unwrap();
                assert!(last.swap(guard.token(), Ordering::SeqCst) < guard.token());
                thread::yield_now();
                assert_eq!(last.load(Ordering::SeqCst), guard.token());
            }
        };
        thread::scope(|scope| {
            clients.iter().chain(&clients).for_each(|it| _ = scope.spawn(|| take_turns(it)))
        });
        rig.await_claims(0);
    });
}

#[test]
fn waiters_are_served_by_priority_and_then_in_order_with_readers_together() {
    on_each_transport(|rig, connect| {
        let client = connect(rig, PATIENCE);
        let holder = client.acquire(Request::exclusive(7)).unwrap();
        let [low, first, second, writer, urgent] = [
            Request::exclusive(7).priority(Priority::Low),
            Request::shared(7),
            Request::shared("7"),
            Request::exclusive(7),
            Request::exclusive(7).priority(Priority::High),
        ]
        .map(|request| client.request(request));
        rig.await_claims(6);
        holder.release().unwrap();
        urgent.wait().unwrap().release().unwrap();
        let readers = [first.wait().unwrap(), second.wait().unwrap()];
        assert!(client.try_acquire(Request::shared(7)).unwrap().is_none(), "a writer is waiting");
        drop(readers);
        let writer = writer.wait().unwrap();
        assert!(!low.is_ready());
        drop(writer);
        low.wait().unwrap().release().unwrap();
    });
}

#[test]
fn a_deadline_and_a_cancel_that_crosses_its_grant_leave_nothing_held() {
    on_each_transport(|rig, connect| {
        let [one, other] = [(); 2].map(|()| connect(rig, PATIENCE));
        let held = one.acquire(Request::exclusive("x")).unwrap();
        let impatient = Request::exclusive("x").timeout(Duration::from_millis(20));
        assert_eq!(other.acquire(impatient).unwrap_err(), Error::TimedOut);
        drop(held);
        for _ in 0..500 {
            drop((
                one.acquire(Request::exclusive("x")).unwrap(),
                other.request(Request::exclusive("x")),
            ));
        }
        rig.await_claims(0);
    });
}

#[test]
fn sets_in_any_order_never_deadlock_and_are_all_or_nothing() {
    on_each_transport(|rig, connect| {
        let take = |names: [&'static str; 3], client: Client| {
            (0..200).for_each(|_| {
                assert_eq!(client.acquire_all(names.map(Request::exclusive)).unwrap().len(), 3)
            });
        };
        thread::scope(|scope| {
            for names in [["a", "b", "1"], ["1", "b", "a"], ["b", "1", "a"]] {
                let client = connect(rig, PATIENCE);
                scope.spawn(move || take(names, client));
            }
        });
        let client = connect(rig, PATIENCE);
        let twice = client.acquire_all([Request::shared("z"), Request::exclusive("z")]).unwrap();
        let set = ["a", "z"].map(|name| Request::shared(name).timeout(Duration::from_millis(50)));
        assert_eq!((twice.len(), client.acquire_all(set).unwrap_err()), (1, Error::TimedOut));
        rig.await_claims(1);
    });
}

#[test]
fn a_holder_and_a_waiter_outlast_many_leases_without_a_call() {
    on_each_transport(|rig, connect| {
        let lease = Duration::from_secs(1);
        let (holder, waiter) = (connect(rig, lease), connect(rig, lease));
        let (held, pending) =
            (holder.acquire(Request::exclusive(1)).unwrap(), waiter.request(Request::exclusive(1)));
        assert!(!held.lost().wait_timeout(lease * 5 / 2));
        held.release().unwrap();
        assert!(pending.wait().unwrap().is_held());
    });
}

#[test]
fn a_lease_that_ends_fails_the_wait_tells_the_holder_and_is_not_revived() {
    on_each_transport(|rig, connect| {
        let client = connect(rig, Duration::from_secs(1));
        let (held, pending) =
            (client.acquire(Request::exclusive(1)).unwrap(), client.request(Request::exclusive(1)));
        rig.server = None;
        assert!(held.lost().wait_timeout(PATIENCE));
        assert_eq!(pending.wait().unwrap_err(), Error::LeaseEnded);
        rig.start();
        let again = client.acquire(Request::exclusive(1)).unwrap();
        assert!(again.token() > held.token() && !held.is_held());
        assert_eq!(held.release(), Err(Error::LeaseEnded));
        assert_eq!(rig.claims(), [("1".into(), true)], "a late release frees nothing else");
    });
}

#[test]
fn holds_and_the_order_of_waits_survive_restarts() {
    on_each_transport(|rig, connect| {
        let clients = [(); 4].map(|()| connect(rig, PATIENCE));
        let held: Vec<_> = (0..3000).map(|id| clients[0].request(Request::exclusive(id))).collect();
        let mut held: Vec<_> = held.into_iter().map(|it| it.wait().unwrap()).collect();
        let waits = [3, 2, 1].map(|index| {
            (clients[index].request(Request::exclusive(2999)), rig.await_claims(3004 - index)).0
        });
        for _ in 0..2 {
            rig.server = None;
            rig.start();
            // This is granted only once they are all back, long before their leases end.
            connect(rig, PATIENCE).acquire(Request::exclusive("other")).unwrap().release().unwrap();
            assert_eq!(rig.claims().len(), 3003);
        }
        let mut last = held.pop().unwrap();
        for pending in waits {
            let token = last.token();
            last.release().unwrap();
            last = pending.wait().unwrap();
            assert!(last.token() > token);
        }
        assert!(held.iter().all(|guard| guard.is_held()));
    });
}

#[tokio::test]
async fn tasks_on_one_thread_wait_for_each_other() {
    let rig = Rig::new();
    for lane in ["shm", "tcp"] {
        let client = rig.connect(lane, Options::new());
        let held = client.request(Request::exclusive("a")).await.unwrap();
        let brief = Request::shared("a").timeout(Duration::from_millis(30));
        assert_eq!(client.request(brief).await.unwrap_err(), Error::TimedOut);
        let other = client.clone();
        let waiter =
            tokio::spawn(
                async move { other.request_all(["b", "a"].map(Request::exclusive)).await },
            );
        assert!(tokio::time::timeout(Duration::from_millis(50), held.lost()).await.is_err());
        drop(held);
        assert_eq!(waiter.await.unwrap().unwrap().len(), 2);
    }
}

#[test]
fn names_are_kept_whole_and_bad_ones_refused() {
    on_each_transport(|rig, connect| {
        let client = connect(rig, PATIENCE);
        let long = "x".repeat(MAX_NAME - 1);
        let names =
            ["42".into(), "042".into(), "jobs/ü".into(), format!("{long}a"), format!("{long}b")];
        let _held = client.acquire_all(names.clone().map(Request::exclusive)).unwrap();
        assert_eq!(rig.claims(), names.map(|name| (name, true)));
        for bad in ["", "a\nb", &format!("{long}ab")] {
            assert!(matches!(client.acquire(Request::exclusive(bad)), Err(Error::Invalid(_))));
        }
    });
}

#[test]
fn a_tenant_has_its_permits_and_its_quota() {
    let (mut options, mut quota) = (ServerOptions::default(), Quota::default());
    (quota.locks, quota.clients, options.per_client) = (3, 2, 2);
    options.quotas.insert("alice".into(), quota);
    let rig = Rig::with(options.clone(), &["alice", "bob"]);
    let connect = |tenant| Client::connect(&rig.address_for(tenant), &Options::new());
    let [alice, again, bob] = ["alice", "alice", "bob"].map(|it| connect(it).unwrap());
    let refusal =
        |client: &Client, name: &str, mode| client.acquire(Request::new(name, mode)).unwrap_err();
    assert!(matches!(connect("alice"), Err(Error::Limit(_))));
    assert!(refusal(&alice, "bob-1", Mode::Shared).to_string().contains("--lock \"bob-1\""));
    assert!(matches!(refusal(&alice, "common", Mode::Exclusive), Error::Refused(_)));

    let _two =
        alice.acquire_all([Request::exclusive("alice-1"), Request::shared("common")]).unwrap();
    assert!(refusal(&alice, "alice-2", Mode::Shared).to_string().contains("this client has 2"));
    let _third = again.acquire(Request::exclusive("alice-2")).unwrap();
    assert!(refusal(&again, "alice-3", Mode::Shared).to_string().contains("this tenant has 3"));
    let seen = farlane_lock::list(&rig.address_for("bob"), "", &Options::new()).unwrap().entries;
    assert!(seen.len() == 1 && seen[0].lock == "common");

    // At one a second, the third is held back until the rate is lifted.
    quota.rate = NonZeroU32::new(1);
    options.quotas = [("bob".into(), quota)].into();
    rig.server.as_ref().unwrap().reconfigure(&options).unwrap();
    while bob.try_acquire(Request::exclusive("bob-1")).unwrap().is_some() {}
    let held_back = bob.request(Request::exclusive("bob-1"));
    again.acquire(Request::exclusive("alice-3")).unwrap().release().unwrap();
    held_back.wait().unwrap().release().unwrap();
}

#[test]
fn a_server_without_udp_is_reached_by_the_fabric() {
    let mut options = ServerOptions::default();
    options.udp = false;
    let rig = Rig::with(options, &[]);
    assert_eq!(
        rig.connect("tcp", Options::new()).transport(),
        Some((Transport::Fabric, Lane::Tcp))
    );
    let insisting = Client::connect(
        &format!("{}?auth=none", rig.address),
        &Options::new().transport(Transport::Udp),
    );
    assert!(insisting.unwrap_err().to_string().contains("takes no UDP"));
}

#[test]
fn a_directory_of_version_1_gives_higher_tokens_after_its_leases() {
    let mut rig = Rig::new();
    rig.server = None;
    let path = rig.place.path().join("locks/sessions.json");
    let ticket = "ab".repeat(16);
    std::fs::write(
        &path,
        format!(r#"{{"version":1,"epoch":9,"sessions":[{{"ticket":"{ticket}","lease_ms":700}}]}}"#),
    )
    .unwrap();
    let start = Instant::now();
    rig.start();
    let guard = rig.connect("shm", Options::new()).acquire(Request::exclusive(1)).unwrap();
    assert!(guard.token() >> 40 == 10 && start.elapsed() >= Duration::from_millis(700));

    let complaint = || {
        Server::start(path.parent().unwrap(), &ServerOptions::default()).unwrap_err().to_string()
    };
    assert!(complaint().contains("another server"));
    drop(guard);
    rig.server = None;
    for (text, words) in
        [("{\"version\":2}", "upgrade"), ("{\"version\":1", "damaged"), ("", "damaged")]
    {
        std::fs::write(&path, text).unwrap();
        assert!(complaint().contains(words), "{text}");
    }
}

#[test]
fn no_bytes_upset_a_server() {
    let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(8));
    let held = rig.connect("tcp", Options::new()).acquire(Request::exclusive("kept")).unwrap();
    let (udp, domain) =
        (std::net::UdpSocket::bind("127.0.0.1:0").unwrap(), farlane_fabric::Domain::new().unwrap());
    let greeting = r#"{"lock":1,"request":"session","lease_ms":60000,"datagrams":false}"#;
    for _ in 0..20 {
        let options = farlane_fabric::Options::new().greeting(greeting);
        let mut connection =
            domain.connect_with(&format!("{}?auth=none&lane=shm", rig.address), &options).unwrap();
        assert!(connection.receive().unwrap().starts_with(b"{\"response\":\"welcome\""));
        for _ in 0..200 {
            let len = 32 * random.usize(1..9) + usize::from(random.u8(..) == 0);
            let byte = || [0, 0, 0, 1, 1, 2, 3, 4, 5, random.u8(7..)][random.usize(..10)];
            let bytes: Vec<_> = std::iter::repeat_with(byte).take(len).collect();
            udp.send_to(&bytes, rig.address.trim_start_matches("far://").trim_end_matches('/'))
                .unwrap();
            let _ = connection.send(&bytes);
        }
    }
    held.release().unwrap();
    rig.connect("shm", Options::new())
        .acquire(Request::exclusive("kept"))
        .unwrap()
        .release()
        .unwrap();
}
