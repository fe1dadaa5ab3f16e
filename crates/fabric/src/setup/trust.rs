//! Which local users this process trusts: its own, and those in `FARLANE_ALLOW`.

use std::ffi::CString;
use std::os::fd::AsFd;

use nix::unistd::{Group, Uid, User, getgrouplist};
use rustix::io::Errno;

use super::Channel;
use super::channel::hung_up;
use crate::auth::GIVE_ONE;
use crate::sys::socket_owner;
use crate::{Error, Peer, Result};

pub(super) struct Trust {
    users: Vec<u32>,
    groups: Vec<u32>,
}

impl Trust {
    pub fn from_environment() -> Result<Self> {
        let allowed = std::env::var_os("FARLANE_ALLOW").unwrap_or_default();
        let mut trust = Self::parse(&allowed.to_string_lossy())?;
        trust.users.push(Uid::effective().as_raw());
        // In a user namespace, all the users and groups outside it read as one id.
        if is_partly_mapped("uid") {
            trust.users.retain(|&uid| uid != overflow_id("uid"));
        }
        if is_partly_mapped("gid") {
            trust.groups.retain(|&gid| gid != overflow_id("gid"));
        }
        Ok(trust)
    }

    fn parse(list: &str) -> Result<Self> {
        let mut trust = Self { users: Vec::new(), groups: Vec::new() };
        for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (list, id) = match entry.strip_prefix('@') {
                Some(name) => {
                    let by_name = || Some(Group::from_name(name).ok()??.gid.as_raw());
                    (&mut trust.groups, name.parse().ok().or_else(by_name))
                }
                None => {
                    let by_name = || Some(User::from_name(entry).ok()??.uid.as_raw());
                    (&mut trust.users, entry.parse().ok().or_else(by_name))
                }
            };
            list.push(id.ok_or_else(|| {
                Error::invalid(format!(
                    "FARLANE_ALLOW: {entry:?} is no user or group here; list them as in 1001,alice,@video"
                ))
            })?);
        }
        Ok(trust)
    }

    /// Who the kernel says is at the other end, if that is a trusted user of this host.
    /// `side` names this end in the refusal.
    pub fn admit(&self, channel: &Channel, side: &str) -> Result<Peer> {
        let unknown = |errno| match errno {
            Errno::NOTCONN => hung_up(),
            _ => Error::refused(format_args!(
                "the kernel does not tell the {side} who is at the other end ({errno}); \
                 use a far:///NAME address, or give both ends a credential"
            )),
        };
        let (uid, groups, peer) = match channel.ends {
            None => {
                let owner = socket_owner::of_unix(channel.socket.as_fd()).map_err(unknown)?;
                (owner.uid, owner.groups, Peer { pid: owner.pid, ..Peer::default() })
            }
            Some([near, far]) if far.ip().is_loopback() => {
                let uid = socket_owner::of_loopback(near, far).map_err(unknown)?;
                let groups = if self.groups.is_empty() { None } else { groups_of(uid) };
                (uid, groups.unwrap_or_default(), Peer { address: Some(far), ..Peer::default() })
            }
            Some([_, far]) => return Err(beyond_loopback(far)),
        };
        if !self.users.contains(&uid) && !groups.iter().any(|group| self.groups.contains(group)) {
            let text = format!(
                "the {side} does not trust user {uid}; to allow it, start the {side} with FARLANE_ALLOW={uid}"
            );
            return Err(Error::refused(text));
        }
        Ok(Peer { uid: Some(uid), ..peer })
    }
}

pub(super) fn beyond_loopback(address: std::net::SocketAddr) -> Error {
    Error::refused(format_args!(
        "a credential is missing, and {address} is beyond loopback; {GIVE_ONE} (`farlane auth new` \
         makes one), or say ?insecure at both ends on a network that you trust"
    ))
}

/// A TCP socket has no groups, so its user's are looked up.
fn groups_of(uid: u32) -> Option<Vec<u32>> {
    let user = User::from_uid(uid.into()).ok()??;
    let groups = getgrouplist(&CString::new(user.name).ok()?, user.gid).ok()?;
    Some(groups.into_iter().map(|gid| gid.as_raw()).collect())
}

fn is_partly_mapped(kind: &str) -> bool {
    let map = std::fs::read_to_string(format!("/proc/self/{kind}_map"));
    map.is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
}

fn overflow_id(kind: &str) -> u32 {
    let id = std::fs::read_to_string(format!("/proc/sys/kernel/overflow{kind}"));
    id.ok().and_then(|id| id.trim().parse().ok()).unwrap_or(65534)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_takes_numbers_names_and_groups() {
        let trust = Trust::parse(" 1001, root,@44 ,@root,").unwrap();
        assert_eq!((trust.users, trust.groups), (vec![1001, 0], vec![44, 0]));
    }

    #[test]
    fn an_unknown_name_is_an_error_not_a_silent_refusal() {
        let error = Trust::parse("1001,@no-such-group").err().unwrap();
        assert!(error.to_string().contains("@no-such-group"));
    }
}
