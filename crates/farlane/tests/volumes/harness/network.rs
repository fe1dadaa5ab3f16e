//! Hosts that are network namespaces. The case's own is the hub that joins them.

use super::{Running, need, sh};

pub struct Host {
    keeper: Running,
    /// What a command starts with, to run there.
    pub enter: String,
}

const FORWARD: &str =
    "echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding";

/// Gives the case a network of its own.
pub fn become_a_hub() {
    need("unshare --net nft list ruleset");
    // SAFETY: no descriptor table is unshared.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.unwrap();
    sh(&format!("set -e; ip link set lo up; {FORWARD}"));
}

impl Host {
    /// It is 10.77.N.2 and fd77:N::2 on its interface `uplink`. The other end, `toN`, is that of .1 and ::1.
    pub fn new(number: usize) -> Self {
        Self::behind("", number)
    }

    /// The hub's way to every host that is not its neighbour. Its number is 99.
    pub fn router() -> Self {
        let router = Self::new(99);
        router.sh(FORWARD);
        sh("ip route add default via 10.77.99.2 && ip route add default via fd77:99::2");
        router
    }

    /// One that is reached through this router.
    pub fn beyond(&self, number: usize) -> Self {
        Self::behind(&self.enter, number)
    }

    fn behind(gateway: &str, number: usize) -> Self {
        let mut keeper =
            Running::start(r#"unshare --net sh -c 'echo "{\"address\":\"\"}"; exec cat'"#);
        keeper.address();
        let host =
            Self { enter: format!("nsenter --net=/proc/{}/ns/net", keeper.child.id()), keeper };
        // TCP would otherwise spend most of the time waiting out its losses.
        let set_up = |interface: &str, end: u8| {
            format!(
                "echo 0 >/proc/sys/net/ipv6/conf/{interface}/accept_dad; ip link set {interface} up
                ip address add 10.77.{number}.{end}/24 dev {interface} noprefixroute
                ip address add fd77:{number}::{end}/64 dev {interface}
                ip route add 10.77.{number}.0/24 dev {interface} rto_min 5ms"
            )
        };
        let (pid, theirs) = (host.keeper.child.id(), set_up(&format!("to{number}"), 1));
        sh(&format!(
            "{gateway} sh -ec 'ip link add to{number} type veth peer name uplink netns {pid}; {theirs}'"
        ));
        host.sh(&format!(
            "{}; ip link set lo up; ip route add default via 10.77.{number}.1 rto_min 5ms
            ip route add default via fd77:{number}::1",
            set_up("uplink", 2)
        ));
        host
    }

    pub fn sh(&self, lines: &str) -> String {
        sh(&format!("{} sh -ec '{lines}'", self.enter))
    }

    pub fn start(&self, line: &str) -> Running {
        Running::start(&format!("{} {line}", self.enter))
    }

    /// Drops the packets that match, each way.
    pub fn drop(&self, matching: &str) {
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
}
