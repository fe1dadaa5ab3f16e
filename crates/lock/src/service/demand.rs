//! Which of a server's locks a switch would gain most from.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use foldhash::fast::FixedState;

use super::Service;
use crate::Name;
use crate::limits::{MAX_SWITCH_NAME, MAX_SWITCH_QUEUE};
use crate::name::Spelling;
use crate::table::ClaimId;
use crate::wire::note::{Heat, Offer};

/// The locks that are watched. Once there are half as many, each survey forgets the colder half.
const WATCHED: usize = 1 << 16;

/// The scores below which a lock is forgotten, and is not offered.
const COLD: f32 = 0.5;
const WARM: f32 = 2.5;

/// How many are offered at a time, which bounds the work of moving them.
const OFFERS: usize = 1024;

/// For how many surveys a lock is not offered after a request that did not come through the switch.
const REST: u8 = 3;

pub(super) struct Demand(HashMap<Name, Interest, FixedState>);

#[derive(Default)]
struct Interest {
    heat: Heat,
    rest: u8,
}

impl Demand {
    pub fn new(hasher: FixedState) -> Self {
        Self(HashMap::with_hasher(hasher))
    }

    #[inline]
    fn watch(&mut self, name: &Name) -> Option<&mut Interest> {
        let fits = !matches!(&name.0, Spelling::Text(text) if text.len() > MAX_SWITCH_NAME);
        let has_room = fits && self.0.len() < WATCHED;
        match self.0.entry(name.clone()) {
            Entry::Occupied(entry) => Some(entry.into_mut()),
            Entry::Vacant(entry) => has_room.then(|| entry.insert(Interest::default())),
        }
    }

    /// For a lock that has come back.
    pub fn resume(&mut self, name: &Name, heat: Heat) {
        self.watch(name).into_iter().for_each(|interest| interest.heat = heat);
    }

    /// Stops watching a lock, if it is still fit to be lent.
    pub fn give_up(&mut self, name: &Name) -> bool {
        self.0.get(name).is_some_and(|it| it.rest == 0) && self.0.remove(name).is_some()
    }

    /// The best of those that gain more than `bar`. It ages them all.
    pub fn survey(&mut self, bar: f32) -> Vec<Offer> {
        let (mut offers, cold) =
            (Vec::new(), if self.0.len() > WATCHED / 2 { self.median() } else { COLD });
        self.0.retain(|name, Interest { heat, rest }| {
            let fits = heat.peak <= MAX_SWITCH_QUEUE as f32 && *rest == 0;
            if fits && heat.score >= WARM && heat.gain() > bar {
                offers.push(Offer { lock: name.clone(), heat: *heat });
            }
            let is_kept = heat.score > cold;
            heat.cool();
            *rest = rest.saturating_sub(1);
            is_kept
        });
        if offers.len() > OFFERS {
            offers.select_nth_unstable_by(OFFERS, |a, b| b.heat.gain().total_cmp(&a.heat.gain()));
            offers.truncate(OFFERS);
        }
        offers
    }

    /// Of a sample of the scores.
    fn median(&self) -> f32 {
        let mut scores: Vec<_> = self.0.values().take(255).map(|it| it.heat.score).collect();
        scores.select_nth_unstable_by(127, f32::total_cmp).1.max(COLD)
    }
}

impl Service {
    /// Counts a new claim, if there is a switch.
    #[inline]
    pub(super) fn note_demand(&mut self, id: ClaimId) {
        let Some(lender) = &mut self.lender else { return };
        let claim = &self.table.claims[id as usize];
        let (name, session) = (self.table.name_of(claim), &self.sessions[claim.session as usize]);
        let interest = match session.secret {
            Some(_) => lender.demand.watch(name),
            None => lender.demand.0.get_mut(name),
        };
        if let Some(Interest { heat, rest }) = interest {
            (heat.score, heat.peak) =
                (heat.score + 1.0, heat.peak.max(self.table.crowd(id) as f32));
            if !session.seat.is_behind_switch() {
                *rest = REST;
            }
        }
    }
}
