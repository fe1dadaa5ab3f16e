//! Memory that another party may be writing, which therefore is never a Rust reference.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

/// An address and a length, laid out like `struct iovec`.
///
/// A span keeps nothing alive. Whoever touches its bytes vouches that they are still mapped.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: a span is only a pair of numbers; every access to its bytes is `unsafe`.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    pub const EMPTY: Self = Self { start: ptr::dangling_mut(), len: 0 };

    #[inline]
    pub const fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// A span to read from.
    #[inline]
    pub const fn of(bytes: &[u8]) -> Self {
        Self::new(bytes.as_ptr().cast_mut(), bytes.len())
    }

    #[inline]
    pub const fn of_mut(bytes: &mut [u8]) -> Self {
        Self::new(bytes.as_mut_ptr(), bytes.len())
    }

    #[inline]
    pub const fn start(self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub const fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    pub fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.start.addr() + other.len <= self.start.addr() + self.len
    }

    /// Panics outside the span, so that a missed check is never a stray access.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        Self::new(self.start.wrapping_add(offset), len)
    }

    #[inline]
    pub fn skip(self, count: usize) -> Self {
        self.part(count, self.len - count)
    }

    /// The first `count` bytes, or all if there are fewer.
    #[inline]
    pub fn take(self, count: usize) -> Self {
        Self::new(self.start, self.len.min(count))
    }

    /// Fills this span from `source`, which is as long and may overlap it. An aligned word
    /// moves in one piece, so that a peer that polls it never sees half.
    ///
    /// # Safety
    /// Both spans are mapped, this one writably, and no reference covers this one.
    #[inline(always)]
    pub unsafe fn copy_from(self, source: Self) {
        assert_eq!(self.len, source.len);
        // SAFETY: the caller vouches for both spans. Bytes that a peer changes meanwhile arrive
        // in some state, and every state is a valid `u8`.
        unsafe {
            if self.len != 8 {
                return ptr::copy(source.start, self.start, self.len);
            }
            let value = match source.word() {
                Some(word) => word.load(Ordering::Relaxed),
                None => source.start.cast::<u64>().read_unaligned(),
            };
            match self.word() {
                Some(word) => word.store(value, Ordering::Relaxed),
                None => self.start.cast::<u64>().write_unaligned(value),
            }
        }
    }

    /// Fills this span from `source` and then from `more`, and leaves the rest in them.
    ///
    /// # Safety
    /// As for [`copy_from`](Self::copy_from), of every span.
    #[inline]
    pub unsafe fn fill_from(mut self, source: &mut Self, more: &mut std::slice::Iter<Self>) {
        while !self.is_empty() {
            if source.is_empty() {
                *source = *more.next().expect("the caller has counted the bytes");
            }
            let step = self.len.min(source.len);
            // SAFETY: the caller vouches for both.
            unsafe { self.take(step).copy_from(source.take(step)) };
            (self, *source) = (self.skip(step), source.skip(step));
        }
    }

    /// The span as an atomic, if it is one aligned word.
    ///
    /// # Safety
    /// The span stays mapped for `'a`, and writably so if the word is written.
    #[inline]
    pub unsafe fn word<'a>(self) -> Option<&'a AtomicU64> {
        let word = self.start.cast::<u64>();
        // SAFETY: the size and alignment are checked here, and the caller vouches for the rest.
        (self.len == 8 && word.is_aligned()).then(|| unsafe { AtomicU64::from_ptr(word) })
    }

    /// # Safety
    /// The span stays mapped and unchanged for `'a`.
    #[inline]
    pub unsafe fn as_slice<'a>(self) -> &'a [u8] {
        // SAFETY: the caller vouches for it.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// The span stays mapped writably for `'a`, and nothing else touches it.
    #[inline]
    pub unsafe fn as_mut_slice<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller vouches for it.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

/// A list of spans that is used up from the front.
#[derive(Default)]
pub(crate) struct Gather {
    spans: Vec<Span>,
    next: usize,
    remaining: usize,
}

impl Gather {
    pub fn clear(&mut self) {
        self.spans.clear();
        (self.next, self.remaining) = (0, 0);
    }

    pub fn push(&mut self, span: Span) {
        if !span.is_empty() {
            self.spans.push(span);
            self.remaining += span.len;
        }
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans[self.next..]
    }

    /// How many bytes are left.
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    pub fn advance(&mut self, mut count: usize) {
        self.remaining -= count;
        while count > 0 {
            let span = &mut self.spans[self.next];
            let step = count.min(span.len);
            *span = span.skip(step);
            count -= step;
            self.next += usize::from(span.is_empty());
        }
    }

    /// Copies as much of `source` as fits into the spans, and says how much.
    ///
    /// # Safety
    /// As for [`Span::copy_from`], of every span.
    pub unsafe fn fill_from(&mut self, source: Span) -> usize {
        let mut done = 0;
        while done < source.len && self.remaining > 0 {
            let target = self.spans[self.next].take(source.len - done);
            // SAFETY: the caller vouches for both.
            unsafe { target.copy_from(source.part(done, target.len)) };
            self.advance(target.len);
            done += target.len;
        }
        done
    }
}
