//! The bank on three nodes and three members of etcd, each on a host of its own, which are killed,
//! stopped and cut off at random. `BANK_MINUTES` makes it last, and `BANK_REPORT` names a file for its counts.

use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, Instant};

use farlane::lock::{self, Client, Guard, Request};
use farlane::store::{Options, Volume};
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use super::Etcd;
use crate::bank::{ACCOUNTS, OPENING, audit, read, receipts, start_role, transfer, write};
use crate::harness::*;

cases![no_lock_has_two_holders_and_no_transfer_is_lost];

const BANKS: usize = 6;
const TELLERS: usize = 4;
const NODES: &str = "10.77.10.2,10.77.11.2,10.77.12.2";

/// The hosts' numbers.
const NODE: usize = 10;
const MEMBER: usize = 20;

fn bank(number: usize) -> String {
    format!("far://{NODES}/{number}?insecure&lane=tcp")
}

/// All hosts have one clock.
fn now() -> u128 {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap().as_micros()
}

/// It notes for how long it could trust each lock, and writes whether it still can or not.
pub fn tell(number: usize) -> ! {
    let lease = Duration::from_secs([5, 5, 2, 8][number]);
    let client =
        Client::connect(&bank(0), &lock::Options::new().lease(lease).timeout(4 * patience()))
            .unwrap();
    let [mut receipts, mut holds] =
        ["receipts", "holds"].map(|it| File::options().create(true).append(true).open(it).unwrap());
    let mut random = fastrand::Rng::new();
    loop {
        let mut visit = || -> Result<(), Box<dyn std::error::Error>> {
            let bank = random.usize(..BANKS);
            let guard =
                client.acquire(Request::exclusive(bank as u64).timeout(Duration::from_secs(3)))?;
            let start = now();
            let mut note = |guard: &Guard| {
                let end = now();
                guard.is_held().then(|| {
                    holds.write_all(format!("{bank} {} {start} {end}\n", guard.token()).as_bytes())
                });
            };
            let patience = Duration::from_secs(1);
            let options =
                Options::new().token(guard.token()).timeout(patience).reconnect_timeout(patience);
            note(&guard);
            let mut volume = Volume::open(&self::bank(bank), &options)?;
            // Now and then it holds the lock through whatever happens next.
            let pause = Duration::from_millis(if random.u8(..40) == 0 { 1500 } else { 10 });
            for _ in 0..4 {
                let serial = transfer(&mut volume, number, pause, &mut random)?;
                receipts.write_all(format!("{bank} {number} {serial}\n").as_bytes())?;
                note(&guard);
            }
            Ok(())
        };
        if let Err(error) = visit() {
            eprintln!("{error}");
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

/// Gives how many holds there were, and how many shards' epochs they saw.
fn check_holds() -> (usize, usize) {
    let mut holds = std::collections::BTreeMap::new();
    for line in fs::read_to_string("holds").unwrap().lines() {
        let [bank, token, start, end] =
            line.split(' ').map(|it| it.parse::<u64>().unwrap()).collect::<Vec<_>>()[..]
        else {
            panic!()
        };
        holds.insert((bank, start, token), end);
    }
    for ((&(bank, _, token), end), (&(next_bank, start, next_token), _)) in
        holds.iter().zip(holds.iter().skip(1))
    {
        assert!(
            bank != next_bank || *end < start,
            "the holds {token} and {next_token} of lock {bank} overlap"
        );
        assert!(bank != next_bank || token < next_token, "token {next_token} came after {token}");
    }
    (
        holds.len(),
        holds.keys().map(|it| it.2 >> 40).collect::<std::collections::BTreeSet<_>>().len(),
    )
}

/// Has the hub drop what goes from the one to the other. Each is an address or a subnet.
fn cut(ways: &[(&str, &str)]) {
    let rules: String =
        ways.iter().map(|(from, to)| format!("ip saddr {from} ip daddr {to} drop\n")).collect();
    sh(&format!(
        "echo 'flush ruleset\ntable inet faults {{\nchain cuts {{ type filter hook forward priority 0\n{rules}}}\n}}' | nft --file -"
    ));
}

fn no_lock_has_two_holders_and_no_transfer_is_lost() {
    become_a_hub();
    let minutes = std::env::var("BANK_MINUTES").map_or(0, |it| it.parse().unwrap());
    // SAFETY: this only sets the timer that ends a case which hangs.
    unsafe { libc::alarm(minutes as u32 * 60 + 480) };
    let hosts = |first: usize, count| (first..first + count).map(Host::new).collect::<Vec<_>>();
    let (desks, racks, members) = (hosts(0, TELLERS), hosts(NODE, 3), hosts(MEMBER, 3));
    let place = |n: usize| (&*members[n].enter, format!("10.77.{}.2", MEMBER + n), [2379, 2380]);
    let mut etcd = Etcd::start((0..3).map(place).collect(), "http", "");
    let url = etcd.url();
    let serve = |n: usize| {
        racks[n].start(&format!("farlane serve --json --data data{n} --listen 10.77.{}.2:7460 --insecure --cluster {url}", NODE + n))
    };
    let mut nodes: Vec<_> = (0..3).map(serve).collect();
    nodes.iter_mut().for_each(|node| _ = node.address());
    let open = |number| Volume::open(&bank(number), &options()).unwrap();
    for number in 0..BANKS {
        let node = format!("--node 'far://10.77.{}.2?insecure'", NODE + number % 3);
        sh(&format!("farlane volume create {number} --size 512 {node}"));
        write(&mut open(number), std::array::from_fn(|it| if it < ACCOUNTS { OPENING } else { 0 }))
            .unwrap();
        sh(&format!("farlane volume fence {number} --lock {number} {node}"));
    }
    desks.iter().for_each(|desk| desk.drop("{ tcp, udp } numgen random mod 100 < 2"));
    let start_teller = |it: usize| start_role(&desks[it].enter, &format!("clerk {it}"));
    let mut tellers: Vec<_> = (0..TELLERS).map(start_teller).collect();

    let (mut random, start, mut faults) = (fastrand::Rng::with_seed(13), Instant::now(), 0);
    let get_on = || {
        let before = receipts().len();
        eventually("every bank had a transfer", || {
            std::thread::sleep(Duration::from_millis(100));
            let new = receipts().split_off(before);
            (0..BANKS).all(|bank| new.iter().any(|it| it[0] == bank))
        });
    };
    while faults < 10 || start.elapsed().as_secs() < minutes * 60 {
        // The long run lets one fault fall on the recovery from another.
        if faults < 10 || random.bool() {
            get_on();
        }
        let (n, teller, time) = (
            random.usize(..3),
            random.usize(..TELLERS),
            Duration::from_millis(random.u64(2500..7000)),
        );
        let (node, anyone, etcds) =
            (&*format!("10.77.{}.2", NODE + n), "0.0.0.0/0", "10.77.20.0/22");
        let last = || std::thread::sleep(time);
        let stop = |process: &Running| {
            process.signal(Signal::STOP);
            last();
            process.signal(Signal::CONT);
        };
        let part = |ways: &[(&str, &str)]| {
            cut(ways);
            last();
            cut(&[]);
        };
        match if faults < 10 { faults } else { random.u32(..12) } {
            0 | 10 => {
                nodes[n].kill();
                std::thread::sleep(time * u32::from(faults % 2 == 0));
                nodes[n] = serve(n);
            }
            1 => stop(&nodes[n]),
            2 => part(&[(node, anyone), (anyone, node)]),
            3 => part(&[(node, etcds)]),
            4 => part(&[(etcds, node), (node, &format!("10.77.{teller}.2"))]),
            5 => part(&[("10.77.0.0/22", node)]),
            6 => stop(&tellers[teller]),
            7 => {
                tellers[teller].kill();
                tellers[teller] = start_teller(teller);
                stop(etcd.members[n].as_ref().unwrap());
            }
            8 => {
                let lost = [n, (n + 1) % 3];
                lost.iter().for_each(|&it| etcd.members[it] = None);
                last();
                lost.iter().for_each(|&it| etcd.restart(it));
            }
            9 => part(&[(&format!("10.77.{}.2", MEMBER + n), etcds)]),
            _ => {
                let order = |verb| {
                    _ = shell(&format!("farlane cluster {verb} {node} --cluster {url}")).output()
                };
                order("drain");
                order("resume");
            }
        }
        faults += 1;
    }
    get_on();
    let refusals: usize =
        tellers.iter().map(|it| it.log().matches("is not the newest").count()).sum();
    drop(tellers);
    nodes.iter_mut().for_each(Running::kill);
    let _nodes: Vec<_> = (0..3).map(serve).collect();
    let (transfers, (holds, epochs)) =
        (audit((0..BANKS).map(|it| read(&mut open(it)).unwrap())), check_holds());
    assert!(epochs > 3, "no lock has moved");
    let report = format!(
        "{faults} faults in {:.0?}: {holds} holds under {epochs} epochs, {transfers} transfers, {refusals} refused writes",
        start.elapsed()
    );
    if let Ok(path) = std::env::var("BANK_REPORT") {
        fs::write(path, report + "\n").unwrap();
    }
}
