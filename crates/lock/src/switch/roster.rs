//! The clients and tenants that the data plane knows.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use rustix::time::{ClockId, clock_gettime};
use slab::Slab;
use zerocopy::FromZeros;

use super::layout::{Account, IDLE, Seat, word};
use super::plane::{Plane, wiped};
use crate::limits::{MAX_SWITCH_CLIENTS, MAX_SWITCH_TENANTS};
use crate::wire::note::{AccountTally, Enrolment, ServerTally, SwitchTally};
use crate::{Error, Result};

/// In how many ticks a client's datagrams may be left half served, with none of them finished.
const UNFINISHED: u8 = 4;

/// Its slabs' keys are indices of the data plane's arrays.
#[derive(Default)]
pub struct Roster {
    pub members: Slab<Member>,
    /// By a datagram's number, which is random enough that two servers seldom have the same.
    by_number: BTreeMap<u32, u32>,
    /// By server, and what that calls a session or an account.
    by_session: BTreeMap<(u32, u64), u32>,
    by_account: BTreeMap<(u32, u32), u32>,
    /// How many members each account has.
    accounts: Slab<usize>,
}

pub struct Member {
    pub server: u32,
    pub session: u64,
    pub number: u32,
    /// Its index, and what the server calls it.
    account: Option<(u32, u32)>,
    told: Option<SwitchTally>,
    unfinished: Unfinished,
}

#[derive(Default)]
struct Unfinished {
    halved: u64,
    finished: u64,
    ticks: u8,
}

impl Member {
    pub fn account(&self) -> Option<u32> {
        self.account.map(|(index, _)| index)
    }
}

impl Roster {
    /// One that there is no room for is left to its server, which never hears that the switch has seen it.
    pub fn enrol(&mut self, plane: &mut Plane, server: u32, enrolment: Enrolment) -> Result<()> {
        let Enrolment { session, secret, class, account, tally } = enrolment;
        let is_new = class != 0 && !self.by_account.contains_key(&(server, account));
        if self.members.len() == MAX_SWITCH_CLIENTS as usize
            || (is_new && self.accounts.len() == MAX_SWITCH_TENANTS as usize)
            || self.by_number.contains_key(&tally.number)
        {
            return Ok(());
        }
        if is_new {
            let index = self.accounts.insert(0) as u32;
            let mut fresh = Account::new_zeroed();
            // Until its tally, which is the next note.
            fresh.claims.limit = u64::MAX;
            plane.accounts.store(index, &fresh);
            self.by_account.insert((server, account), index);
        }
        let account = (class != 0).then(|| (self.by_account[&(server, account)], account));
        account.iter().for_each(|&(index, _)| self.accounts[index as usize] += 1);

        let number = tally.number;
        let index = self.members.insert(Member {
            server,
            session,
            number,
            account,
            told: None,
            unfinished: Unfinished::default(),
        }) as u32;
        self.by_number.insert(number, index);
        self.by_session.insert((server, session), index);
        let (account, class) = (account.map_or(0, |(index, _)| index), class.into());
        let seat = Seat {
            word: IDLE,
            secret: secret.0,
            session: number,
            server,
            account,
            class,
            ..Seat::new_zeroed()
        };
        plane.seats.store(index, &seat);
        self.take_tallies(plane, server, &[tally]);
        plane.seat_index.insert(number, index, 0).or(Err(wiped()))
    }

    /// Fails if the programs' index has lost its first member, or the tc program does not run.
    pub fn check(&mut self, plane: &Plane) -> Result<()> {
        let is_missing = |number| plane.seat_index.get(number, 0).is_err();
        if self.by_number.keys().next().is_some_and(is_missing) {
            return Err(wiped());
        }
        for (index, Member { unfinished, .. }) in &mut self.members {
            let halved = word!(plane.seats[index as u32], Seat.halved).load(SeqCst);
            let finished = word!(plane.seats[index as u32], Seat.finished).load(SeqCst);
            let ticks = if finished == unfinished.finished { unfinished.ticks } else { 0 };
            *unfinished = Unfinished {
                halved,
                finished,
                ticks: ticks + u8::from(halved != unfinished.halved),
            };
            if unfinished.ticks > UNFINISHED {
                let text = "the switch's tc program has been detached, or gets no packets; see `bpftool net`, and start it again";
                return Err(Error::System(text.into()));
            }
        }
        Ok(())
    }

    pub fn with_number(&self, server: u32, number: u32) -> Option<u32> {
        self.by_number
            .get(&number)
            .copied()
            .filter(|&it| self.members[it as usize].server == server)
    }

    pub fn with_session(&self, server: u32, session: u64) -> Option<u32> {
        self.by_session.get(&(server, session)).copied()
    }

    pub fn of(&self, server: u32) -> impl Iterator<Item = u32> {
        self.members
            .iter()
            .filter(move |(_, it)| it.server == server)
            .map(|(index, _)| index as u32)
    }

    /// For a seat that is closed, and has no claims.
    pub fn remove(&mut self, plane: &mut Plane, index: u32) {
        let Member { server, session, number, account, .. } = self.members.remove(index as usize);
        let _ = plane.seat_index.remove(&number);
        self.by_number.remove(&number);
        // The session's next connection may have been enrolled already.
        if self.with_session(server, session) == Some(index) {
            self.by_session.remove(&(server, session));
        }
        if let Some((index, name)) = account {
            self.accounts[index as usize] -= 1;
            if self.accounts[index as usize] == 0 {
                self.accounts.remove(index as usize);
                self.by_account.remove(&(server, name));
            }
        }
    }

    pub fn take_tallies(&self, plane: &Plane, server: u32, tallies: &[ServerTally]) {
        for tally in tallies {
            let Some(index) = self.with_number(server, tally.number) else { continue };
            word!(plane.seats[index], Seat.floor).store(tally.sequence, SeqCst);
            word!(plane.seats[index], Seat.claims.there).store(tally.claims.into(), SeqCst);
            word!(plane.seats[index], Seat.claims.limit).store(tally.limit.into(), SeqCst);
        }
    }

    pub fn take_accounts(&self, plane: &Plane, server: u32, tallies: &[AccountTally]) {
        let now = clock_gettime(ClockId::Monotonic);
        let now = now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64;
        for tally in tallies {
            let Some(&index) = self.by_account.get(&(server, tally.account)) else { continue };
            word!(plane.accounts[index], Account.claims.there).store(tally.claims, SeqCst);
            word!(plane.accounts[index], Account.claims.limit).store(tally.limit, SeqCst);
            let interval = 1_000_000_000u64.checked_div(tally.rate.into()).unwrap_or(0);
            let paid_at = word!(plane.accounts[index], Account.paid_at);
            if word!(plane.accounts[index], Account.interval).swap(interval, SeqCst) != interval {
                paid_at.store(0, SeqCst);
            }
            paid_at.fetch_max(now.saturating_add(tally.debt_us.saturating_mul(1000)), SeqCst);
        }
    }

    /// Those that have changed, of the clients whose datagrams have come this way.
    pub fn tallies(&mut self, plane: &Plane, server: u32) -> Result<Vec<SwitchTally>> {
        let mut tallies = Vec::new();
        for (index, member) in self.members.iter_mut().filter(|(_, it)| it.server == server) {
            let Seat { session: number, sequence, released, claims, spent, .. } =
                plane.seats.load(index as u32);
            let tally =
                SwitchTally { number, sequence, released, claims: claims.here as u32, spent };
            if number != member.number {
                return Err(wiped());
            } else if sequence > 0 && member.told.replace(tally) != Some(tally) {
                tallies.push(tally);
            }
        }
        Ok(tallies)
    }
}
