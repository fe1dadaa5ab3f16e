//! The locks that are in the switch: moving them in, about, and out.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;

use foldhash::fast::RandomState;
use slab::Slab;
use zerocopy::FromZeros;

use super::layout::{CLOSED, IDLE, Key, Lock, Slot, word};
use super::plane::{Plane, wiped};
use super::roster::Roster;
use super::space::Space;
use crate::limits::{MAX_SWITCH_NAME, MAX_SWITCH_QUEUE};
use crate::wire::note::{CLASSES, Heat, LentClaim, Loan};
use crate::{Mode, Name, Priority, Result};

pub struct Residents {
    /// Its keys are indices of the data plane's locks.
    pub all: Slab<Resident>,
    by_key: HashMap<Key, u32, RandomState>,
    pub space: Space,
}

pub struct Resident {
    pub server: u32,
    pub name: Name,
    pub heat: Heat,
    left: u32,
    pub size: u32,
    /// The data plane's count, as it was last read.
    requests: u64,
}

fn key_of(server: u32, name: &Name) -> Key {
    let (lock, text) = name.on_wire();
    Key { lock, server, name_len: text.len() as u32 }
}

impl Resident {
    /// Adds what the data plane has counted. False if the lock has overflowed.
    pub fn measure(&mut self, plane: &Plane, index: u32) -> bool {
        let requests = word!(plane.locks[index], Lock.requests).load(SeqCst);
        self.heat.score +=
            requests.wrapping_sub(std::mem::replace(&mut self.requests, requests)) as f32;
        let length = word!(plane.locks[index], Lock.length).load(SeqCst);
        let peak = word!(plane.locks[index], Lock.peak).swap(0, SeqCst).max(length);
        self.heat.peak = self.heat.peak.max(peak as f32);
        matches!(word!(plane.locks[index], Lock.word).load(SeqCst), IDLE..CLOSED)
    }
}

impl Residents {
    pub fn new(slots: u32) -> Self {
        Self { all: Slab::new(), by_key: HashMap::default(), space: Space::new(slots) }
    }

    pub fn find(&self, server: u32, name: &Name) -> Option<u32> {
        self.by_key
            .get(&key_of(server, name))
            .copied()
            .filter(|&it| self.all[it as usize].name == *name)
    }

    pub fn of(&self, server: u32) -> impl Iterator<Item = u32> {
        self.all.iter().filter(move |(_, it)| it.server == server).map(|(index, _)| index as u32)
    }

    /// False if it cannot be served here.
    pub fn install(
        &mut self,
        (plane, roster): (&mut Plane, &Roster),
        server: u32,
        loan: &Loan,
        heat: Heat,
        spare: u32,
    ) -> Result<bool> {
        let slot = |claim: &LentClaim| {
            let seat = roster.with_session(server, claim.session)?;
            let &LentClaim { transaction, number, rank, mode, priority, .. } = claim;
            let (session, seat) = (roster.members[seat as usize].number, seat as u16);
            Some(Slot {
                transaction,
                number,
                rank,
                session,
                seat,
                mode: mode as u8,
                priority: priority as u8,
            })
        };
        let Some(queue) = loan.claims.iter().map(slot).collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        let heat = Heat { peak: heat.peak.max(queue.len() as f32), ..heat };
        let (key, text) = (key_of(server, &loan.lock), loan.lock.on_wire().1);
        let size = (heat.slots() + spare).min(MAX_SWITCH_QUEUE);
        let fits = text.len() <= MAX_SWITCH_NAME
            && (loan.holders as usize..=size as usize).contains(&queue.len());
        if !fits || self.by_key.contains_key(&key) || !self.space.could_fit(size) {
            return Ok(false);
        }
        let left = match self.space.take(size) {
            Some(left) => left,
            None => self.pack(plane).map(|()| self.space.take(size).expect("it could fit"))?,
        };

        let Loan { count, last, arrivals, holders, .. } = *loan;
        let writers = queue[..holders as usize].iter().map(|slot| u32::from(slot.mode)).sum();
        let mut lock = Lock {
            word: IDLE,
            left,
            size,
            holders,
            writers,
            count,
            last,
            arrivals,
            key,
            ..Lock::new_zeroed()
        };
        lock.name[..text.len()].copy_from_slice(text.as_bytes());
        for (class, level) in (1..CLASSES).zip(&loan.access) {
            lock.access[class / 4] |= (level & 3) << (class % 4 * 2);
        }
        for seat in queue.iter().map(|slot| slot.seat) {
            plane.count_claim(seat.into(), roster.members[seat.into()].account(), 1);
        }
        let index = self.all.insert(Resident {
            server,
            name: loan.lock.clone(),
            heat,
            left,
            size,
            requests: 0,
        }) as u32;
        self.by_key.insert(key, index);
        plane.write(index, lock, &queue);
        plane.lock_index.insert(key, index, 0).map(|()| true).or(Err(wiped()))
    }

    /// A lock as it is now. If it `closes`, the data plane answers for it no more.
    pub fn read(&self, plane: &Plane, roster: &Roster, index: u32, closes: bool) -> Result<Loan> {
        let resident = &self.all[index as usize];
        let claim = |slot: &Slot| {
            let member =
                roster.members.get(slot.seat.into()).filter(|it| it.number == slot.session)?;
            let mode = *[Mode::Shared, Mode::Exclusive].get(usize::from(slot.mode))?;
            let (priority, Slot { transaction, number, rank, .. }) =
                (*Priority::ALL.get(usize::from(slot.priority))?, *slot);
            if closes {
                plane.count_claim(slot.seat.into(), member.account(), -1);
            }
            Some(LentClaim { session: member.session, transaction, mode, priority, number, rank })
        };
        let loan = plane.with_lock(index, |lock, queue| {
            lock.word = if closes { CLOSED } else { lock.word };
            let Lock { count, last, arrivals, holders, untold, .. } = *lock;
            let claims = queue.iter().map(claim).collect::<Option<_>>()?;
            let loan = Loan {
                lock: resident.name.clone(),
                count,
                last,
                arrivals,
                claims,
                holders,
                untold,
                access: Vec::new(),
            };
            (lock.key == key_of(resident.server, &resident.name)).then_some(loan)
        });
        loan?.ok_or_else(wiped)
    }

    pub fn remove(
        &mut self,
        plane: &mut Plane,
        roster: &Roster,
        index: u32,
    ) -> Result<(Loan, Heat)> {
        let loan = self.read(plane, roster, index, true)?;
        let mut resident = self.all.remove(index as usize);
        resident.measure(plane, index);
        let key = key_of(resident.server, &resident.name);
        let _ = plane.lock_index.remove(&key);
        self.by_key.remove(&key);
        self.space.give_back(resident.left, resident.size);
        Ok((loan, resident.heat))
    }

    /// Gives each lock the slots that it needs now, and `spare` more, as far as there is room.
    pub fn resize(&mut self, plane: &Plane, spare: u32) -> Result<()> {
        let target = |resident: &Resident| (resident.heat.slots() + spare).min(MAX_SWITCH_QUEUE);
        let changed = self.all.iter().filter(|(_, it)| target(it) != it.size);
        let mut changed: Vec<_> =
            changed.map(|(index, it)| (target(it) > it.size, index, target(it))).collect();
        changed.sort_unstable();
        let mut has_packed = false;
        for (grows, index, size) in changed {
            let mut left = if grows { self.space.take(size) } else { Some(self.all[index].left) };
            if left.is_none()
                && self.space.could_fit(size)
                && !std::mem::replace(&mut has_packed, true)
            {
                left = self.pack(plane).map(|()| self.space.take(size))?;
            }
            let (Some(left), resident) = (left, &mut self.all[index]) else { continue };
            let has_moved = plane.with_lock(index as u32, |lock, queue| {
                (queue.len() <= size as usize)
                    .then(|| (lock.left, lock.size) = (left, size))
                    .is_some()
            })?;
            if grows {
                self.space.give_back(resident.left, resident.size);
            } else if has_moved {
                self.space.give_back(left + size, resident.size - size);
            }
            if has_moved {
                (resident.left, resident.size) = (left, size);
            }
        }
        Ok(())
    }

    /// Slides every queue to the left, one at a time.
    fn pack(&mut self, plane: &Plane) -> Result<()> {
        let mut residents: Vec<_> = self.all.iter_mut().collect();
        residents.sort_unstable_by_key(|(_, resident)| resident.left);
        self.space = Space::new(self.space.slots);
        for (index, resident) in residents {
            let left = self.space.take(resident.size).expect("they fitted before");
            if std::mem::replace(&mut resident.left, left) != left {
                plane.with_lock(index as u32, |lock, _| lock.left = left)?;
            }
        }
        Ok(())
    }
}
