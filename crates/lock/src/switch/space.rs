//! Which parts of the shared array are free.

use std::collections::BTreeMap;

/// Queues have few different sizes, so most that come take the place of one that went. The rest are put at
/// the end, and when that is reached, all are packed.
pub struct Space {
    pub slots: u32,
    pub used: u32,
    end: u32,
    /// Their left bounds, by size.
    holes: BTreeMap<u32, Vec<u32>>,
}

impl Space {
    pub fn new(slots: u32) -> Self {
        Self { slots, used: 0, end: 0, holes: BTreeMap::new() }
    }

    /// Gives the left bound.
    pub fn take(&mut self, size: u32) -> Option<u32> {
        let left = match self.holes.get_mut(&size).and_then(Vec::pop) {
            Some(left) => left,
            None if self.end + size > self.slots => return None,
            None => {
                self.end += size;
                self.end - size
            }
        };
        self.used += size;
        Some(left)
    }

    pub fn give_back(&mut self, left: u32, size: u32) {
        self.holes.entry(size).or_default().push(left);
        self.used -= size;
    }

    /// Whether packing would make room.
    pub fn could_fit(&self, size: u32) -> bool {
        self.used + size <= self.slots
    }
}
