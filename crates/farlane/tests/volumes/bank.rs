//! Tellers in networks of their own move money on fenced volumes, while packets are lost, links are
//! cut, and processes are paused and killed.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant, UNIX_EPOCH};

use farlane::lock::{self, Client, Request, Transport};
use farlane::store::{Options, Volume};
use rustix::process::Signal;

use crate::harness::*;
use crate::switching::{need_a_switch, start_switch};

cases!(
    the_total_never_changes_and_no_transfer_is_lost,
    nor_through_a_switch_that_is_killed_while_the_hot_set_shifts,
    blocked_udp_gives_way_to_the_fabric
);

const ROLE: &str = "FARLANE_TEST_ROLE";

const BANKS: usize = 2;
const TELLERS: usize = 4;
/// The number of the node's host, when it has one.
const SERVER: usize = 50;
const LEASE: Duration = Duration::from_secs(2);

/// A bank is one sector of 64 numbers: the accounts, and then each teller's count of transfers.
pub const ACCOUNTS: usize = 32;
pub const OPENING: u64 = 1000;
type Ledger = [u64; 64];

/// Runs this program again, behind a `prefix` such as `nsenter`.
pub fn start_role(prefix: &str, role: &str) -> Running {
    let mut command =
        shell(&format!("exec {prefix} {}", std::env::current_exe().unwrap().display()));
    command.env(ROLE, role);
    Running::spawn(command)
}

pub fn play_role() -> Option<ExitCode> {
    let role = std::env::var(ROLE).ok()?;
    let connect = |node, lease| {
        Client::connect(node, &lock::Options::new().lease(lease).timeout(patience())).unwrap()
    };
    let pause = || {
        println!(r#"{{"address":""}}"#);
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
    };
    match role.split(' ').collect::<Vec<_>>()[..] {
        ["teller", node, number] => tell(&connect(node, LEASE), node, number.parse().unwrap()),
        ["teller", node, number, "browsing"] => {
            let client = connect(node, LEASE);
            std::thread::scope(|scope| {
                scope.spawn(|| browse(&client));
                tell(&client, node, number.parse().unwrap())
            })
        }
        ["writer", way, node, nvme] => crate::soak::write(way, node, nvme),
        ["clerk", number] => crate::cluster::tell(number.parse().unwrap()),
        ["sitter", node, lease] => {
            let _held = connect(node, Duration::from_secs(lease.parse().unwrap()))
                .acquire(Request::exclusive("x"))
                .unwrap();
            pause();
        }
        ["holder", node, volume] => {
            let lease = if emulated() { 10 * LEASE } else { LEASE };
            let guard = connect(node, lease).acquire(Request::exclusive("disk")).unwrap();
            let mut volume = Volume::open(volume, &options().token(guard.token())).unwrap();
            volume.write_at(0, &vec![1; MIB]).unwrap();
            pause();
            let write = kind(volume.write_at(0, &vec![2; MIB]));
            println!("{}", serde_json::json!({"is_held": guard.is_held(), "write": write}));
        }
        ["prober", node] => {
            let client = connect(node, LEASE);
            client.acquire(Request::exclusive("x")).unwrap().release().unwrap();
            println!("{}", client.transport().unwrap().0 == Transport::Udp);
        }
        _ => panic!("{role}"),
    }
    Some(ExitCode::SUCCESS)
}

pub fn read(volume: &mut Volume) -> farlane::store::Result<Ledger> {
    let mut sector = [0; 512];
    volume.read_at(0, &mut sector)?;
    Ok(std::array::from_fn(|index| u64::from_le_bytes(sector.as_chunks().0[index])))
}

pub fn write(volume: &mut Volume, ledger: Ledger) -> farlane::store::Result<()> {
    volume.write_through_at(0, ledger.map(u64::to_le_bytes).as_flattened())
}

/// Moves some money, after a pause between reading and writing. Gives the transfer's serial number.
pub fn transfer(
    volume: &mut Volume,
    teller: usize,
    pause: Duration,
    random: &mut fastrand::Rng,
) -> farlane::store::Result<u64> {
    let mut ledger = read(volume)?;
    if ledger[..ACCOUNTS].iter().sum::<u64>() != OPENING * ACCOUNTS as u64 {
        fs::write("wrong", format!("{ledger:?}")).unwrap();
    }
    let (from, to) = (random.usize(..ACCOUNTS), random.usize(..ACCOUNTS));
    let amount = random.u64(..=ledger[from]);
    ledger[from] -= amount;
    ledger[to] += amount;
    ledger[ACCOUNTS + teller] += 1;
    std::thread::sleep(pause);
    write(volume, ledger).map(|()| ledger[ACCOUNTS..].iter().sum())
}

/// Checks the banks against the receipts, and says how many of those there are.
pub fn audit(ledgers: impl Iterator<Item = Ledger>) -> usize {
    assert!(!fs::exists("wrong").unwrap());
    let mut receipts = receipts();
    for (bank, ledger) in ledgers.enumerate() {
        assert_eq!(ledger[..ACCOUNTS].iter().sum::<u64>(), OPENING * ACCOUNTS as u64);
        for teller in 0..TELLERS {
            let acknowledged = receipts.iter().filter(|it| it[..2] == [bank, teller]).count();
            assert!(
                ledger[ACCOUNTS + teller] >= acknowledged as u64,
                "teller {teller} lost a transfer"
            );
        }
    }
    let count = receipts.len();
    receipts.sort_by_key(|&[bank, _, serial]| (bank, serial));
    receipts.dedup_by_key(|&mut [bank, _, serial]| (bank, serial));
    assert_eq!(receipts.len(), count, "two transfers were made from one state");
    count
}

/// It never asks whether it still has the lock. Only the fence stands between it and the money.
fn tell(client: &Client, node: &str, number: usize) -> ! {
    let mut receipts = File::options().create(true).append(true).open("receipts").unwrap();
    let mut random = fastrand::Rng::with_seed(number as u64);
    loop {
        let mut visit = || -> Result<(), Box<dyn std::error::Error>> {
            let bank = random.usize(..BANKS);
            let guard = client.acquire(Request::exclusive(bank as u64))?;
            let options = Options::new().token(guard.token()).reconnect_timeout(patience());
            let mut volume = Volume::open(&node.replace("/?", &format!("/{bank}?")), &options)?;
            for _ in 0..8 {
                let serial = transfer(&mut volume, number, Duration::from_millis(10), &mut random)?;
                receipts.write_all(format!("{bank} {number} {serial}\n").as_bytes())?;
            }
            Ok(())
        };
        if let Err(error) = visit() {
            eprintln!("{error}");
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

/// Makes one bank's lock hot, and then the next's.
fn browse(client: &Client) -> ! {
    loop {
        let bank = UNIX_EPOCH.elapsed().unwrap().as_secs() / 2 % BANKS as u64;
        let _ = client.try_acquire(Request::shared(bank));
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn serve(enter: &str) -> Running {
    let mut node =
        Running::start(&format!("{enter} farlane serve --json --listen 0.0.0.0:7460 --insecure"));
    node.address();
    node
}

/// That of the node at the hub, or of the one beyond its router.
fn address(number: usize, end: u8) -> String {
    format!("far://10.77.{number}.{end}/?insecure&lane=tcp")
}

pub fn receipts() -> Vec<[usize; 3]> {
    let text = fs::read_to_string("receipts").unwrap_or_default();
    let numbers = |line: &str| {
        line.split(' ').map(|it| it.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap()
    };
    text.lines().map(numbers).collect()
}

fn the_total_never_changes_and_no_transfer_is_lost() {
    become_a_hub();
    run_bank("", None);
}

fn nor_through_a_switch_that_is_killed_while_the_hot_set_shifts() {
    need_a_switch();
    let router = Host::router();
    let server = router.beyond(SERVER);
    run_bank(&server.enter, Some(&router));
}

/// Waits until a teller has this bank's lock from the switch.
fn await_switch(bank: usize) {
    eventually("a transfer was made through the switch", || {
        let listing = lock::list("far:///", &bank.to_string(), &lock::Options::new()).unwrap();
        listing
            .entries
            .iter()
            .any(|it| it.in_switch && it.token.is_some() && it.mode == lock::Mode::Exclusive)
    });
}

fn run_bank(enter_server: &str, router: Option<&Host>) {
    const LOSSY: &str = "{ tcp, udp } numgen random mod 100 < 20";
    let (mut node, mut random) = (serve(enter_server), fastrand::Rng::with_seed(2));
    let open = |bank| Volume::open(&format!("far:///{bank}"), &options()).unwrap();
    for bank in 0..BANKS {
        sh(&format!("farlane volume create {bank} --size 512"));
        write(&mut open(bank), std::array::from_fn(|it| if it < ACCOUNTS { OPENING } else { 0 }))
            .unwrap();
        sh(&format!("farlane volume fence {bank} --lock {bank}"));
    }
    let hosts: Vec<_> = (0..TELLERS).map(Host::new).inspect(|host| host.drop(LOSSY)).collect();
    let start_teller = |it: usize| match router {
        None => start_role(&hosts[it].enter, &format!("teller {} {it}", address(it, 1))),
        Some(_) => {
            start_role(&hosts[it].enter, &format!("teller {} {it} browsing", address(SERVER, 2)))
        }
    };
    let mut tellers: Vec<_> = (0..TELLERS).map(start_teller).collect();
    // It has room for one bank's lock.
    let start_switch = || {
        router.map(|it| start_switch(it, &format!("--slots 8 --server '{}'", address(SERVER, 2))))
    };
    let mut switch = start_switch();

    for round in 0..8 {
        if let Some(mut old) = switch.take_if(|_| round % 2 == 0) {
            await_switch(round / 2 % BANKS);
            old.kill();
            switch = start_switch();
        }
        switch.iter().for_each(|_| await_switch(round % BANKS));
        // The faults mostly fall on whoever has just made a transfer, and so holds a lock.
        let (before, start) = (receipts().len(), Instant::now());
        eventually("the tellers got on", || {
            receipts().len() > before + 8 || (receipts().len() > before && start.elapsed() > LEASE)
        });
        let victim = if random.u8(..4) > 0 {
            receipts().last().unwrap()[1]
        } else {
            random.usize(..TELLERS)
        };
        match round % 4 {
            0 => {
                tellers[victim].signal(Signal::STOP);
                std::thread::sleep(2 * LEASE);
                tellers[victim].signal(Signal::CONT);
            }
            1 => {
                hosts[victim].drop("{ tcp, udp }");
                std::thread::sleep(2 * LEASE);
                hosts[victim].drop(LOSSY);
            }
            2 => {
                tellers[victim].kill();
                tellers[victim] = start_teller(victim);
            }
            _ => {
                node.kill();
                node = serve(enter_server);
            }
        }
    }
    let before = receipts().len();
    eventually("the tellers got on", || receipts().len() > before);
    let refusals: usize =
        tellers.iter().map(|it| it.log().matches("is not the newest").count()).sum();
    drop(tellers);
    node.kill();
    let _node = serve(enter_server);
    let count = audit((0..BANKS).map(|bank| read(&mut open(bank)).unwrap()));
    println!("{count} transfers, and {refusals} refused writes");
}

fn blocked_udp_gives_way_to_the_fabric() {
    become_a_hub();
    let (_node, host, node) = (serve(""), Host::new(0), address(0, 1));
    let uses_udp = || start_role(&host.enter, &format!("prober {node}")).finish(0);
    assert_eq!(uses_udp(), [true]);
    host.drop("udp");
    assert_eq!(uses_udp(), [false]);
    sh(&format!("{} farlane lock x --timeout 0 --node '{node}' -- true", host.enter));
}
