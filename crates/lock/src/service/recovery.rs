//! Learning from the clients what a restart, or a switch's end, has taken with it.

use std::collections::HashSet;
use std::time::Instant;

use super::Service;
use crate::Name;
use crate::table::{ClaimId, State};

/// The locks on which awaited sessions may have claims that the table lacks.
pub(super) enum Doubt {
    All,
    Only(HashSet<Name>),
}

impl Service {
    #[inline]
    pub(super) fn is_in_doubt(&self, name: &Name) -> bool {
        self.awaited > 0
            && match &self.doubt {
                Doubt::All => true,
                Doubt::Only(names) => names.contains(name),
            }
    }

    /// Has every session that the switch has known connect again and declare its claims. That gives each a
    /// new secret, so a switch that still runs can grant nothing to one that has declared.
    pub(super) fn doubt(&mut self, names: HashSet<Name>) {
        self.doubt = Doubt::Only(names);
        for id in self.ids() {
            if self.sessions[id as usize].seat.was_taken {
                let number = self.name(id) as u32;
                let session = &mut self.sessions[id as usize];
                (session.number, session.is_attached, session.is_awaited) = (number, false, true);
                self.awaited += 1;
                self.cut.push(id);
            }
        }
    }

    /// With the last that was awaited, the waits join their lines in the order that they first came.
    pub(super) fn stop_awaiting(&mut self, id: u32, now: Instant) {
        if !std::mem::take(&mut self.sessions[id as usize].is_awaited) {
            return;
        }
        self.awaited -= 1;
        if self.awaited == 0 {
            let aside = self.table.claims.iter().filter(|(_, it)| it.state == State::Aside);
            let mut waits: Vec<_> =
                aside.map(|(claim, it)| (it.number, claim as ClaimId)).collect();
            waits.sort_unstable();
            waits.into_iter().for_each(|(_, claim)| self.admit(claim, &|| now));
            self.doubt = Doubt::All;
        }
    }
}
