//! Hints to the processor's caches, and copies that go around them.

use crate::memory::Span;

/// Starts to fetch a line with the right to write it.
#[inline]
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "any address will do")]
pub fn prefetch_to_write(line: *const u8) {
    // SAFETY: a prefetch changes nothing that a program can see, and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
    }
    let _ = line;
}

/// Copies one part of a transfer that is larger than the cache.
///
/// The C library writes a large copy around the cache, which saves reading the target first. It
/// cannot know that many small copies add up to a large one. Call [`finish_streaming`] after them.
/// The processor cannot guess the `next` source either, so that is fetched meanwhile.
///
/// # Safety
/// As for [`Span::copy_from`].
pub(crate) unsafe fn stream(target: Span, source: Span, next: Span) {
    #[cfg(target_arch = "x86_64")]
    if target.len() >= 4096 && target.start().addr().abs_diff(source.start().addr()) >= target.len()
    {
        use std::arch::x86_64::{__m128i, _MM_HINT_T1, _mm_prefetch, _mm_stream_si128};
        const LINE: usize = 64;
        let head = target.start().align_offset(LINE);
        let tail = target.len() - (target.len() - head) % LINE;
        // SAFETY: the caller vouches for both spans, which do not overlap, and each streamed line
        // is aligned and inside them.
        return unsafe {
            target.take(head).copy_from(source.take(head));
            for offset in (head..tail).step_by(LINE) {
                _mm_prefetch::<_MM_HINT_T1>(
                    next.start().wrapping_add(offset.min(next.len())).cast(),
                );
                let line = source.start().add(offset).cast::<[__m128i; 4]>().read_unaligned();
                for (index, part) in line.into_iter().enumerate() {
                    _mm_stream_si128(target.start().add(offset).cast::<__m128i>().add(index), part);
                }
            }
            target.skip(tail).copy_from(source.skip(tail));
        };
    }
    let _ = next;
    // SAFETY: the caller vouches for both spans.
    unsafe { target.copy_from(source) }
}

/// Orders what was [streamed](stream) before every later store.
pub(crate) fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
