//! What DOCA's `--device` names: a network interface, an RDMA device or a PCIe address.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail};
use nix::ifaddrs::{InterfaceAddress, getifaddrs};

pub struct Device {
    name: String,
    /// What the fabric should call it, if it does RDMA.
    pub rdma: Option<String>,
    addresses: Vec<IpAddr>,
}

impl Device {
    pub fn find(name: &str) -> Result<Self> {
        let is_at = |pci: &str| {
            [name, &format!("0000:{name}")].iter().any(|it| pci.eq_ignore_ascii_case(it))
        };
        let mut ports = farlane::rdma_ports().unwrap_or_default();
        let mut known: Vec<_> = ports.iter().map(|port| port.device.clone()).collect();
        ports.retain(|port| {
            port.device == name
                || port.pci.as_deref().is_some_and(is_at)
                || port.interfaces.iter().any(|it| it == name)
        });
        let is_part = |interface: &str| {
            // A virtio interface is one step further from its PCIe function than others are.
            let device = std::fs::canonicalize(format!("/sys/class/net/{interface}/device"))
                .unwrap_or_default();
            let pci = device.iter().rev().filter_map(|it| it.to_str()).find(|it| it.contains(':'));
            interface == name
                || pci.is_some_and(is_at)
                || ports.iter().any(|port| {
                    port.device == name && port.interfaces.iter().any(|it| it == interface)
                })
        };
        let all: Vec<_> = getifaddrs().context("cannot list the network interfaces")?.collect();
        let own: Vec<_> = all.iter().filter(|it| is_part(&it.interface_name)).collect();
        if own.is_empty() && ports.is_empty() {
            known.extend(all.iter().map(|it| it.interface_name.clone()));
            known.sort();
            known.dedup();
            bail!("there is no device {name:?} on this host; use one of {}", known.join(", "));
        }
        let mut addresses: Vec<_> = own.into_iter().filter_map(address_of).collect();
        addresses.sort_by_key(IpAddr::is_ipv6);
        Ok(Self { name: name.into(), rdma: (!ports.is_empty()).then(|| name.into()), addresses })
    }

    pub fn endpoint(&self, port: u16) -> Result<SocketAddr> {
        let address = self.addresses.first().with_context(|| {
            format!("the device {:?} has no IP address; give its interface one", self.name)
        })?;
        Ok((*address, port).into())
    }
}

/// A link-local address is left out, since a peer could not name it without its own interface.
fn address_of(interface: &InterfaceAddress) -> Option<IpAddr> {
    let address = interface.address.as_ref()?;
    let v6 = address.as_sockaddr_in6().map(|it| it.ip()).filter(|ip| !ip.is_unicast_link_local());
    address.as_sockaddr_in().map(|it| it.ip().into()).or(v6.map(IpAddr::from))
}
