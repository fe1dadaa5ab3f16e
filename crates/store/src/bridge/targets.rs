//! What the bridge has learnt about its targets: which answer, and which has what.

use std::collections::HashMap;

use farlane_fabric::Address;

use crate::Error;
use crate::limits::MAX_VOLUMES;

pub(super) struct Targets {
    addresses: Vec<Address>,
    /// Whether each was out of reach, or slow to answer, when last tried.
    is_away: Vec<bool>,
    /// Where each name was last found, so that it does not come to mean another target's volume.
    homes: HashMap<String, usize>,
}

impl Targets {
    pub fn new(addresses: &[Address]) -> Self {
        let is_away = vec![false; addresses.len()];
        Self { addresses: addresses.to_vec(), is_away, homes: HashMap::new() }
    }

    pub fn address(&self, target: usize) -> &Address {
        &self.addresses[target]
    }

    pub fn is_away(&self, target: usize) -> bool {
        self.is_away[target]
    }

    pub fn home_of(&self, name: &str) -> Option<usize> {
        self.homes.get(name).copied()
    }

    /// All of them from the `turn`th on, but `home` first and those that are away last.
    pub fn in_order(&self, turn: usize, home: Option<usize>) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.addresses.len()).collect();
        order.rotate_left(turn % self.addresses.len());
        order.sort_by_key(|&target| (Some(target) != home, self.is_away[target]));
        order
    }

    pub fn note_home(&mut self, name: &str, target: usize) {
        if self.homes.len() >= MAX_VOLUMES * self.addresses.len() {
            self.homes.clear();
        }
        if !name.is_empty() {
            self.homes.insert(name.into(), target);
        }
    }

    pub fn note_answer(&mut self, target: usize) {
        if std::mem::take(&mut self.is_away[target]) {
            tracing::warn!("the target {} is back", self.addresses[target]);
        }
    }

    pub fn note_silence(&mut self, target: usize, reason: &Error) {
        if !std::mem::replace(&mut self.is_away[target], true) {
            tracing::warn!("the target {} is out of reach: {reason}", self.addresses[target]);
        }
    }
}
