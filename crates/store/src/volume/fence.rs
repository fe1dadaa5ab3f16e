//! Which holder of a lock may change a volume.
//!
//! A fence belongs to a name, so it stays when the volume of that name is replaced. It is changed by
//! one thread at a time, and is in force before it is durable.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Catalog, Volume};
use crate::wire::control::Pass;
use crate::{Error, ErrorKind, Fence, Result, VolumeInfo, lock};

/// The longest name of a lock, and the highest token.
const MAX_LOCK: usize = 200;
const MAX_TOKEN: u64 = i64::MAX as u64;

/// The `writer` of a volume that has no fence, and of one that no holder has opened yet.
const ANYONE: u64 = 0;
const NOBODY: u64 = u64::MAX;

#[derive(Default)]
pub(crate) struct Fencing {
    /// The one token under which changes are made.
    writer: AtomicU64,
    /// As it is on the disk.
    fence: Mutex<Option<Fence>>,
}

impl Fencing {
    pub fn get(&self) -> Option<Fence> {
        lock(&self.fence).clone()
    }

    pub(super) fn set(&self, fence: Option<Fence>) {
        let writer =
            fence.as_ref().map_or(ANYONE, |it| if it.mark == 0 { NOBODY } else { it.mark });
        self.writer.store(writer, Ordering::SeqCst);
        *lock(&self.fence) = fence;
    }

    #[inline]
    pub fn admits(&self, token: u64) -> bool {
        let writer = self.writer.load(Ordering::SeqCst);
        writer == ANYONE || writer == token
    }

    #[cold]
    pub fn refusal(&self, token: u64) -> Error {
        let Fence { lock, mark } = self.get().unwrap_or_default();
        match token {
            0 => ErrorKind::Fenced.because(format_args!(
                "the volume is fenced by the lock {lock:?}; change it under that lock's token, as \
                 `farlane lock` passes it, or unfence it"
            )),
            _ => ErrorKind::Fenced.because(format_args!(
                "token {token} is not the newest that the volume has been opened with, which is \
                 {mark}; take the lock {lock:?} again, and open it with the new token; if that is \
                 lower too, unfence the volume and fence it again"
            )),
        }
    }

    pub fn check(&self, token: u64) -> Result<()> {
        if self.admits(token) { Ok(()) } else { Err(self.refusal(token)) }
    }

    /// For what no token allows.
    pub(super) fn check_unfenced(&self) -> Result<()> {
        self.get().map_or(Ok(()), |it| Err(unfence_first(&it)))
    }
}

impl Catalog {
    /// The fence that the disk has for a name.
    pub(super) fn fence_of(&self, name: &str) -> Result<Option<Fence>> {
        self.directory.as_ref().map_or(Ok(None), |directory| directory.fence(name))
    }

    fn save(&self, name: &str, fencing: &Fencing, fence: Option<Fence>) -> Result<()> {
        self.directory
            .iter()
            .try_for_each(|directory| directory.set_fence(name, fence.as_ref()))?;
        fencing.set(fence);
        Ok(())
    }

    /// Binds a volume to a lock, or with `None` frees it.
    pub fn fence(&self, name: &str, lock: Option<String>) -> Result<VolumeInfo> {
        let volume = self.find(name)?;
        match (volume.fencing.get(), lock) {
            (_, Some(lock))
                if !(1..=MAX_LOCK).contains(&lock.len()) || lock.contains(char::is_control) =>
            {
                Err(ErrorKind::Invalid.because(format_args!(
                    "a lock's name has from 1 to {MAX_LOCK} bytes, and no control character"
                )))
            }
            (Some(old), Some(lock)) if old.lock != lock => Err(unfence_first(&old)),
            (Some(_), Some(_)) => Ok(()),
            (_, lock) => self.save(name, &volume.fencing, lock.map(|lock| Fence { lock, mark: 0 })),
        }?;
        Ok(volume.info())
    }

    /// Durably raises a volume's mark to a pass's token. Gives the token that counts on this volume.
    pub fn raise_mark(&self, volume: &Volume, pass: &Pass) -> Result<u64> {
        self.raise(&volume.info().name, &volume.fencing, pass)
    }

    /// Refuses a pass that may not give new contents to a name, whose `volume` may be gone or damaged.
    pub(super) fn admit(&self, name: &str, volume: Option<&Volume>, pass: &Pass) -> Result<()> {
        let stored = Fencing::default();
        if volume.is_none() {
            stored.set(self.fence_of(name)?);
        }
        let fencing = volume.map_or(&stored, |volume| &volume.fencing);
        fencing.check(self.raise(name, fencing, pass)?)
    }

    fn raise(&self, name: &str, fencing: &Fencing, Pass { token, lock }: &Pass) -> Result<u64> {
        if *token > MAX_TOKEN {
            return Err(ErrorKind::Invalid
                .because(format_args!("{token} is no token, since those are below 2^63")));
        }
        let is_for_it = |fence: &Fence| lock.as_ref().is_none_or(|lock| *lock == fence.lock);
        let Some(fence) = fencing.get().filter(is_for_it) else { return Ok(0) };
        // An attempt that failed has left its token in force, and perhaps on the disk.
        let writer = fencing.writer.load(Ordering::SeqCst);
        if *token > fence.mark && (writer == NOBODY || *token >= writer) {
            fencing.writer.store(*token, Ordering::SeqCst);
            self.save(name, fencing, Some(Fence { mark: *token, ..fence }))?;
        }
        Ok(*token)
    }
}

fn unfence_first(Fence { lock, .. }: &Fence) -> Error {
    ErrorKind::Fenced
        .because(format_args!("the volume is fenced by the lock {lock:?}; unfence it first"))
}
