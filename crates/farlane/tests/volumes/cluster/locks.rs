//! Locks that move between nodes.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use farlane::lock::{self, Client, Error, Guard, Request};
use rustix::process::Signal;

use super::Site;
use crate::harness::*;

cases![
    any_node_leads_to_every_lock_and_etcd_hears_of_none,
    a_killed_nodes_holders_keep_their_locks_and_its_waiters_their_turns,
    a_stopped_node_grants_nothing_when_it_resumes,
    nodes_come_and_go_under_load,
    a_node_that_etcd_drops_early_is_waited_for,
    an_absent_holder_is_waited_for,
    without_a_quorum_volumes_work_and_locks_wait,
    a_switch_follows_the_shards,
];

/// Long enough for a failover on a machine that is busy with other cases.
const LEASE: Duration = Duration::from_secs(10);

fn hold(client: &Client, locks: &[u64]) -> Vec<Guard> {
    locks.iter().map(|&lock| client.acquire(Request::exclusive(lock)).unwrap()).collect()
}

fn is_busy(client: &Client, lock: u64) -> bool {
    client.try_acquire(Request::shared(lock)).unwrap().is_none()
}

fn any_node_leads_to_every_lock_and_etcd_hears_of_none() {
    let site = Site::new(3, "");
    site.settle();
    assert!((0..3).all(|node| site.status_of(node)["shards"].as_array().unwrap().len() > 50));
    let (locks, lease) = (Vec::from_iter(0..100), lock::limits::LEASE);
    let (first, second) = (site.client(0, "shm", lease), site.client(1, "tcp", lease));
    let _held = hold(&first, &locks);
    assert!(locks.iter().all(|&lock| is_busy(&second, lock)));
    assert_eq!(results(&format!("farlane locks --json --node {}", site.ports[2])).len(), 100);

    let (before, all) =
        (site.etcd.revision(), format!("{}:1,{}", super::site::own_host(), site.ports.join(",")));
    (100..5000)
        .for_each(|lock| second.acquire(Request::exclusive(lock)).unwrap().release().unwrap());
    sh(&format!("for name in a b c d e f g h; do farlane lock $name --node {all} -- true; done"));
    fails(&format!("farlane lock 7 --timeout 0 --node {all} -- true"), 1, "");
    assert_eq!(site.etcd.revision(), before);
}

fn a_killed_nodes_holders_keep_their_locks_and_its_waiters_their_turns() {
    let mut site = Site::new(3, "");
    for (victim, lane) in [(0, "tcp"), (1, "shm")] {
        site.settle();
        let ([holder, waiter], locks) =
            ([(); 2].map(|()| site.client(victim, lane, LEASE)), site.locks_at(victim, 40));
        let mut held = hold(&holder, &locks);
        let waits: Vec<_> = (0..5).map(|_| waiter.request(Request::exclusive(locks[0]))).collect();
        assert!(is_busy(&waiter, locks[0]));

        site.node(victim).kill();
        eventually("it was down", || site.status_of(victim)["state"] == "down");
        site.settle();
        assert!(
            held.iter().all(Guard::is_held) && locks.iter().all(|&lock| is_busy(&waiter, lock))
        );
        let mut token = held[0].token();
        held.remove(0).release().unwrap();
        for wait in waits {
            let guard = wait.wait().unwrap();
            assert!(guard.token() > token && guard.token() >> 40 > held[0].token() >> 40);
            token = guard.token();
        }
        // Its shards go back to it, with their holders.
        site.start(victim);
        site.settle();
        assert_eq!(site.locks_at(victim, 40), locks);
        assert!(
            held.iter().all(Guard::is_held)
                && locks[1..].iter().all(|&lock| is_busy(&waiter, lock))
        );
    }
}

fn a_stopped_node_grants_nothing_when_it_resumes() {
    let mut site = Site::new(2, "");
    site.settle();
    let (lock, lease) = (site.locks_at(0, 1)[0], Duration::from_secs(1));
    let (late, other) = (site.client(0, "shm", LEASE), site.client(1, "tcp", lease));
    let first = hold(&late, &[lock]).remove(0).token();
    site.node(0).signal(Signal::STOP);
    // This waits in the stopped node's ring, and then moves with its shard.
    let pending = late.request(Request::exclusive(lock));
    let guard = pending.wait().unwrap();
    assert!(guard.token() >> 40 > first >> 40);

    site.node(0).signal(Signal::CONT);
    site.node(0).logs("joins again");
    eventually("it served again", || site.status_of(0)["shards"] != serde_json::json!([]));
    site.settle();
    assert!(guard.is_held() && is_busy(&other, lock));
}

fn a_node_that_etcd_drops_early_is_waited_for() {
    let site = Site::new(2, "");
    site.settle();
    let (lock, lease) = (site.locks_at(0, 1)[0], Duration::from_secs(1));
    let client = site.client(1, "tcp", lease);
    site.client(0, "tcp", lease).acquire(Request::exclusive(lock)).unwrap().release().unwrap();
    let dropped = std::time::Instant::now();
    sh(&site.etcd.ctl("del --prefix /farlane/main/members/"));
    site.nodes.iter().flatten().for_each(|node| node.logs("joins again"));
    eventually("it was granted", || client.acquire(Request::exclusive(lock)).is_ok());
    assert!(dropped.elapsed() > lock::cluster::MANDATE + lease * 9 / 10);
}

fn nodes_come_and_go_under_load() {
    let (mut site, is_over) = (Site::new(1, ""), AtomicBool::new(false));
    let clients = ["shm", "tcp", "tcp"].map(|lane| site.client(0, lane, LEASE));
    let kept = hold(&clients[0], &Vec::from_iter(1000..1300));
    // The last token of each lock, which is odd while it is held.
    let (marks, grants) = ([const { AtomicU64::new(0) }; 32], AtomicU64::new(0));
    let work = |client: &Client| {
        while !is_over.load(Ordering::Relaxed) {
            let lock = fastrand::usize(..marks.len());
            let guard = client.acquire(Request::exclusive(lock as u64)).unwrap();
            let last = marks[lock].swap(guard.token() * 2 + 1, Ordering::SeqCst);
            assert!(last % 2 == 0 && last / 2 < guard.token(), "{last} and then {}", guard.token());
            std::thread::sleep(Duration::from_micros(200));
            marks[lock].store(guard.token() * 2, Ordering::SeqCst);
            guard.release().unwrap();
            grants.fetch_add(1, Ordering::Relaxed);
        }
    };
    let get_on = || {
        let before = grants.load(Ordering::Relaxed);
        eventually("the clients got on", || grants.load(Ordering::Relaxed) > before + 300);
    };
    std::thread::scope(|scope| {
        clients.iter().for_each(|client| _ = scope.spawn(|| work(client)));
        let _end = scopeguard(&is_over);
        fails(&format!("farlane cluster drain {0} --node {0}", site.ports[0]), 1, "no other node");
        sh(&format!("farlane cluster resume {0} --node {0}", site.ports[0]));
        for _ in 0..2 {
            site.add();
            get_on();
        }
        assert_says(
            sh(&format!("farlane cluster drain {} --node {}", site.ports[0], site.ports[1])),
            "drained",
        );
        assert_eq!(site.status_of(0)["shards"], serde_json::json!([]));
        get_on();
        site.node(1).stop();
        get_on();
        assert_eq!(site.status_of(2)["shards"].as_array().unwrap().len(), 256);
        sh(&format!("farlane cluster resume {} --cluster {}", site.ports[0], site.etcd.url()));
        get_on();
    });
    assert!(kept.iter().all(Guard::is_held) && (1000..1300).all(|lock| is_busy(&clients[1], lock)));
}

/// Sets a flag when it is dropped, so that threads end even if the case fails.
fn scopeguard(flag: &AtomicBool) -> impl Drop {
    struct Setter<'a>(&'a AtomicBool);
    impl Drop for Setter<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    Setter(flag)
}

fn an_absent_holder_is_waited_for() {
    for seconds in [5, 9] {
        let mut site = Site::new(2, "");
        let owner = |site: &Site| {
            (0..2).find(|&node| {
                site.status_of(node)["shards"]
                    .as_array()
                    .unwrap()
                    .contains(&lock::cluster::shard_of(&"x".into()).into())
            })
        };
        let victim = owner(&site).unwrap();
        let client = site.client(1 - victim, "tcp", Duration::from_secs(2));
        let mut sitter = crate::bank::start_role(
            "",
            &format!("sitter {} {seconds}", site.address(victim, "?lane=tcp")),
        );
        sitter.address();
        let stopped = std::time::Instant::now();
        sitter.signal(Signal::STOP);
        site.node(victim).kill();
        eventually("it had a new owner", || owner(&site) == Some(1 - victim));
        let _guard = client.acquire(Request::exclusive("x")).unwrap();
        // It renewed a tenth of a lease before at the earliest, and trusts nine tenths.
        assert!(stopped.elapsed() > Duration::from_secs(seconds) * 8 / 10);
        drop(site);
        sh("rm -rf etcd? data*");
    }
}

fn without_a_quorum_volumes_work_and_locks_wait() {
    let mut site = Site::new(2, "");
    sh(&format!("farlane volume create disk --size 1M --node {}", site.ports[0]));
    let client = site.client(0, "tcp", Duration::from_secs(6));
    let guard = hold(&client, &[1]).remove(0);
    let mut open = farlane::store::Volume::open(&site.address(1, "disk"), &options()).unwrap();
    for member in 0..3 {
        site.etcd.members[member] = None;
        eventually("a lock was had", || {
            client.try_acquire(Request::exclusive(2)).is_ok_and(|it| it.is_some())
        });
        site.etcd.restart(member);
        eventually("etcd was whole", || {
            shell(&site.etcd.ctl("endpoint health")).output().unwrap().status.success()
        });
    }
    let token = hold(&client, &[2]).remove(0).token();

    (site.etcd.members[0], site.etcd.members[1]) = (None, None);
    assert!(guard.lost().wait_timeout(patience()));
    let refusal = Client::connect(
        &site.address(0, ""),
        &lock::Options::new().timeout(Duration::from_millis(300)),
    );
    assert!(matches!(refusal, Err(Error::Unreachable(why)) if why.contains("cut off")));
    fails(&format!("farlane locks --node {}", site.ports[0]), 1, "cut off");
    open.write_through_at(0, &[1; 512]).unwrap();
    let at = format!("--node {}", site.ports[1]);
    sh(&format!(
        "farlane cp {} copy && farlane volume resize disk --size 2M {at}",
        site.address(1, "disk")
    ));
    fails(&format!("farlane volume create new --size 1M {at}"), 1, "takes the cluster's etcd");
    assert_says(sh(&format!("farlane cluster status {at}")), "may be out of date");
    (0..2).for_each(|node| site.node(node).kill());
    site.nodes[1] = Some(Running::start(&site.line(1)));
    site.start(0);
    assert_eq!(contents(&mut open)[..512], [1; 512]);
    // One that has not heard from etcd since it started cannot say where a volume is.
    fails(
        &format!("farlane cp --timeout 300ms {} -", site.address(1, "disk")),
        1,
        "takes the cluster's etcd",
    );
    for run in 0..6 {
        sh(&format!("farlane cp far://{}/disk copy{run}", site.ports.join(",")));
    }

    site.etcd.restart(0);
    eventually("a lock was had", || {
        client.acquire(Request::exclusive(2)).is_ok_and(|it| it.token() > token)
    });
    eventually("a volume was made", || {
        shell(&format!("farlane volume create new --size 1M {at}"))
            .output()
            .unwrap()
            .status
            .success()
    });
}

fn a_switch_follows_the_shards() {
    crate::switching::need_a_switch();
    let router = Host::router();
    let hosts = [50, 51].map(|number| router.beyond(number));
    let etcd = super::Etcd::start(vec![("", "10.77.99.1".into(), [2379, 2380])], "http", "");
    let serve = |node: usize| {
        let flags = format!(
            "--data data{node} --listen 10.77.5{node}.2:7460 --insecure --cluster {}",
            etcd.url()
        );
        let mut node = hosts[node].start(&format!("farlane serve --json {flags}"));
        node.address();
        node
    };
    let (mut first, address) = (serve(0), "far://10.77.50.2/?insecure&lane=tcp");
    let _switch = crate::switching::start_switch(&router, &format!("--server '{address}'"));
    let client =
        Client::connect(address, &lock::Options::new().lease(LEASE).timeout(patience())).unwrap();
    let (kept, mut tokens) = (client.acquire(Request::shared(0)).unwrap(), [0; 12]);
    let mut await_switch = |address: &str| {
        eventually("all were in the switch", || {
            let guards: Vec<_> =
                (0..12).map(|lock| client.acquire(Request::shared(lock)).unwrap()).collect();
            assert!(
                guards
                    .iter()
                    .zip(&mut tokens)
                    .all(|(it, last)| std::mem::replace(last, it.token()) < it.token())
            );
            lock::list(address, "", &lock::Options::new())
                .unwrap()
                .entries
                .iter()
                .all(|it| it.in_switch)
        })
    };
    await_switch(address);
    let _second = serve(1);
    await_switch(address);
    first.kill();
    await_switch("far://10.77.51.2/?insecure&lane=tcp");
    assert!(kept.is_held() && client.try_acquire(Request::exclusive(0)).unwrap().is_none());
}
