//! Tellers in networks of their own move money on fenced volumes, while packets are lost, links are
//! cut, and processes are paused and killed.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use farlane::lock::{self, Client, Request, Transport};
use farlane::store::{Options, Volume};
use rustix::process::Signal;

use crate::harness::*;

cases!(the_total_never_changes_and_no_transfer_is_lost, blocked_udp_gives_way_to_the_fabric);

const ROLE: &str = "FARLANE_TEST_ROLE";

const BANKS: usize = 2;
const TELLERS: usize = 4;
const LEASE: Duration = Duration::from_secs(2);

/// A bank is one sector of 64 numbers: the accounts, and then each teller's count of transfers.
const ACCOUNTS: usize = 32;
const OPENING: u64 = 1000;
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

fn read(volume: &mut Volume) -> farlane::store::Result<Ledger> {
    let mut sector = [0; 512];
    volume.read_at(0, &mut sector)?;
    Ok(std::array::from_fn(|index| u64::from_le_bytes(sector.as_chunks().0[index])))
}

fn write(volume: &mut Volume, ledger: Ledger) -> farlane::store::Result<()> {
    volume.write_through_at(0, ledger.map(u64::to_le_bytes).as_flattened())
}

/// It never asks whether it still has the lock. Only the fence stands between it and the money.
fn tell(client: &Client, node: &str, number: usize) -> ! {
    let mut receipts = File::options().create(true).append(true).open("receipts").unwrap();
    let mut random = fastrand::Rng::with_seed(number as u64);
    loop {
        let mut visit = || -> Result<(), Box<dyn std::error::Error>> {
            let bank = random.usize(..BANKS);
            let guard = client.acquire(Request::exclusive(bank as u64))?;
            let options = Options::new().token(guard.token()).reconnect(patience());
            let mut volume = Volume::open(&node.replace("/?", &format!("/{bank}?")), &options)?;
            for _ in 0..8 {
                let mut ledger = read(&mut volume)?;
                if ledger[..ACCOUNTS].iter().sum::<u64>() != OPENING * ACCOUNTS as u64 {
                    fs::write("wrong", format!("{ledger:?}"))?;
                }
                let (from, to) = (random.usize(..ACCOUNTS), random.usize(..ACCOUNTS));
                let amount = random.u64(..=ledger[from]);
                ledger[from] -= amount;
                ledger[to] += amount;
                ledger[ACCOUNTS + number] += 1;
                let serial: u64 = ledger[ACCOUNTS..].iter().sum();
                std::thread::sleep(Duration::from_millis(10));
                write(&mut volume, ledger)?;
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

/// A network of its own, joined to the case's by a veth.
struct Host {
    _keeper: Running,
    enter: String,
    node: String,
}

impl Host {
    /// Gives the case a network of its own too, with a node in it.
    fn hub() -> Running {
        need("unshare --net nft list ruleset");
        // SAFETY: no descriptor table is unshared.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.unwrap();
        sh("ip link set lo up");
        Self::serve()
    }

    fn serve() -> Running {
        let mut node = Running::start("farlane serve --json --listen 0.0.0.0:7460 --insecure");
        node.address();
        node
    }

    fn new(number: usize) -> Self {
        let mut keeper =
            Running::start(r#"unshare --net sh -c 'echo "{\"address\":\"\"}"; exec cat'"#);
        keeper.address();
        let (pid, net) = (keeper.child.id(), format!("10.77.{number}"));
        let enter = format!("nsenter --net=/proc/{pid}/ns/net");
        // TCP would otherwise spend most of the time waiting out its losses.
        sh(&format!(
            "set -e; ip link add to{number} type veth peer name hub netns {pid}
            ip address add {net}.1/32 dev to{number}; ip link set to{number} up
            ip route add {net}.2 dev to{number} src {net}.1 rto_min 5ms
            {enter} sh -ec 'ip address add {net}.2/32 dev hub; ip link set hub up; ip route add {net}.1 dev hub rto_min 5ms'"
        ));
        Self { _keeper: keeper, enter, node: format!("far://{net}.1/?insecure&lane=tcp") }
    }

    /// Drops the packets that match, each way.
    fn drop(&self, matching: &str) {
        let chain = |hook| {
            format!(
                "chain {hook} {{ type filter hook {hook} priority 0; meta l4proto {matching} drop; }}"
            )
        };
        let rules = format!(
            "flush ruleset\ntable inet faults {{\n{}\n{}\n}}",
            chain("input"),
            chain("postrouting")
        );
        sh(&format!("echo '{rules}' | {} nft --file -", self.enter));
    }

    fn start_teller(&self, number: usize) -> Running {
        start_role(&self.enter, &format!("teller {} {number}", self.node))
    }
}

fn receipts() -> Vec<[usize; 3]> {
    let text = fs::read_to_string("receipts").unwrap_or_default();
    let numbers = |line: &str| {
        line.split(' ').map(|it| it.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap()
    };
    text.lines().map(numbers).collect()
}

fn the_total_never_changes_and_no_transfer_is_lost() {
    const LOSSY: &str = "{ tcp, udp } numgen random mod 100 < 20";
    let (mut node, mut random) = (Host::hub(), fastrand::Rng::with_seed(2));
    let open = |bank| Volume::open(&format!("far:///{bank}"), &options()).unwrap();
    for bank in 0..BANKS {
        sh(&format!("farlane volume create {bank} --size 512"));
        write(&mut open(bank), std::array::from_fn(|it| if it < ACCOUNTS { OPENING } else { 0 }))
            .unwrap();
        sh(&format!("farlane volume fence {bank} --lock {bank}"));
    }
    let hosts: Vec<_> = (0..TELLERS).map(Host::new).inspect(|host| host.drop(LOSSY)).collect();
    let mut tellers: Vec<_> =
        hosts.iter().enumerate().map(|(it, host)| host.start_teller(it)).collect();

    for round in 0..8 {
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
                tellers[victim] = hosts[victim].start_teller(victim);
            }
            _ => {
                node.kill();
                node = Host::serve();
            }
        }
    }
    let before = receipts().len();
    eventually("the tellers got on", || receipts().len() > before);
    let refusals: usize =
        tellers.iter().map(|it| it.log().matches("is not the newest").count()).sum();
    drop(tellers);
    node.kill();
    let _node = Host::serve();

    assert!(!fs::exists("wrong").unwrap());
    let mut receipts = receipts();
    for bank in 0..BANKS {
        let ledger = read(&mut open(bank)).unwrap();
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
    println!("{count} transfers, and {refusals} refused writes");
}

fn blocked_udp_gives_way_to_the_fabric() {
    let (_node, host) = (Host::hub(), Host::new(0));
    let uses_udp = || start_role(&host.enter, &format!("prober {}", host.node)).finish(0);
    assert_eq!(uses_udp(), [true]);
    host.drop("udp");
    assert_eq!(uses_udp(), [false]);
    sh(&format!("{} farlane lock x --timeout 0 --node '{}' -- true", host.enter, host.node));
}
