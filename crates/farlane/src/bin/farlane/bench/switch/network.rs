//! Two network namespaces and a veth pair. They have no names, so they end with their last process.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::thread::{
    CapabilitySet, LinkNameSpaceType, UnshareFlags, capabilities, move_into_link_name_space,
    unshare_unsafe,
};

use crate::bench::{pin, two_cpus};
use crate::child::Child;

/// The servers' end of the pair, and its address.
pub const INTERFACE: &str = "far";
pub const HOST: &str = "192.0.2.2";

pub struct Network {
    near: File,
    far: File,
    cpus: [usize; 2],
}

impl Network {
    /// Leaves this thread at the clients' end, on the first processor.
    pub fn enter() -> Result<Self> {
        let held = capabilities(None)?.effective;
        for (needed, name) in [
            (CapabilitySet::SYS_ADMIN, "CAP_SYS_ADMIN"),
            (CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"),
        ] {
            ensure!(held.contains(needed), "making a network takes {name}; run this as root");
        }
        let (far, near) = (new_namespace()?, new_namespace()?);
        let there = format!("/proc/{}/fd/{}", std::process::id(), far.as_raw_fd());
        ip(&format!("link add near type veth peer name {INTERFACE} netns {there}"))?;
        let cpus = two_cpus()?;
        let ends = [(&far, INTERFACE, HOST, cpus[1]), (&near, "near", "192.0.2.1", cpus[0])];
        for (namespace, interface, host, cpu) in ends {
            move_into(namespace)?;
            ip(&format!("address add {host}/24 dev {interface}"))?;
            ip(&format!("link set {interface} up"))?;
            steer(interface, cpu)?;
        }
        pin(&cpus[..1]).map(|()| Self { near, far, cpus })
    }

    /// Runs `farlane ARGUMENTS` at the servers' end, on the second processor.
    pub fn start(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Child> {
        move_into(&self.far).and_then(|()| pin(&self.cpus[1..]))?;
        let child = Child::start(arguments);
        move_into(&self.near).and_then(|()| pin(&self.cpus[..1])).and(child)
    }
}

/// Moves this thread into it.
fn new_namespace() -> Result<File> {
    // SAFETY: the table of descriptors stays shared, so no thread loses one.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("cannot make a network namespace")?;
    File::open("/proc/thread-self/ns/net").context("cannot open a network namespace")
}

fn move_into(namespace: &File) -> Result<()> {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        .context("cannot enter a network namespace")
}

/// Has each end do the work of what it receives, as two hosts would. A veth leaves it to the sender,
/// so the clients would run the switch, and a server would take in its own replies for them.
fn steer(interface: &str, cpu: usize) -> Result<()> {
    let mask = format!("{:x}{}", 1u32 << (cpu % 32), ",00000000".repeat(cpu / 32));
    let script = format!(
        "mount -t sysfs sysfs /sys && echo {mask} | tee /sys/class/net/{interface}/queues/rx-*/rps_cpus"
    );
    run("unshare", ["--mount", "sh", "-c", &script], "util-linux")
}

fn ip(words: &str) -> Result<()> {
    run("ip", words.split(' '), "iproute2")
}

fn run<'a>(
    program: &str,
    arguments: impl IntoIterator<Item = &'a str>,
    package: &str,
) -> Result<()> {
    let mut command = Command::new(program);
    let done = command.args(arguments).output();
    let done = done.with_context(|| format!("cannot run `{program}`; install {package}"))?;
    let complaint = String::from_utf8_lossy(&done.stderr);
    ensure!(done.status.success(), "{command:?} failed: {}", complaint.trim());
    Ok(())
}
