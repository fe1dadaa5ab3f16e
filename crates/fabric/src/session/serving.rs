//! Carries out the peer's requests. Every one is checked against its key, whatever the peer
//! claims to have checked.

use std::sync::Arc;

use super::Session;
use super::outbox::{COPY_UP_TO, Keeper};
use crate::counters::Count;
use crate::limits::{MAX_REQUESTS, REQUEST_BYTES};
use crate::memory::Gather;
use crate::region::{Atomic, Entered, Extent, Grant, Issuer};
use crate::wire::frame::{Frame, Range, Reach};
use crate::{Error, RemoteKey, Result, Rights};

/// Writes that a relay has carried out and not yet answered. It is about to pass a message back
/// anyway, and an answer that goes along saves a system call.
#[derive(Default)]
pub(super) struct Owed {
    answers: u64,
    /// Of those writes, and of the one that is arriving.
    pub bytes: usize,
}

/// With more than this unanswered, the peer may well be waiting.
const MOST_OWED: Owed = Owed { answers: 16, bytes: 256 << 10 };

impl Session {
    pub(super) fn answer_write(&mut self) -> Result<()> {
        let has_room = self.owed.answers < MOST_OWED.answers && self.owed.bytes <= MOST_OWED.bytes;
        if self.relay && has_room && self.link.is_socket() {
            self.owed.answers += 1;
            return Ok(());
        }
        self.reply(Ok(Frame::Done))
    }

    /// Queues the answers that were put off. They go before any later one, with whatever else
    /// is written, and at the latest when the connection is parked.
    #[inline]
    pub(super) fn pay(&mut self) {
        let Owed { answers, .. } = std::mem::take(&mut self.owed);
        for _ in 0..answers {
            self.counters.add(Count::Served, 1);
            self.outbox.frame(Frame::Done);
        }
    }

    /// Answers a request, unless the peer has more unanswered than it may.
    pub(super) fn reply(&mut self, reply: Result<Frame>) -> Result<()> {
        self.pay();
        self.counters.add(Count::Served, 1);
        self.counters.add(Count::Refused, reply.is_err().into());
        self.outbox.frame(reply.unwrap_or_else(|error| Frame::Refused(error.into())));
        while self.replies.pop_front_if(|end| *end <= self.outbox.written()).is_some() {}
        self.replies.push_back(self.outbox.end());
        if self.replies.len() > MAX_REQUESTS {
            return Err(Error::Protocol("too many unanswered requests"));
        }
        Ok(())
    }

    /// Most requests use the key of the one before, which saves the domain's lock.
    fn grant(&mut self, key: RemoteKey) -> Result<Arc<Grant>> {
        if self.last_grant.as_ref().is_none_or(|grant| grant.descriptor.key != key) {
            self.last_grant = self.scope.find(key);
        }
        self.last_grant.clone().ok_or(Error::Revoked)
    }

    pub(super) fn serve_import(
        &mut self,
        key: RemoteKey,
        issuer: Issuer,
    ) -> Result<Frame<'static>> {
        let grant = self.grant(key).map_err(|_| self.scope.explain_missing(key, issuer))?;
        let entered = grant.enter()?;
        let whole = grant.descriptor.extent;
        let extent = Extent { rights: self.scope.narrow(whole.rights), ..whole };
        // A mapping or a device's key would carry all of the key's rights.
        if extent != whole {
            return Ok(Frame::Imported { extent, reach: Reach::Served(None) });
        }
        let mapped = (self.link.sharing())
            .is_some_and(|sharing| entered.files().is_some_and(|files| sharing.send_files(&files)));
        let reach = if mapped {
            Some(Reach::Mapped { atomics: entered.lends_atomics() })
        } else {
            self.export(&grant, &entered)
        };
        Ok(Frame::Imported { extent, reach: reach.unwrap_or(Reach::Served(None)) })
    }

    pub(super) fn serve_atomic(
        &mut self,
        key: RemoteKey,
        address: u64,
        atomic: Atomic,
    ) -> Result<Frame<'static>> {
        let grant = self.grant(key)?;
        self.scope.require(Rights::REMOTE_ATOMIC)?;
        grant.descriptor.extent.locate_word(address)?;
        let entered = grant.enter()?;
        // SAFETY: the word is the key's, and `locate_word` saw the right.
        unsafe { entered.apply(atomic, entered.locate(address, 8)?, address) }.map(Frame::Value)
    }

    /// Queues the data, to be followed at once by the reply that this gives.
    pub(super) fn serve_read(
        &mut self,
        key: RemoteKey,
        ranges: &[Range],
    ) -> Result<Frame<'static>> {
        self.pay();
        let grant = self.grant(key)?;
        grant.descriptor.extent.require(Rights::REMOTE_READ)?;
        let entered = grant.enter()?;
        let sources = &mut self.reader.targets;
        reach_all(&entered, ranges, false, sources)?;
        self.outbox.frame(Frame::Data { len: sources.remaining() as u32 });
        for &span in sources.spans() {
            // SAFETY: `entered` keeps the span mapped now, and the outbox enters the grant again
            // before it touches a piece.
            unsafe {
                if sources.remaining() <= COPY_UP_TO && !self.relay {
                    self.outbox.copy(span);
                } else {
                    self.outbox.splice(span, Keeper::Grant(grant.clone()));
                }
            }
        }
        sources.clear();
        Ok(Frame::Done)
    }

    /// Lists where a write's payload goes, and gives the grant to enter before touching it.
    pub(super) fn place_write(&mut self, key: RemoteKey, ranges: &[Range]) -> Result<Arc<Grant>> {
        let grant = self.grant(key)?;
        self.scope.require(Rights::REMOTE_WRITE)?;
        grant.descriptor.extent.require(Rights::REMOTE_WRITE)?;
        reach_all(&grant.enter()?, ranges, true, &mut self.reader.targets)?;
        Ok(grant)
    }
}

/// The bytes that a request names in all.
pub(super) fn total_of(ranges: &[Range]) -> Result<usize> {
    let total = ranges.iter().fold(0u64, |total, range| total.saturating_add(range.len.get()));
    if total > REQUEST_BYTES {
        return Err(Error::Protocol("an oversized request"));
    }
    Ok(total as usize)
}

/// Lists every range's bytes, or none.
fn reach_all(
    entered: &Entered,
    ranges: &[Range],
    to_write: bool,
    spans: &mut Gather,
) -> Result<()> {
    let list = |range: &Range| {
        let span = entered.locate(range.address.get(), range.len.get())?;
        spans.push(span);
        // The outbox prepares a long reply as it goes.
        if to_write || spans.remaining() <= COPY_UP_TO {
            entered.prepare(span, to_write)
        } else {
            Ok(())
        }
    };
    ranges.iter().try_for_each(list).inspect_err(|_| spans.clear())
}
