//! A pool's committed image as a read-only region, and lookups in it by one-sided reads.

mod offer;

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};
use std::{fmt, slice, thread};

use farlane_fabric::parts::Backoff;
use farlane_fabric::{Domain, Lane, Remote};
use zerocopy::{FromZeros, IntoBytes};

pub use offer::Offer;

use crate::format::{Commit, Identity, PAGE, STAMP, Stamp};
use crate::source::Memory;
use crate::{Error, Result, Source, Stored, limits};

/// A small read brings this much, since the next is often near and a round trip costs more.
const AHEAD: u64 = 1024;

/// The pause after an attempt that met a commit: at first, and at most.
const PAUSE: [Duration; 2] = [Duration::from_micros(5), Duration::from_millis(10)];

/// A pool that grows is offered anew, which cuts off whoever is opening it, in any of several ways. Only a
/// revoked region is a sure sign of that, so other failures are allowed for just so often.
const REOPENINGS: u32 = 8;

/// A pool that another process [offers](Offer). That process takes no part in a lookup.
pub struct RemotePool {
    domain: Domain,
    address: String,
    timeout: Duration,
    remote: Remote,
    identity: Identity,
}

impl RemotePool {
    /// `timeout` is for the pool to appear, and for each lookup.
    pub fn open(domain: &Domain, address: &str, timeout: Duration) -> Result<Self> {
        let (start, mut backoff, mut doubts) = (Instant::now(), Backoff::default(), 0);
        loop {
            match Self::open_once(domain, address, timeout.saturating_sub(start.elapsed())) {
                Ok(mut pool) => {
                    pool.timeout = timeout;
                    pool.remote.set_timeout(Some(timeout));
                    return Ok(pool);
                }
                Err(error) if start.elapsed() >= timeout => return Err(error),
                Err(Error::Fabric(farlane_fabric::Error::Revoked)) => {}
                Err(Error::Fabric(error))
                    if doubts < REOPENINGS
                        && !matches!(error, farlane_fabric::Error::Refused(_)) =>
                {
                    doubts += 1
                }
                Err(error) => return Err(error),
            }
            thread::sleep(backoff.pause(PAUSE));
        }
    }

    fn open_once(domain: &Domain, address: &str, timeout: Duration) -> Result<Self> {
        let mut remote = domain.open(address, timeout)?;
        remote.set_timeout(Some(timeout));
        let mut first = vec![0; remote.len().min(PAGE) as usize];
        remote.read_at(0, &mut first)?;
        let identity = Identity::parse(&first)?;
        Ok(Self { domain: domain.clone(), address: address.into(), timeout, remote, identity })
    }

    /// The lane that its reads take.
    pub fn lane(&self) -> Lane {
        self.remote.lane()
    }

    /// Runs `lookup` on one commit. If another came meanwhile, its result is dropped and it is run
    /// again; so it may see nonsense, and should do nothing but read.
    pub fn lookup<T>(&mut self, mut lookup: impl FnMut(&View) -> Result<T>) -> Result<T> {
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        loop {
            let failure = match self.attempt(&mut lookup) {
                Ok(Some(result)) => return result,
                Ok(None) => Error::Unsettled,
                Err(failure) => failure,
            };
            if start.elapsed() >= self.timeout {
                return Err(failure);
            }
            thread::sleep(backoff.pause(PAUSE));
            // A pool that has grown is offered anew.
            if matches!(failure, Error::Fabric(_)) {
                self.reconnect(self.timeout.saturating_sub(start.elapsed()))?;
            }
        }
    }

    fn attempt<T>(&mut self, lookup: impl FnOnce(&View) -> Result<T>) -> Result<Option<Result<T>>> {
        let Some(commit) = stamp(&mut self.remote)? else { return Ok(None) };
        if commit.size > self.remote.len() {
            return Err(farlane_fabric::Error::Revoked.into());
        }
        let link = RefCell::new(Link { remote: &mut self.remote, at: 0, ahead: Vec::new() });
        let result = lookup(&View { link, origin: self.identity.origin(), commit, hops: 0.into() });
        Ok((stamp(&mut self.remote)? == Some(commit)).then_some(result))
    }

    fn reconnect(&mut self, timeout: Duration) -> Result<()> {
        let Self { mut remote, identity, .. } = Self::open(&self.domain, &self.address, timeout)?;
        if identity.id != self.identity.id {
            let text = format!("{} is now another pool; open it again", self.address);
            return Err(Error::Invalid(text.into()));
        }
        remote.set_timeout(Some(self.timeout));
        self.remote = remote;
        Ok(())
    }
}

fn stamp(remote: &mut Remote) -> Result<Option<Commit>> {
    let mut stamp = Stamp::new_zeroed();
    // On shared memory these are plain loads, which must stay on their side of the lookup's.
    std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
    remote.read_at(STAMP, stamp.as_mut_bytes())?;
    std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
    Ok(stamp.open(0).filter(Commit::is_sound))
}

/// A remote pool during one [lookup](RemotePool::lookup).
pub struct View<'a> {
    link: RefCell<Link<'a>>,
    origin: u64,
    commit: Commit,
    hops: Cell<u64>,
}

struct Link<'a> {
    remote: &'a mut Remote,
    /// What the last small read brought, and from where.
    at: u64,
    ahead: Vec<u8>,
}

impl View<'_> {
    /// The number of the commit.
    pub fn generation(&self) -> u64 {
        self.commit.generation
    }

    fn fetch(&self, at: u64, bytes: &mut [u8]) -> Result<()> {
        if self.hops.replace(self.hops.get() + 1) >= limits::MAX_LOOKUP_READS {
            let text =
                format!("a remote lookup has at most {} reads; split it", limits::MAX_LOOKUP_READS);
            return Err(Error::Invalid(text.into()));
        }
        let (link, len) = (&mut *self.link.borrow_mut(), bytes.len() as u64);
        if len > AHEAD || link.remote.lane() == Lane::Shm {
            return Ok(link.remote.read_at(at, bytes)?);
        }
        if at < link.at || at + len > link.at + link.ahead.len() as u64 {
            link.at = at;
            link.ahead.resize(AHEAD.min(self.size() - at) as usize, 0);
            link.remote.read_at(at, &mut link.ahead).inspect_err(|_| link.ahead.clear())?;
        }
        bytes.copy_from_slice(&link.ahead[(at - link.at) as usize..][..bytes.len()]);
        Ok(())
    }
}

impl Source for View<'_> {}

impl Memory for View<'_> {
    fn origin(&self) -> u64 {
        self.origin
    }

    fn size(&self) -> u64 {
        self.commit.size
    }

    fn items<T: Stored>(&self, offset: u64, count: u64) -> Result<Cow<'_, [T]>> {
        let range = self.locate::<T>(offset, count)?;
        if range.end - range.start > limits::MAX_REMOTE_READ {
            let text = format!(
                "a remote read has at most {} bytes; read items singly",
                limits::MAX_REMOTE_READ
            );
            return Err(Error::Invalid(text.into()));
        }
        // SAFETY: any bytes are a `T`.
        let mut items = vec![unsafe { std::mem::zeroed::<T>() }; count as usize];
        // SAFETY: as above, and it has no padding.
        let bytes =
            unsafe { slice::from_raw_parts_mut(items.as_mut_ptr().cast(), size_of_val(&*items)) };
        self.fetch(offset, bytes).map(|()| items.into())
    }
}

impl fmt::Debug for RemotePool {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("RemotePool").field("address", &self.address).finish_non_exhaustive()
    }
}
