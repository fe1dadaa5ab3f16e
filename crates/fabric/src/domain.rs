//! Protection domains.

use std::any::Any;
use std::collections::hash_map::{Entry, HashMap};
use std::fmt;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use crate::region::{Grant, Issuer};
use crate::sys::{self, fork::Generation, lock};
use crate::{Error, Region, RegionBuilder, RemoteKey, Result, Rights};

/// A protection domain: a key works only on connections of the domain that issued it.
///
/// Clones are handles to the same domain. A domain opens nothing until it has a connection.
#[derive(Clone)]
pub struct Domain(Arc<Inner>);

struct Inner {
    issuer: Issuer,
    grants: Mutex<HashMap<RemoteKey, Arc<Grant>>>,
    /// What lanes keep for the domain, such as its place on each device.
    attachments: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
    tenants: Mutex<HashMap<String, Domain>>,
    generation: Generation,
}

impl Domain {
    /// An empty domain.
    pub fn new() -> Result<Self> {
        static PROCESS: LazyLock<u64> = LazyLock::new(sys::random);
        static DOMAINS: AtomicU64 = AtomicU64::new(0);
        let issuer = Issuer {
            // The pid tells forked children from their parent and each other.
            process: (*PROCESS ^ u64::from(std::process::id())).into(),
            domain: DOMAINS.fetch_add(1, Ordering::Relaxed).into(),
        };
        let generation = Generation::current();
        Ok(Self(Arc::new(Inner {
            issuer,
            grants: Mutex::default(),
            attachments: Mutex::default(),
            tenants: Mutex::default(),
            generation,
        })))
    }

    /// Allocates a region of `len` zeros. See [`RegionBuilder::allocate`].
    pub fn allocate(&self, len: usize, rights: Rights) -> Result<Region> {
        self.region(rights).allocate(len)
    }

    /// Makes a region of memory that the program has. See [`RegionBuilder::register`].
    pub fn register<T>(&self, memory: T, rights: Rights) -> Result<Region>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        self.region(rights).register(memory)
    }

    /// Makes a region of a file. See [`RegionBuilder::map_file`].
    pub fn map_file(&self, file: impl AsFd, rights: Rights) -> Result<Region> {
        self.region(rights).map_file(file)
    }

    /// Starts a region with a choice of addressing and pages.
    pub fn region(&self, rights: Rights) -> RegionBuilder {
        RegionBuilder::new(self, rights)
    }

    /// The domain that this one's listeners put a [tenant](crate::Peer::tenant) in.
    ///
    /// A tenant reaches only regions and [windows](Region::window_in) of its own domain, and a
    /// [published](Self::publish) one that its credential names. So another's descriptor is of no
    /// use to it. Local keys of both domains work on its connections.
    pub fn tenant(&self, name: &str) -> Result<Self> {
        self.check_ours()?;
        Ok(match lock(&self.0.tenants).entry(name.into()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => place.insert(Self::new()?).clone(),
        })
    }

    #[inline]
    pub(crate) fn issuer(&self) -> Issuer {
        self.0.issuer
    }

    /// Refuses a domain that was inherited through `fork`, whose keys are the parent's.
    pub(crate) fn check_ours(&self) -> Result<()> {
        if self.0.generation.is_current() { Ok(()) } else { Err(Error::Forked) }
    }

    pub(crate) fn insert(&self, grant: Arc<Grant>) -> Result<()> {
        self.check_ours()?;
        lock(&self.0.grants).insert(grant.descriptor.key, grant);
        Ok(())
    }

    pub(crate) fn remove(&self, key: RemoteKey) {
        // In a forked child, the lock may be held by a thread that was left behind.
        if self.check_ours().is_ok() {
            lock(&self.0.grants).remove(&key);
        }
    }

    pub(crate) fn find(&self, key: RemoteKey) -> Option<Arc<Grant>> {
        lock(&self.0.grants).get(&key).cloned()
    }

    /// The attachment that is `wanted`, made if there is none.
    pub(crate) fn attachment<T: Any + Send + Sync>(
        &self,
        wanted: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut attachments = lock(&self.0.attachments);
        if let Some(found) =
            attachments.iter().filter_map(|it| it.clone().downcast().ok()).find(|it| wanted(it))
        {
            return Ok(found);
        }
        let made = Arc::new(make()?);
        attachments.push(made.clone());
        Ok(made)
    }

    /// Why a key that claims this issuer is not in the domain.
    pub(crate) fn explain_missing(&self, issuer: Issuer) -> Error {
        if issuer.process != self.issuer().process {
            Error::Stale
        } else if issuer != self.issuer() {
            Error::WrongDomain
        } else {
            Error::Revoked
        }
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Domain({})", self.issuer().domain)
    }
}
