//! Each thread's buffers for messages, recycled so that a steady stream allocates nothing.

use std::cell::RefCell;
use std::sync::Arc;

use super::{Home, Store};

/// Sizes are powers of two from 64 bytes to 4 MiB. Anything larger is not worth keeping.
const SMALLEST: usize = 64;
const CLASSES: usize = 17;

/// What one thread keeps, with a buffer counted as its size and this much more.
const KEPT_BYTES: usize = 8 << 20;
const OVERHEAD: usize = 192;

#[derive(Default)]
struct Spares {
    classes: [Vec<Arc<Store>>; CLASSES],
    bytes: usize,
}

thread_local! {
    static SPARES: RefCell<Spares> = RefCell::default();
}

#[inline]
fn class_of(len: usize) -> Option<usize> {
    (len <= SMALLEST << (CLASSES - 1))
        .then(|| len.div_ceil(SMALLEST).next_power_of_two().ilog2() as usize)
}

/// Whether a buffer holds `len` bytes, and is not so large that a kept message would waste it.
#[inline(always)]
pub(super) fn suits(capacity: usize, len: usize) -> bool {
    len <= capacity && capacity <= 2 * len + 4 * SMALLEST
}

/// An empty buffer with room for `len` bytes. It takes no memory until it is written.
#[inline]
pub(super) fn take(len: usize) -> Option<Arc<Store>> {
    let Some(class) = class_of(len) else { return make(len) };
    let spare = SPARES.try_with(|spares| {
        let mut spares = spares.borrow_mut();
        let spare = spares.classes[class].pop()?;
        spares.bytes -= (SMALLEST << class) + OVERHEAD;
        Some(spare)
    });
    spare.ok().flatten().or_else(|| make(SMALLEST << class))
}

#[cold]
fn make(capacity: usize) -> Option<Arc<Store>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(capacity).ok()?;
    Some(Arc::new(Store { origin: None, home: Home::Heap(bytes) }))
}

/// Takes an empty buffer that nobody else has.
#[inline]
pub(super) fn keep(store: Arc<Store>, capacity: usize) {
    let Some(class) = class_of(capacity).filter(|class| SMALLEST << class == capacity) else {
        return;
    };
    let _ = SPARES.try_with(|spares| {
        let mut spares = spares.borrow_mut();
        if spares.bytes + capacity + OVERHEAD <= KEPT_BYTES {
            spares.bytes += capacity + OVERHEAD;
            spares.classes[class].push(store);
        }
    });
}
