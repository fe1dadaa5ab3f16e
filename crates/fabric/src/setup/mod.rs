//! From an address to an open link: finding the peer, admitting it, and agreeing on a lane.
//!
//! A handshake is written as straight-line `async` code and run by the poller as a [`Task`],
//! so a slow or silent peer costs a little memory and no thread.

mod admit;
mod channel;
mod device;
mod dial;
mod directory;
mod listen;
mod task;
mod trust;

pub(crate) use admit::Policy;
pub(crate) use channel::Channel;
pub(crate) use dial::Dialer;
pub use directory::runtime_directory;
pub(crate) use listen::Listening;
pub(crate) use task::{Task, Waiter};

use crate::lanes::rdma::Rdma;
use crate::lanes::shm::{Rings, Shm};
use crate::lanes::{AnyLink, tcp::Tcp};
use crate::wire::handshake::{Terms, printable};
use crate::{Domain, Info, Lane, Options, Peer};

/// What a handshake ends with.
pub(crate) struct Established {
    pub link: AnyLink,
    pub domain: Domain,
    pub info: Info,
    pub ours: Terms,
    pub theirs: Terms,
    pub relay: bool,
}

/// What the two ends have settled, apart from the link.
struct Agreement<'a> {
    peer: Peer,
    lane: Lane,
    why_not_faster: Option<&'a str>,
    name: &'a str,
    ours: &'a Options,
    theirs: Terms,
}

/// A lane that is ready for the handshake's socket.
enum Prepared {
    Shm(Rings),
    Rdma(Box<Rdma>),
    Tcp,
}

impl Established {
    fn new(prepared: Prepared, channel: Channel, domain: &Domain, agreement: Agreement) -> Self {
        let Agreement { peer, lane, why_not_faster, name, ours, mut theirs } = agreement;
        let mut link = match prepared {
            Prepared::Shm(rings) => AnyLink::Shm(Shm::new(channel.socket, rings)),
            Prepared::Rdma(mut rdma) => {
                rdma.watch_over(channel.socket);
                AnyLink::Rdma(rdma)
            }
            Prepared::Tcp => AnyLink::Other(Box::new(Tcp::new(channel.socket, ours.relay))),
        };
        let info = Info {
            peer,
            lane,
            why_not_faster: why_not_faster.map(printable),
            device: link.rdma().map(|rdma| rdma.device()),
            capabilities: link.capabilities(),
            name: name.into(),
            greeting: std::mem::take(&mut theirs.greeting),
            max_message: theirs.max_message.min(crate::limits::MAX_MESSAGE as u64) as usize,
            credit: theirs.credit_bytes,
        };
        Self {
            link,
            domain: domain.clone(),
            info,
            ours: ours.terms.clone(),
            theirs,
            relay: ours.relay,
        }
    }
}
