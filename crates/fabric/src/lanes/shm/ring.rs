//! The indices of a one-way ring, and how its two ends sleep and wake.
//!
//! A record takes whole cache lines. Its first word holds its length and a stamp that says
//! which lap wrote it, so the consumer polls the very line that brings the data, and a small
//! record costs one cache miss. Neither end believes a word that the other wrote without
//! checking it.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use crate::{Error, Result};

pub(super) const LINE: usize = 64;

/// The bytes of a record's first word.
pub(super) const STAMP: usize = 8;

/// A word that both ends can reach.
#[derive(Clone, Copy)]
pub(super) enum Word {
    /// The first word of this line.
    Line(usize),
    /// How many lines the consumer has finished with.
    Consumed,
    /// Set by a consumer that wants waking when there is a record.
    WantsData,
    /// Set by a producer that wants waking when there is room.
    WantsRoom,
}

/// Where the words are: shared memory in use, and loom's atomics under test.
pub(super) trait Words {
    const LINES: u64;

    fn load(&self, word: Word, order: Ordering) -> u64;
    fn store(&self, word: Word, value: u64, order: Ordering);
    fn swap(&self, word: Word, value: u64) -> u64;
    fn fence(&self);

    /// One side of the sleep protocol: raise the flag, fence, and then look again. The other
    /// publishes, fences and then [takes](Self::take) the flag, so one of them sees the other.
    fn raise(&self, flag: Word) {
        self.swap(flag, 1);
        self.fence();
    }

    #[inline]
    fn take(&self, flag: Word) -> bool {
        self.fence();
        self.load(flag, Relaxed) != 0 && self.swap(flag, 0) != 0
    }

    fn lower(&self, flag: Word) {
        if self.load(flag, Relaxed) != 0 {
            self.swap(flag, 0);
        }
    }
}

/// Some of a record's bytes: where they start, counted from the ring's first, and how many.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Place {
    pub offset: usize,
    pub len: usize,
}

#[inline]
fn stamp(position: u64) -> u32 {
    (position as u32).wrapping_add(1)
}

#[inline]
pub(super) fn lines_for(len: usize) -> u64 {
    (STAMP + len).div_ceil(LINE) as u64
}

#[derive(Default)]
pub(super) struct Producer {
    /// Lines written since the start.
    position: u64,
    /// The consumer's count, as last read.
    consumed: u64,
    /// Below this position, a line may start with last lap's payload instead of a stamp.
    payload_until: u64,
}

impl Producer {
    /// One line stays unused, so that the word after a new record is the producer's to change.
    #[inline]
    fn free<W: Words>(&self) -> u64 {
        W::LINES - 1 - (self.position - self.consumed)
    }

    fn refresh<W: Words>(&mut self, words: &W) {
        // A consumer that lies can only lose its own records.
        self.consumed = words.load(Word::Consumed, Acquire).clamp(self.consumed, self.position);
    }

    /// Room for `len` bytes, or for fewer, or none.
    #[inline(always)]
    pub fn reserve<W: Words>(&mut self, words: &W, len: usize) -> Place {
        let line = self.position % W::LINES;
        let wanted = lines_for(len).min(W::LINES - line);
        if self.free::<W>() < wanted {
            self.refresh(words);
        }
        let room = (wanted.min(self.free::<W>()) as usize * LINE).saturating_sub(STAMP);
        Place { offset: line as usize * LINE + STAMP, len: len.min(room) }
    }

    /// Whether the free lines come to `len` bytes.
    pub fn has_room<W: Words>(&mut self, words: &W, len: usize) -> bool {
        if self.free::<W>() < lines_for(len) {
            self.refresh(words);
        }
        self.free::<W>() >= lines_for(len)
    }

    /// The line that is `ahead` of the next record's, if the consumer has finished with it.
    #[inline]
    pub fn free_line<W: Words>(&self, ahead: u64) -> Option<usize> {
        (ahead < self.free::<W>()).then_some(((self.position + ahead) % W::LINES) as usize)
    }

    /// Shows the consumer the `len` bytes that were reserved and filled.
    #[inline(always)]
    pub fn publish<W: Words>(&mut self, words: &W, len: usize) {
        let (this, next) = (self.position, self.position + lines_for(len));
        let word = |position| Word::Line((position % W::LINES) as usize);
        // The consumer looks there next, and an old payload must not pass for a record.
        if (next < self.payload_until || stamp(next) == 0)
            && words.load(word(next), Relaxed) as u32 == stamp(next)
        {
            words.store(word(next), u64::from(stamp(this)), Relaxed);
        }
        words.store(word(this), (len as u64) << 32 | u64::from(stamp(this)), Release);
        if next - this > 1 {
            self.payload_until = next + W::LINES;
        }
        self.position = next;
    }

    /// Asks to be woken when there is room. False if there is some already.
    pub fn park<W: Words>(&mut self, words: &W) -> bool {
        words.raise(Word::WantsRoom);
        self.refresh(words);
        self.free::<W>() == 0
    }
}

#[derive(Default)]
pub(super) struct Consumer {
    /// Lines up to the end of the current record.
    position: u64,
    /// The count that the producer was last given.
    reported: u64,
    /// What is left of the current record.
    unread: Place,
}

impl Consumer {
    /// The unread part of the current record, or else the next record, or nothing.
    #[inline]
    pub fn peek<W: Words>(&mut self, words: &W) -> Result<Place> {
        if self.unread.len == 0 {
            let line = self.position % W::LINES;
            let word = words.load(Word::Line(line as usize), Acquire);
            if word as u32 == stamp(self.position) {
                let len = (word >> 32) as usize;
                if len == 0 || lines_for(len) > W::LINES - line {
                    return Err(Error::Protocol("a record that does not fit its ring"));
                }
                self.position += lines_for(len);
                self.unread = Place { offset: line as usize * LINE + STAMP, len };
            }
        }
        Ok(self.unread)
    }

    /// What [`peek`](Self::peek) last gave, less what has been consumed.
    #[inline]
    pub fn unread(&self) -> Place {
        self.unread
    }

    /// Finishes with `count` bytes. True if the producer must be woken.
    ///
    /// Room is given back an eighth of the ring at a time, which keeps that word's line quiet.
    #[inline]
    pub fn consume<W: Words>(&mut self, words: &W, count: usize) -> bool {
        self.unread = Place { offset: self.unread.offset + count, len: self.unread.len - count };
        if self.unread.len > 0 || self.position - self.reported < W::LINES.div_ceil(8) {
            return false;
        }
        self.reported = self.position;
        words.store(Word::Consumed, self.position, Release);
        words.take(Word::WantsRoom)
    }

    /// Asks to be woken when there is a record. False if there is one already.
    pub fn park<W: Words>(&mut self, words: &W) -> bool {
        words.raise(Word::WantsData);
        self.peek(words).is_ok_and(|unread| unread.len == 0)
    }
}

#[cfg(test)]
mod tests;
