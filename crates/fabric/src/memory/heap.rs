//! Private memory for messages, recycled so that a steady stream allocates nothing.

use std::cell::RefCell;

use rustix::io::Errno;
use zerocopy::FromZeros;

use crate::error::{Error, Result};

/// Sizes are powers of two from 128 bytes to 4 MiB. Anything larger is not worth keeping.
const SMALLEST: usize = 128;
const CLASSES: usize = 16;

/// What one thread keeps for reuse.
const KEPT_BYTES: usize = 8 << 20;
const KEPT_OF_A_SIZE: usize = 128;

#[derive(Default)]
struct Spares {
    classes: [Vec<Vec<u8>>; CLASSES],
    bytes: usize,
}

thread_local! {
    static SPARES: RefCell<Spares> = RefCell::default();
}

fn class_of(len: usize) -> Option<usize> {
    (len <= SMALLEST << (CLASSES - 1))
        .then(|| len.div_ceil(SMALLEST).next_power_of_two().ilog2() as usize)
}

/// Heap bytes that go back to the dropping thread's spares.
#[derive(Default)]
pub(crate) struct Heap(pub Vec<u8>);

impl Heap {
    /// At least `len` bytes, which may hold an earlier message. A large block takes no
    /// memory until it is written, so a peer that announces much and sends little costs little.
    pub fn with_room(len: usize) -> Result<Self> {
        let class = class_of(len);
        let spare = class.and_then(|class| {
            let take = |spares: &RefCell<Spares>| {
                let mut spares = spares.borrow_mut();
                let bytes = spares.classes[class].pop()?;
                spares.bytes -= bytes.len();
                Some(bytes)
            };
            SPARES.try_with(take).ok()?
        });
        spare
            .map(Self)
            .map_or_else(|| Self::zeroed(class.map_or(len, |class| SMALLEST << class)), Ok)
    }

    /// Frees all but `most` of this thread's spares of one size.
    pub fn keep_only(most: usize, len: usize) {
        let Some(class) = class_of(len) else { return };
        let _ = SPARES.try_with(|spares| {
            let Spares { classes, bytes } = &mut *spares.borrow_mut();
            *bytes -= classes[class].len().saturating_sub(most) * (SMALLEST << class);
            classes[class].truncate(most);
        });
    }

    pub fn zeroed(len: usize) -> Result<Self> {
        u8::new_vec_zeroed(len)
            .map(Self)
            .map_err(|_| Error::system(format!("allocate {len} bytes"), Errno::NOMEM))
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        let len = self.0.len();
        let fits =
            |&class: &usize| SMALLEST << class == self.0.capacity() && len == self.0.capacity();
        let Some(class) = class_of(len).filter(fits) else { return };
        let _ = SPARES.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if spares.bytes + len <= KEPT_BYTES && spares.classes[class].len() < KEPT_OF_A_SIZE {
                spares.bytes += len;
                spares.classes[class].push(std::mem::take(&mut self.0));
            }
        });
    }
}
