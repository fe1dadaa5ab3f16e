//! The options that admit peers by their address, or on `ipc://` by who they are.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;

use farlane_mq::Filter;
use ipnet::IpNet;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::{Group, User};

use super::Value;
use crate::abi::{Errno, Result};
use crate::zmq;

/// A peer is admitted if it is in any of the lists for its transport, or if those are all empty.
#[derive(Clone, Default)]
pub struct Filters {
    networks: Vec<IpNet>,
    processes: Vec<u32>,
    users: Vec<u32>,
    groups: Vec<u32>,
}

fn network(text: &str, has_ipv6: bool) -> Result<IpNet> {
    let (address, bits) = text.split_once('/').map_or((text, None), |(it, bits)| (it, Some(bits)));
    let address: IpAddr = address.trim_matches(['[', ']']).parse().or(Err(Errno::INVAL))?;
    let network = match bits {
        Some(bits) => bits.parse().ok().and_then(|bits| IpNet::new(address, bits).ok()),
        None => Some(address.into()),
    };
    network.filter(|_| has_ipv6 || address.is_ipv4()).ok_or(Errno::INVAL)
}

/// A null value empties a list, and any other adds to it.
fn change<T>(list: &mut Vec<T>, value: Value, parse: impl FnOnce() -> Result<T>) -> Result<()> {
    match value.0 {
        None => list.clear(),
        Some(_) => list.push(parse()?),
    }
    Ok(())
}

impl Filters {
    pub(super) fn set(&mut self, option: c_int, value: Value, has_ipv6: bool) -> Result<Filter> {
        let id = || value.exactly().map(u32::from_ne_bytes);
        match option {
            zmq::IPC_FILTER_PID => change(&mut self.processes, value, id),
            zmq::IPC_FILTER_UID => change(&mut self.users, value, id),
            zmq::IPC_FILTER_GID => change(&mut self.groups, value, id),
            _ => change(&mut self.networks, value, || network(value.text()?, has_ipv6)),
        }?;
        let filters = self.clone();
        Ok(Filter::new(move |socket| filters.admit(socket)))
    }

    fn admit(&self, socket: BorrowedFd) -> bool {
        let Ok(far) = rustix::net::getpeername(socket) else { return false };
        match far.and_then(|far| SocketAddr::try_from(far).ok()).map(|far| far.ip()) {
            Some(ip) => {
                let has = |it: &IpNet| it.contains(&ip) || it.contains(&ip.to_canonical());
                self.networks.is_empty() || self.networks.iter().any(has)
            }
            None if [&self.processes, &self.users, &self.groups].iter().all(|it| it.is_empty()) => {
                true
            }
            None => getsockopt(&socket, PeerCredentials).is_ok_and(|peer| {
                self.processes.contains(&peer.pid().cast_unsigned())
                    || self.users.contains(&peer.uid())
                    || self.groups.iter().any(|&it| it == peer.gid() || is_member(peer.uid(), it))
            }),
        }
    }
}

fn is_member(user: u32, group: u32) -> bool {
    match (User::from_uid(user.into()), Group::from_gid(group.into())) {
        (Ok(Some(user)), Ok(Some(group))) => group.mem.contains(&user.name),
        _ => false,
    }
}
