//! Who holds and who waits.

use farlane_fabric::Peer;
use farlane_fabric::auth::{Access, Resource};

use super::Service;
use crate::limits::MAX_LISTED;
use crate::table::{Claim, State};
use crate::{Entry, Listing};

impl Service {
    /// The claims on the locks whose names start so, and that `peer` has a permit for.
    pub fn list(&self, peer: &Peer, prefix: &str) -> Listing {
        let table = &self.table;
        let is_shown = |name: &str| {
            name.starts_with(prefix) && peer.access(Resource::Lock, name) > Access::None
        };
        let shows_all = prefix.is_empty() && peer.tenant().is_none();
        let mut claims: Vec<_> = table.claims.iter().map(|(_, claim)| claim).collect();
        claims.retain(|claim| shows_all || table.name_of(claim).with_text(is_shown));

        let order = |claim: &&Claim| {
            let turn = if claim.state == State::Waiting { claim.rank } else { claim.number };
            (table.name_of(claim), claim.state, turn, claim.priority)
        };
        let omitted = claims.len().saturating_sub(MAX_LISTED);
        if omitted > 0 {
            claims.select_nth_unstable_by_key(MAX_LISTED, order);
            claims.truncate(MAX_LISTED);
        }
        claims.sort_unstable_by_key(order);

        let entry = |claim: &Claim| Entry {
            lock: table.name_of(claim).to_string(),
            mode: claim.mode,
            priority: claim.priority,
            token: (claim.state == State::Held).then_some(claim.number),
            client: self.sessions[claim.session as usize]
                .owner
                .iter()
                .map(|it| it.0.to_string())
                .collect(),
        };
        Listing { entries: claims.into_iter().map(entry).collect(), omitted, awaited: self.awaited }
    }
}
