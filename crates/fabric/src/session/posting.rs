//! Checks an operation when it is posted, so that one that is refused changes nothing.

use super::Session;
use super::pending::{BlockList, Cursor, Held, Job, Operation, Transfer};
use super::scope::explain_to_reader;
use crate::counters::Count;
use crate::limits::{MAX_BLOCKS, MAX_INLINE, MAX_PENDING};
use crate::memory::Span;
use crate::op::{Blocks, Place, Way, Work};
use crate::region::{Route, part_of};
use crate::{Block, Buffer, Error, Import, Op, Outcome, Rejected, Result, Rights};

impl Session {
    /// Accepts an operation, and gives the length of its local side.
    #[inline]
    pub fn post(&mut self, tag: u64, op: Op) -> Result<usize, Rejected> {
        let local = match self.check(&op) {
            Ok(local) => local,
            Err(error) if self.may_only_read => return Err(op.reject(explain_to_reader(error))),
            Err(error) => return Err(op.reject(error)),
        };
        match op.work.route() {
            Some(Route::Mapped(_)) if self.pending.is_empty() => {
                // SAFETY: `op` keeps the local side for the whole of this call.
                let result = unsafe { run_mapped(op.work, local) };
                let buffer = if let Place::Buffer(buffer) = op.local { Some(buffer) } else { None };
                self.mailbox.complete(tag, result, buffer);
            }
            _ => self.accept(tag, op, local)?,
        }
        self.untaken += 1;
        self.counters.add(Count::Operations, 1);
        Ok(local.len())
    }

    /// If not, the program will be told when there is.
    #[inline]
    pub fn has_room_for(&mut self, op: &Op) -> bool {
        if self.untaken >= MAX_PENDING {
            self.counters.add(Count::Stalls, u64::from(!self.awaits_room));
            self.awaits_room = true;
            return false;
        }
        !matches!(op.work, Work::Send) || self.check_credit(0) != Err(Error::Full)
    }

    /// Gives the local side of an operation that may go ahead.
    #[inline]
    fn check(&mut self, op: &Op) -> Result<Span> {
        self.check_open()?;
        if !self.has_room_for(op) {
            return Err(Error::Full);
        }
        let local = self.check_local(op)?;
        match op.work {
            Work::Transfer { way, import, blocks } => {
                self.check_import(import)?;
                let total = check_transfer(way, import, blocks, &op.local, local)?;
                self.counters.add(way.count(), total);
            }
            Work::Atomic { import, address, .. } => {
                self.check_import(import)?;
                import.descriptor().extent.locate_word(address)?;
            }
            Work::Send => {
                self.check_credit(local.len())?;
                prepare(&op.local, local, false)?;
                self.charge(local.len());
            }
            Work::Import(_) | Work::Flush => {}
        }
        Ok(local)
    }

    #[inline]
    fn check_local(&self, op: &Op) -> Result<Span> {
        match &op.local {
            Place::Keyed(key, range) => {
                if !self.scope.takes_local(key.issuer) {
                    return Err(Error::WrongDomain);
                }
                if key.grant.is_revoked() {
                    return Err(Error::Revoked);
                }
                if let Work::Transfer { way: Way::Read, .. } = op.work {
                    key.grant.descriptor.extent.require(Rights::LOCAL_WRITE)?;
                }
                key.reach(range.clone())
            }
            Place::Buffer(buffer) => Ok(buffer.span()),
            Place::Inline(bytes) => {
                Error::at_most("bytes in an inline write", bytes.len(), MAX_INLINE)?;
                Ok(Span::of(bytes))
            }
            Place::Borrowed(span) => Ok(*span),
        }
    }

    #[inline]
    fn check_import(&self, import: &Import) -> Result<()> {
        if !import.is_of(self.mailbox.connection) {
            return Err(Error::invalid(
                "the import is another connection's; import it on this one",
            ));
        }
        Ok(())
    }

    /// Takes what the operation has borrowed, and queues it.
    fn accept(&mut self, tag: u64, op: Op, mut local: Span) -> Result<(), Rejected> {
        let job = match op.work {
            Work::Import(descriptor) => Job::Import(*descriptor),
            Work::Transfer { way, import, blocks } => Job::Transfer(Transfer {
                way,
                import: import.clone(),
                blocks: match blocks {
                    Blocks::Whole(remote) => {
                        BlockList::One([Block { local: 0, remote, len: local.len() }])
                    }
                    Blocks::Many(blocks) => BlockList::Many(blocks.to_vec()),
                },
                requested: Cursor::default(),
                landed: Cursor::default(),
            }),
            Work::Atomic { import, address, atomic } => {
                Job::Atomic { import: import.clone(), address, atomic }
            }
            Work::Send => Job::Send,
            Work::Flush => Job::Flush,
        };
        let held = match op.local {
            Place::Keyed(key, _) => Held::Region(key.backing.clone()),
            Place::Buffer(buffer) => Held::Buffer(buffer),
            Place::Inline([]) | Place::Borrowed(_) => Held::Nothing,
            Place::Inline(_) => {
                // SAFETY: the slice is borrowed for this call.
                let copy = unsafe { Buffer::copy_of(local) }.map_err(|error| op.reject(error))?;
                local = copy.span();
                Held::Copy(copy)
            }
        };
        self.push(Operation { tag: Some(tag), job, local, held, ..Operation::default() });
        Ok(())
    }
}

/// Checks both sides of every block, and gives their total length.
#[inline]
fn check_transfer(
    way: Way,
    import: &Import,
    blocks: Blocks,
    place: &Place,
    local: Span,
) -> Result<u64> {
    let extent = &import.descriptor().extent;
    extent.require(way.right())?;
    let check = |local: Span, remote| {
        extent.locate(remote, local.len() as u64)?;
        prepare(place, local, way == Way::Read).map(|()| local.len() as u64)
    };
    match blocks {
        Blocks::Whole(remote) => check(local, remote),
        Blocks::Many(blocks) => {
            Error::at_most("blocks in one operation", blocks.len(), MAX_BLOCKS)?;
            blocks.iter().try_fold(0u64, |total, block| {
                let part = part_of(local, block.local..block.local.saturating_add(block.len))?;
                Ok(total.saturating_add(check(part, block.remote)?))
            })
        }
    }
}

#[inline]
fn prepare(place: &Place, span: Span, to_write: bool) -> Result<()> {
    match place {
        Place::Keyed(key, _) => key.backing.prepare(span, to_write),
        _ => Ok(()),
    }
}

/// Carries out a checked operation on a mapped import.
///
/// # Safety
/// `local` is mapped, and may be overwritten if the operation is a read.
#[inline]
pub(super) unsafe fn run_mapped(work: Work, local: Span) -> Result<Outcome> {
    let mapped = |import| Import::mapped(import).expect("the caller saw the mapping");
    match work {
        Work::Atomic { import, address, atomic } => {
            mapped(import).atomic(address, atomic).map(Outcome::Value)
        }
        // SAFETY: the caller vouches for the local side.
        Work::Transfer { way, import, blocks } => unsafe {
            match blocks {
                Blocks::Whole(address) => mapped(import).transfer(way, address, local),
                Blocks::Many(blocks) => mapped(import).transfer_blocks(way, blocks, local),
            }
            .map(|()| Outcome::Done)
        },
        Work::Import(_) | Work::Send | Work::Flush => unreachable!("these name no import"),
    }
}
