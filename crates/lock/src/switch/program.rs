//! Loading the data plane, and attaching it to an interface for as long as this process lives.

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use aya::programs::tc::{self, TcAttachOptions};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType, Xdp};
use aya::util::KernelVersion;
use aya::{Ebpf, EbpfLoader};
use farlane_fabric::parts::random;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netdevice};
use rustix::thread::{CapabilitySet, capabilities};

use super::XdpMode;
use super::plane::Plane;
use crate::error::During;
use crate::limits::{MAX_SWITCH_CLIENTS, MAX_SWITCH_TENANTS};
use crate::{Error, Result};

pub const SWITCH: &str = "farlane_switch";
pub const NOTIFY: &str = "farlane_notify";

/// The programs on an interface. Dropping it takes them off.
pub struct Attachment {
    pub mode: XdpMode,
    link: OwnedFd,
    _object: Ebpf,
}

fn failure(action: &str, error: &dyn std::error::Error) -> Error {
    let causes = std::iter::successors(Some(error), |it| it.source()).map(ToString::to_string);
    // The verifier's log ends with its objection.
    let text = causes.collect::<Vec<_>>().join(": ");
    let end = &text[text.ceil_char_boundary(text.len().saturating_sub(600))..];
    Error::System(format!("cannot {action}, which takes Linux 6.1 or later: {end}").into())
}

/// Refuses a process that the kernel would, and names what it lacks.
pub fn check_privilege() -> Result<()> {
    let ours = capabilities(None).during("read this process's capabilities")?.effective;
    let needed = [
        ("CAP_BPF", CapabilitySet::BPF | CapabilitySet::SYS_ADMIN),
        ("CAP_PERFMON", CapabilitySet::PERFMON | CapabilitySet::SYS_ADMIN),
        ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
    ];
    let missing: Vec<_> =
        needed.iter().filter(|(_, any)| !ours.intersects(*any)).map(|it| it.0).collect();
    let map = fs::read_to_string("/proc/self/uid_map");
    let text = if !missing.is_empty() {
        format!(
            "the switch lacks {}; run it as root, or after `setcap cap_bpf,cap_perfmon,cap_net_admin+ep` on the program",
            missing.join(" and ")
        )
    } else if map.is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"])) {
        "the switch lacks CAP_BPF on the host, which root in a user namespace does not have; run it outside".into()
    } else {
        return Ok(());
    };
    Err(Error::Refused(text.into()))
}

pub fn load(slots: u32, is_generic: bool) -> Result<(Ebpf, Plane)> {
    let (cookie, is_generic) = (random::<u64>(), u32::from(is_generic));
    let mut loader = EbpfLoader::new();
    loader.btf(None).override_global("cookie", &cookie, true).override_global(
        "is_generic",
        &is_generic,
        true,
    );
    let sizes = [
        ("slots", slots),
        ("locks", slots),
        ("lock_index", slots),
        ("accounts", MAX_SWITCH_TENANTS),
        ("seats", MAX_SWITCH_CLIENTS),
        ("seat_index", MAX_SWITCH_CLIENTS),
    ];
    for (name, size) in sizes {
        loader.map_max_entries(name, size);
    }
    let mut load = || -> Result<_, Box<dyn std::error::Error>> {
        let mut object =
            loader.load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/switch.o")))?;
        program::<Xdp>(&mut object, SWITCH).load()?;
        program::<SchedClassifier>(&mut object, NOTIFY).load()?;
        Ok(object)
    };
    let mut object = load().map_err(|error| failure("load the switch's programs", &*error))?;
    Plane::of(&mut object).map(|plane| (object, plane))
}

pub fn program<'a, T>(object: &'a mut Ebpf, name: &str) -> &'a mut T
where
    &'a mut T: TryFrom<&'a mut aya::programs::Program>,
{
    object
        .program_mut(name)
        .and_then(|it| it.try_into().ok())
        .expect("the object has both programs")
}

pub fn attach(interface: &str, mode: XdpMode, slots: u32) -> Result<(Attachment, Plane)> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    let socket = socket.during("open a socket")?;
    let index = netdevice::name_to_index(&socket, interface).map_err(|_| {
        Error::Invalid(format!("there is no interface {interface:?}; `ip link` lists them").into())
    })?;
    check_privilege()?;
    let (is_ethernet, is_veth) = describe(&socket, interface);
    if !is_ethernet {
        return Err(Error::Invalid(
            format!("{interface} is not Ethernet, and the switch reads nothing else").into(),
        ));
    }
    let modes = match mode {
        // A veth loses what its own mode sends, unless the other end has been prepared for that.
        XdpMode::Auto if is_veth => &[XdpMode::Generic][..],
        XdpMode::Auto => &[XdpMode::Native, XdpMode::Generic],
        mode => &[mode],
    };
    let mut refusal = None;
    for &mode in modes {
        let (mut object, plane) = load(slots, mode == XdpMode::Generic)?;
        match link(program(&mut object, SWITCH), index, mode) {
            Ok(link) => {
                if let Some(error) = refusal {
                    tracing::warn!(
                        "the driver of {interface} refuses the switch ({error}), so it runs in generic mode, which turns GRO off"
                    );
                }
                attach_notify(program(&mut object, NOTIFY), interface)?;
                return Ok((Attachment { mode, link, _object: object }, plane));
            }
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST)) => {
                let text = format!(
                    "{interface} has an XDP program already, which the switch will not replace; `ip link show {interface}` names it"
                );
                return Err(Error::Invalid(text.into()));
            }
            Err(error) => refusal = Some(error),
        }
    }
    Err(refusal.expect("there is a mode"))
        .during(format_args!("attach to {interface} in that mode; try another"))
}

/// Whether its frames are Ethernet's, and whether it is a veth. Only the socket's own namespace is asked,
/// which `/sys` may not be of.
fn describe(socket: &OwnedFd, interface: &str) -> (bool, bool) {
    const GET_DRIVER: u8 = 3;
    // This is `struct ethtool_drvinfo`, which has the command and then the driver's name.
    let mut driver = [0u8; 196];
    driver[0] = GET_DRIVER;
    // SAFETY: zero is a valid request, and the name is shorter than its field, since it has an index. Each
    // call writes only to the request, or to the buffer that it points to, which has the kernel's size.
    let family = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(interface.bytes()).for_each(|(to, byte)| *to = byte as _);
        request.ifr_ifru.ifru_data = driver.as_mut_ptr().cast();
        libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request);
        libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFHWADDR as _, &mut request);
        request.ifr_ifru.ifru_hwaddr.sa_family
    };
    (
        matches!(family, libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK),
        driver[4..].starts_with(b"veth\0"),
    )
}

/// Aya may fall back on netlink, whose programs outlive their process, so the link is made here.
fn link(program: &Xdp, index: u32, mode: XdpMode) -> io::Result<OwnedFd> {
    const LINK_CREATE: libc::c_long = 28;
    const XDP: u32 = 37;
    let flags = if mode == XdpMode::Generic { 2 } else { 4 };
    let attributes =
        [program.fd().expect("it is loaded").as_fd().as_raw_fd() as u32, index, XDP, flags];
    // SAFETY: the kernel reads that many bytes, and the descriptor that it gives is nobody else's.
    unsafe {
        match libc::syscall(libc::SYS_bpf, LINK_CREATE, &attributes, size_of_val(&attributes)) {
            ..0 => Err(io::Error::last_os_error()),
            link => Ok(OwnedFd::from_raw_fd(link as i32)),
        }
    }
}

/// Before Linux 6.6 this is a filter, which a killed process leaves behind. It does nothing without its
/// XDP program, and the next switch removes it.
fn attach_notify(program: &mut SchedClassifier, interface: &str) -> Result<()> {
    // It goes first, since another program may not pass a packet on.
    let mut options = TcAttachOptions::TcxOrder(LinkOrder::first());
    if KernelVersion::current().is_ok_and(|it| it < KernelVersion::new(6, 6, 0)) {
        options = TcAttachOptions::Netlink(Default::default());
        let _ = tc::qdisc_add_clsact(interface);
        let _ = tc::qdisc_detach_program(interface, TcAttachType::Ingress, NOTIFY);
    }
    let attached = program.attach_with_options(interface, TcAttachType::Ingress, options);
    attached.map(drop).map_err(|error| failure("attach the switch's tc program", &error))
}

impl Attachment {
    /// An administrator may have detached it, or the interface may have gone.
    pub fn is_attached(&self) -> bool {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.link.as_raw_fd()));
        !info.is_ok_and(|info| {
            info.lines().any(|line| line.split_whitespace().eq(["ifindex:", "0"]))
        })
    }
}
