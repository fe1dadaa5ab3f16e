//! Other users, containers and hosts, made of namespaces. A process calls these before it has
//! started a thread.

use std::fs::File;
use std::os::fd::{AsFd, IntoRawFd};
use std::process::Command;

use rustix::process::{Gid, Pid, Uid, WaitOptions};
use rustix::thread::{self, LinkNameSpaceType, UnshareFlags};

use super::skip;

const CONTAINER: UnshareFlags =
    UnshareFlags::NEWPID.union(UnshareFlags::NEWNS).union(UnshareFlags::NEWNET);

fn unshare(namespaces: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: the descriptor table, which is what makes this call unsafe, stays shared.
    unsafe { thread::unshare_unsafe(namespaces) }
}

pub fn need_root() {
    // A thread's namespaces end with it.
    let allowed = std::thread::spawn(|| unshare(CONTAINER)).join().unwrap();
    if !rustix::process::geteuid().is_root() || allowed.is_err() {
        skip("it takes root, and the right to make namespaces");
    }
}

pub fn become_user(id: u32) {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(&[]).unwrap();
    thread::set_thread_res_gid(gid, gid, gid).unwrap();
    thread::set_thread_res_uid(uid, uid, uid).unwrap();
}

/// Goes on as this user, in new pid, mount and network namespaces.
pub fn enter_container(user: u32) {
    unshare(CONTAINER).unwrap();
    // SAFETY: there is no other thread. Only a child is in the new pid namespace.
    if let Some(child) = Pid::from_raw(unsafe { libc::fork() }) {
        let (_, status) =
            rustix::process::waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        std::process::exit(status.exit_status().unwrap_or(1));
    }
    become_user(user);
}

pub fn enter_network() {
    unshare(UnshareFlags::NEWNET).unwrap();
    ip("link set lo up");
}

/// The two ends of the cable between the case's network and its peers'.
pub const NEAR: &str = "198.51.100.1";
const FAR: &str = "198.51.100.2";
const FAR_NETWORK: &str = "FARLANE_TEST_NETWORK";

/// Puts the case in one new network, and the peers that it starts in another.
pub fn enter_two_networks() {
    let far = || std::env::var(FAR_NETWORK).unwrap();
    need_root();
    enter_network();
    let held = File::open("/proc/thread-self/ns/net").unwrap().into_raw_fd();
    // SAFETY: there is no other thread.
    unsafe { std::env::set_var(FAR_NETWORK, format!("/proc/{}/fd/{held}", std::process::id())) };
    enter_network();
    ip(&format!("link add near type veth peer name far netns {}", far()));
    let plug_in = |name, host| {
        ip(&format!("address add {host}/24 dev {name}"));
        ip(&format!("link set {name} up"));
    };
    plug_in("near", NEAR);
    let other_end = move || {
        join_far_network();
        plug_in("far", FAR);
    };
    std::thread::spawn(other_end).join().unwrap();
}

pub(super) fn join_far_network() {
    if let Some(path) = std::env::var_os(FAR_NETWORK) {
        let network = File::open(path).unwrap();
        thread::move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))
            .unwrap();
    }
}

pub(super) fn own_host() -> &'static str {
    match [FAR_NETWORK, super::ROLE].map(|name| std::env::var_os(name).is_some()) {
        [false, _] => "127.0.0.1",
        [true, false] => NEAR,
        [true, true] => FAR,
    }
}

pub fn ip(arguments: &str) {
    match Command::new("ip").args(arguments.split(' ')).status() {
        Ok(status) => assert!(status.success(), "ip {arguments}: {status}"),
        Err(_) => skip("it takes the command ip, from iproute2"),
    }
}
