//! Binding, and accepting peers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use farlane_fabric::parts::{self, PrivateFd};
use farlane_fabric::{ConnectionId, Info, ListenerId};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, sockopt};

use super::{Engine, Timer, Token};
use crate::endpoint::{Endpoint, Place};
use crate::limits::MAX_PEERS;
use crate::link::{Carrier, kernel};
use crate::{Error, Happened, Network, Options, Result};

/// How many peers a listener takes before the socket's other work goes on.
const ACCEPTS_AT_ONCE: usize = 32;

/// How long a listener that can take no more leaves peers waiting before it looks again.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Listener {
    /// As it is bound, and as it was asked for unless that was wild.
    pub endpoint: Arc<str>,
    pub asked: Option<Box<str>>,
    pub options: Arc<Options>,
    pub door: Door,
}

pub(super) enum Door {
    Kernel { socket: PrivateFd, _file: Option<SocketFile> },
    Far(ListenerId),
    Inproc,
}

/// The file of an `ipc://` endpoint, which goes with its socket unless another has taken its place.
pub(super) struct SocketFile {
    path: PathBuf,
    inode: u64,
    /// Its directory was made for it.
    is_wild: bool,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
        let _ = self.path.parent().filter(|_| self.is_wild).map(fs::remove_dir);
    }
}

impl Engine {
    /// Gives the endpoint as it is bound. It may have been `given` a socket that listens there.
    pub fn bind(&mut self, text: &str, given: Option<BorrowedFd>) -> Result<Arc<str>> {
        let asked: Endpoint = text.parse()?;
        // Only a connect can name its peer.
        let options = Arc::new(Options { peer_identity: None, ..Options::clone(&self.options) });
        let failed = |errno| Error::system(format!("bind {text}"), errno);
        let opened = match &asked {
            _ if let Some(listener) = given => adopt(listener, &asked).map_err(failed),
            Endpoint::Inproc(name) => return self.bind_inproc(name, options),
            Endpoint::Far(_) => {
                let listening = self.fabric()?.listen(text);
                listening.map(|(id, address)| (Door::Far(id), address.to_string()))
            }
            Endpoint::Tcp { source: Some(_), .. } => {
                Err(Error::invalid(format!("bad endpoint {text:?}: only a connect has a source")))
            }
            Endpoint::Tcp { place, .. } => bind_tcp(place, &options.network).map_err(failed),
            Endpoint::Ipc(path) => bind_ipc(path, &options.network).map_err(failed),
        };
        let (door, endpoint) = opened.inspect_err(|error| {
            let errno = if let Error::System { errno, .. } = error { *errno } else { libc::EINVAL };
            self.tell(&text.into(), None, Happened::BindFailed(errno));
        })?;
        let (endpoint, mut descriptor) = (Arc::<str>::from(endpoint), None);
        if let Door::Kernel { socket, .. } = &door {
            let token = Token::Listener(self.listeners.vacant_key());
            self.reactor.watch(socket.as_fd(), token, EventFlags::IN)?;
            descriptor = Some(socket.as_fd().as_raw_fd());
        }
        let asked = (!asked.is_wild()).then(|| text.into());
        self.listeners.insert(Listener { endpoint: endpoint.clone(), asked, options, door });
        self.tell(&endpoint, descriptor, Happened::Listening);
        Ok(endpoint)
    }

    /// Stops accepting there, and gives the endpoint that its pipes have.
    pub(super) fn unlisten(&mut self, index: usize) -> Arc<str> {
        let Listener { endpoint, door, .. } = self.listeners.remove(index);
        self.timers.cancel(Timer::Accept(index));
        match door {
            Door::Kernel { socket, .. } => {
                let descriptor = socket.as_fd().as_raw_fd();
                drop(socket);
                self.tell(&endpoint, Some(descriptor), Happened::Closed);
            }
            Door::Far(id) => {
                self.pipes.fabric.iter_mut().for_each(|fabric| fabric.unlisten(id));
                self.tell(&endpoint, None, Happened::Closed);
            }
            Door::Inproc => self.context.names.unbind(&endpoint),
        }
        endpoint
    }

    pub(super) fn accept(&mut self, index: usize) {
        for _ in 0..ACCEPTS_AT_ONCE {
            let Some(Listener { endpoint, options, door: Door::Kernel { socket, .. }, .. }) =
                self.listeners.get(index)
            else {
                return;
            };
            let (endpoint, options) = (endpoint.clone(), options.clone());
            let accepted = match self.pipes.len() {
                ..MAX_PEERS => parts::accept(socket.as_fd()),
                _ => Err(Errno::MFILE),
            };
            match accepted {
                Ok(socket) => self.admit(socket, endpoint, options),
                Err(Errno::AGAIN) => return,
                Err(Errno::CONNABORTED) => {}
                // Most likely descriptors have run out, which a later try may find mended.
                Err(errno) => {
                    self.tell(&endpoint, None, Happened::AcceptFailed(errno.raw_os_error()));
                    return self.set_timer(Timer::Accept(index), ACCEPT_PAUSE);
                }
            }
        }
        self.set_timer(Timer::Accept(index), Duration::from_nanos(1));
    }

    fn admit(&mut self, socket: PrivateFd, endpoint: Arc<str>, options: Arc<Options>) {
        // A peer that has reset its connection has no address, and has left nothing.
        let Ok(far) = net::getpeername(&socket) else { return };
        let far = far.and_then(|far| SocketAddr::try_from(far).ok());
        if options.network.filter.as_ref().is_some_and(|filter| !filter.0(socket.as_fd())) {
            return self.tell(&endpoint, None, Happened::AcceptFailed(libc::EACCES));
        }
        let tuned = match far {
            Some(_) => kernel::tune_tcp(socket.as_fd(), &options.network),
            None => kernel::set_buffers(socket.as_fd(), &options.network),
        };
        if let Err(errno) = tuned {
            return self.tell(&endpoint, None, Happened::AcceptFailed(errno.raw_os_error()));
        }
        let id = self.pipes.add(endpoint, options);
        if self.link(id, Carrier::Kernel(kernel::Socket::new(socket, far)), false) {
            self.begin(id, None);
        }
    }

    pub(super) fn accept_far(&mut self, listener: ListenerId, line: ConnectionId, info: &Info) {
        let is_it = |it: &&Listener| matches!(it.door, Door::Far(id) if id == listener);
        let found = self.listeners.iter().map(|(_, listener)| listener).find(is_it);
        let found = found.filter(|_| self.pipes.len() < MAX_PEERS);
        let id = found.map(|it| self.pipes.add(it.endpoint.clone(), it.options.clone()));
        let fabric = self.pipes.fabric.as_mut().expect("it brought the peer");
        let Some(id) = id else { return fabric.abort(line) };
        fabric.assign(line, id);
        if self.link(id, Carrier::Fabric(line), false) {
            self.begin(id, Some(info));
        }
    }
}

/// The address of this host that `place` names: by `*`, a number, an interface or a host name.
pub(super) fn local_address(place: &Place, ipv6: bool) -> Result<SocketAddr, Errno> {
    let Place { host, port } = place;
    let any = if ipv6 { IpAddr::V6(Ipv6Addr::UNSPECIFIED) } else { Ipv4Addr::UNSPECIFIED.into() };
    if let Some(ip) = if host == "*" { Some(any) } else { host.parse().ok() } {
        return Ok(SocketAddr::new(ip, *port));
    }
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let mut addresses: Vec<SocketAddr> = interfaces
        .filter(|interface| interface.interface_name == *host)
        .filter_map(|interface| {
            let address = interface.address?;
            let v4 = address.as_sockaddr_in().map(|it| SocketAddr::V4((*it).into()));
            v4.or(address.as_sockaddr_in6().map(|it| SocketAddr::V6((*it).into())))
        })
        .collect();
    if addresses.is_empty() {
        addresses.extend((&**host, 0).to_socket_addrs().into_iter().flatten());
    }
    let mut address =
        *addresses.iter().min_by_key(|it| it.is_ipv6() != ipv6).ok_or(Errno::NODEV)?;
    address.set_port(*port);
    Ok(address)
}

fn bind_tcp(place: &Place, network: &Network) -> Result<(Door, String), Errno> {
    let mut address = local_address(place, network.ipv6)?;
    let socket = kernel::open_tcp(address, network).or_else(|errno| match errno {
        Errno::AFNOSUPPORT if place.host == "*" => {
            address.set_ip(Ipv4Addr::UNSPECIFIED.into());
            kernel::open_tcp(address, network)
        }
        errno => Err(errno),
    })?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, network.backlog.unwrap_or(i32::MAX))?;
    let bound = SocketAddr::try_from(net::getsockname(&socket)?)?;
    Ok((Door::Kernel { socket, _file: None }, format!("tcp://{bound}")))
}

fn adopt(listener: BorrowedFd, asked: &Endpoint) -> Result<(Door, String), Errno> {
    let bound = net::getsockname(listener)?;
    let endpoint = match asked {
        _ if !sockopt::socket_acceptconn(listener)? => return Err(Errno::INVAL),
        Endpoint::Tcp { .. } => format!("tcp://{}", SocketAddr::try_from(bound)?),
        Endpoint::Ipc(path) if bound.address_family() == AddressFamily::UNIX => {
            format!("ipc://{path}")
        }
        _ => return Err(Errno::AFNOSUPPORT),
    };
    let socket = PrivateFd::open(|| rustix::io::fcntl_dupfd_cloexec(listener, 0))?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok((Door::Kernel { socket, _file: None }, endpoint))
}

pub(super) fn unix_address(path: &str) -> Result<SocketAddrUnix, Errno> {
    match path.strip_prefix('@') {
        _ if path.len() > 107 => Err(Errno::NAMETOOLONG),
        Some(name) => SocketAddrUnix::new_abstract_name(name.as_bytes()),
        None => SocketAddrUnix::new(path),
    }
}

fn bind_ipc(path: &str, network: &Network) -> Result<(Door, String), Errno> {
    let errno = |error: std::io::Error| Errno::from_io_error(&error).unwrap_or(Errno::IO);
    let (is_wild, mut path) = (path == "*", path.to_owned());
    if is_wild {
        let directory = env::temp_dir().join(format!("farlane-{:016x}", parts::random::<u64>()));
        fs::DirBuilder::new().mode(0o700).create(&directory).map_err(errno)?;
        path = directory.join("socket").to_string_lossy().into();
    }
    let (address, socket) = (unix_address(&path)?, parts::stream(AddressFamily::UNIX)?);
    let is_file = !path.starts_with('@');
    // As in libzmq, the last to bind has the path. A file with something in it is left alone.
    let is_spare =
        |file: fs::Metadata| file.file_type().is_socket() || (file.is_file() && file.len() == 0);
    if is_file && fs::symlink_metadata(&path).is_ok_and(is_spare) {
        let _ = fs::remove_file(&path);
    }
    net::bind(&socket, &address)?;
    let file = (is_file && (is_wild || !network.leaves_file)).then(|| {
        let (inode, path) = (fs::symlink_metadata(&path)?.ino(), std::path::absolute(&path)?);
        Ok(SocketFile { path, inode, is_wild })
    });
    let file = file.transpose().map_err(errno)?;
    net::listen(&socket, network.backlog.unwrap_or(i32::MAX))?;
    Ok((Door::Kernel { socket, _file: file }, format!("ipc://{path}")))
}
