//! The locks, their holders and their lines of waiters. It knows nothing of clients or of time.
//!
//! A lock is here only while it has a claim, and every change to one takes constant time.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use slab::Slab;

use crate::limits::OVERTAKES;
use crate::{Mode, Name, Priority};

pub(crate) type ClaimId = u32;

/// An emptied table that has had room for more than this gives its memory back.
const KEPT: usize = 4096;

const NONE: ClaimId = ClaimId::MAX;

pub(crate) struct Table {
    pub claims: Slab<Claim>,
    locks: Slab<Lock>,
    by_name: HashTable<u32>,
    hasher: FixedState,
    /// The last token or stamp. One count serves every lock, so an idle one has nothing to remember.
    pub count: u64,
    /// The claims that have been granted, for the caller to take.
    pub granted: Vec<ClaimId>,
}

pub(crate) struct Claim {
    pub session: u32,
    pub transaction: u64,
    pub mode: Mode,
    pub priority: Priority,
    pub state: State,
    /// Its token once it is held. Until then its stamp, which says when it came.
    pub number: u64,
    /// The lowest in a line goes first.
    pub rank: u64,
    lock: u32,
    before: ClaimId,
    after: ClaimId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum State {
    Held,
    Waiting,
    /// It waits for its tenant's rate.
    HeldBack,
    /// It is in no list: it is new, or waits for others to declare their claims.
    Aside,
}

struct Lock {
    name: Name,
    claims: u32,
    /// How many hold it in each mode. After a restart a client that has lost its lease may declare a
    /// hold beside the true one. Both are kept, since that is safe whichever is which.
    holders: [u32; 2],
    held: List,
    line: Option<Box<Line>>,
}

#[derive(Default)]
struct Line {
    levels: [List; Priority::ALL.len()],
    arrivals: u64,
}

/// Claims in the order that they were pushed. A claim is in one list at most.
pub(crate) struct List {
    first: ClaimId,
    last: ClaimId,
}

impl Default for List {
    fn default() -> Self {
        Self { first: NONE, last: NONE }
    }
}

impl List {
    pub fn first(&self) -> Option<ClaimId> {
        (self.first != NONE).then_some(self.first)
    }

    fn iter<'a>(&self, claims: &'a Slab<Claim>) -> impl Iterator<Item = ClaimId> + 'a {
        let after = |&id: &ClaimId| Some(claims[id as usize].after).filter(|&it| it != NONE);
        std::iter::successors(self.first(), after)
    }

    #[inline]
    pub fn push(&mut self, claims: &mut Slab<Claim>, id: ClaimId) {
        (claims[id as usize].before, claims[id as usize].after) = (self.last, NONE);
        *claims.get_mut(self.last as usize).map_or(&mut self.first, |it| &mut it.after) = id;
        self.last = id;
    }

    #[inline]
    pub fn remove(&mut self, claims: &mut Slab<Claim>, id: ClaimId) {
        let Claim { before, after, .. } = claims[id as usize];
        *claims.get_mut(before as usize).map_or(&mut self.first, |it| &mut it.after) = after;
        *claims.get_mut(after as usize).map_or(&mut self.last, |it| &mut it.before) = before;
    }
}

impl Lock {
    #[inline]
    fn admits(&self, mode: Mode) -> bool {
        let [readers, writers] = self.holders;
        writers == 0 && (readers == 0 || mode == Mode::Shared)
    }
}

impl Table {
    /// Its tokens are above `count`.
    pub fn new(count: u64, hasher: FixedState) -> Self {
        let (claims, locks, by_name, granted) = Default::default();
        Self { claims, locks, by_name, hasher, count, granted }
    }

    pub fn name_of(&self, claim: &Claim) -> &Name {
        &self.locks[claim.lock as usize].name
    }

    /// How many claims there are on a claim's lock.
    pub fn crowd(&self, id: ClaimId) -> u32 {
        self.locks[self.claims[id as usize].lock as usize].claims
    }

    fn find(&self, name: &Name) -> Option<u32> {
        let is_it = |&lock: &u32| self.locks[lock as usize].name == *name;
        self.by_name.find(self.hasher.hash_one(name), is_it).copied()
    }

    /// A lock's holders and then its waiters in turn, and how many have joined its line. `None` if it
    /// has more than `most` claims, or some that have not joined.
    pub fn queue(&self, name: &Name, most: u32) -> Option<(Vec<ClaimId>, u64)> {
        let Some(lock) = self.find(name) else { return Some((Vec::new(), 0)) };
        let lock = Some(&self.locks[lock as usize]).filter(|lock| lock.claims <= most)?;
        let levels = lock.line.iter().flat_map(|line| &line.levels);
        let mut waiters: Vec<_> = levels.flat_map(|level| level.iter(&self.claims)).collect();
        waiters.sort_by_key(|&id| self.claims[id as usize].rank);
        let queue: Vec<_> = lock.held.iter(&self.claims).chain(waiters).collect();
        let arrivals = lock.line.as_ref().map_or(0, |line| line.arrivals);
        (queue.len() == lock.claims as usize).then_some((queue, arrivals))
    }

    /// Makes a claim, which stands aside until it [joins](Self::join) the line.
    #[inline]
    pub fn add(
        &mut self,
        session: u32,
        transaction: u64,
        (name, mode, priority): (Name, Mode, Priority),
    ) -> ClaimId {
        let Self { locks, by_name, hasher, .. } = self;
        let name_at = |&lock: &u32| &locks[lock as usize].name;
        let lock = match by_name.entry(
            hasher.hash_one(&name),
            |it| *name_at(it) == name,
            |it| hasher.hash_one(name_at(it)),
        ) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                let (holders, held, line) = Default::default();
                let lock = locks.insert(Lock { name, claims: 0, holders, held, line });
                *entry.insert(lock as u32).get()
            }
        };
        locks[lock as usize].claims += 1;
        self.count += 1;
        let (state, number, before, after) = (State::Aside, self.count, NONE, NONE);
        let claim = Claim {
            session,
            transaction,
            mode,
            priority,
            state,
            number,
            rank: 0,
            lock,
            before,
            after,
        };
        self.claims.insert(claim) as ClaimId
    }

    /// Whether a claim that stands aside would be granted with nobody passed over.
    #[inline]
    pub fn is_free_for(&self, id: ClaimId) -> bool {
        let claim = &self.claims[id as usize];
        let lock = &self.locks[claim.lock as usize];
        lock.line.is_none() && lock.admits(claim.mode)
    }

    #[inline]
    pub fn join(&mut self, id: ClaimId) {
        if self.is_free_for(id) {
            return self.grant(id);
        }
        let claim = &mut self.claims[id as usize];
        let (lock, level) = (claim.lock, claim.priority as usize);
        let line = self.locks[lock as usize].line.get_or_insert_default();
        line.arrivals += 1;
        claim.rank = line.arrivals + OVERTAKES * (Priority::High as usize - level) as u64;
        claim.state = State::Waiting;
        line.levels[level].push(&mut self.claims, id);
        self.advance(lock);
    }

    /// Makes a claim that stands aside a holder, under a token that it had before.
    pub fn restore(&mut self, id: ClaimId, token: u64) {
        let claim = &mut self.claims[id as usize];
        (claim.state, claim.number) = (State::Held, token);
        let lock = &mut self.locks[claim.lock as usize];
        lock.holders[claim.mode as usize] += 1;
        lock.held.push(&mut self.claims, id);
    }

    /// Puts a claim that stands aside at the end of its level, with the stamp and the rank that it had in
    /// a line that so many had joined. It grants nothing until the lock is [resumed](Self::resume).
    pub fn requeue(&mut self, id: ClaimId, stamp: u64, rank: u64, arrivals: u64) {
        let claim = &mut self.claims[id as usize];
        (claim.state, claim.number, claim.rank) = (State::Waiting, stamp, rank);
        let line = self.locks[claim.lock as usize].line.get_or_insert_default();
        line.arrivals = arrivals;
        line.levels[claim.priority as usize].push(&mut self.claims, id);
    }

    pub fn resume(&mut self, name: &Name) {
        self.find(name).into_iter().for_each(|lock| self.advance(lock));
    }

    #[inline]
    fn grant(&mut self, id: ClaimId) {
        self.count += 1;
        self.restore(id, self.count);
        self.granted.push(id);
    }

    /// Grants the next writer, or the whole run of readers.
    fn advance(&mut self, index: u32) {
        loop {
            let lock = &mut self.locks[index as usize];
            let Some(line) = &lock.line else { return };
            let firsts = line.levels.iter().filter_map(List::first);
            let Some(id) = firsts.min_by_key(|&id| self.claims[id as usize].rank) else {
                return lock.line = None;
            };
            let Claim { mode, priority, .. } = self.claims[id as usize];
            if !lock.admits(mode) {
                return;
            }
            lock.line.as_mut().expect("it was just seen").levels[priority as usize]
                .remove(&mut self.claims, id);
            self.grant(id);
        }
    }

    /// Ends a claim in any state, and grants what that allows.
    #[inline]
    pub fn remove(&mut self, id: ClaimId) {
        self.take_out(id).into_iter().for_each(|lock| self.advance(lock));
    }

    /// Ends a claim and grants nothing. Gives its lock, unless that has gone with it.
    #[inline]
    pub fn take_out(&mut self, id: ClaimId) -> Option<u32> {
        let Claim { lock: index, mode, priority, state, .. } = self.claims[id as usize];
        let lock = &mut self.locks[index as usize];
        match (state, &mut lock.line) {
            (State::Held, _) => {
                lock.holders[mode as usize] -= 1;
                lock.held.remove(&mut self.claims, id);
            }
            (State::Waiting, Some(line)) => {
                line.levels[priority as usize].remove(&mut self.claims, id)
            }
            _ => {}
        }
        self.claims.remove(id as usize);
        lock.claims -= 1;
        if lock.claims > 0 {
            return Some(index);
        }
        let hash = self.hasher.hash_one(self.locks.remove(index as usize).name);
        self.by_name
            .find_entry(hash, |&it| it == index)
            .expect("a lock is found by its name")
            .remove();
        if self.claims.is_empty() && self.claims.capacity() > KEPT {
            (self.claims, self.locks, self.by_name) = Default::default();
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mode::{Exclusive, Shared};

    fn ask(table: &mut Table, mode: Mode, priority: Priority) -> ClaimId {
        let id = table.add(0, 0, (7.into(), mode, priority));
        table.join(id);
        id
    }

    fn release(table: &mut Table, id: ClaimId) -> Vec<ClaimId> {
        table.granted.clear();
        table.remove(id);
        table.granted.clone()
    }

    #[test]
    fn a_release_grants_the_run_of_readers_and_no_reader_passes_a_writer() {
        let mut table = Table::new(0, FixedState::default());
        let [writer, a, b, second, c] = [Exclusive, Shared, Shared, Exclusive, Shared]
            .map(|it| ask(&mut table, it, Priority::Normal));
        assert_eq!(release(&mut table, writer), [a, b]);
        assert_eq!(release(&mut table, a), [0; 0]);
        assert_eq!(release(&mut table, second), [c], "a cancel lets those behind it in");
    }

    #[test]
    fn the_lowest_priority_is_passed_over_no_more_than_is_stated() {
        let mut table = Table::new(0, FixedState::default());
        let mut holder = ask(&mut table, Exclusive, Priority::High);
        let low = ask(&mut table, Exclusive, Priority::Low);
        let passed = std::iter::repeat_with(|| {
            ask(&mut table, Exclusive, Priority::High);
            holder = release(&mut table, holder)[0];
            holder
        });
        assert_eq!(passed.take(1000).position(|it| it == low), Some(2 * OVERTAKES as usize - 1));
    }

    #[test]
    fn idle_locks_take_no_memory() {
        let mut table = Table::new(0, FixedState::default());
        let ids: Vec<_> =
            (0..10_000).map(|it| table.add(0, it, (it.into(), Shared, Priority::Low))).collect();
        ids.into_iter().for_each(|id| table.remove(id));
        assert_eq!(
            [table.claims.capacity(), table.locks.capacity(), table.by_name.capacity()],
            [0; 3]
        );
    }
}
