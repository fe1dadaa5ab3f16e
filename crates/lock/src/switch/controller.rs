//! What a switch does with its servers' notes, and at each tick. It knows nothing of connections.
//!
//! An error means that its memory cannot be trusted. It must then hang up on every server.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::atomic::Ordering::SeqCst;

use super::layout::{Lock, Seat, Slot, word};
use super::placement::plan;
use super::plane::Plane;
use super::residents::Residents;
use super::roster::Roster;
use crate::wire::note::{DECAY, Heat, Loan, Offer, ToServer, ToSwitch};
use crate::{Name, Result, SwitchSummary};

/// The locks that go home at a time when a switch leaves, so that its server keeps hearing from it.
const PARCEL: usize = 4096;

pub struct Controller {
    pub plane: Plane,
    roster: Roster,
    pub residents: Residents,
    pub servers: Vec<Party>,
    interface: String,
    bar: f32,
    spare: u32,
    /// The locks and the seats that leave at the next [`settle`](Self::settle).
    recalled: BTreeSet<u32>,
    dismissed: BTreeSet<u32>,
}

/// What is kept for one server.
#[derive(Default)]
pub struct Party {
    /// For the caller to send.
    pub notes: Vec<ToServer>,
    is_surveyed: bool,
    /// What it has offered since the last placement, and the locks of each want that it has yet to answer.
    offers: Option<Vec<Offer>>,
    wanted: VecDeque<HashMap<Name, Heat>>,
    /// The operations that were answered and passed on, of clients that have gone.
    counts: [u64; 2],
}

impl Party {
    /// Whether no lock can be on its way to the switch.
    pub fn is_quiet(&self) -> bool {
        self.notes.is_empty() && self.wanted.is_empty()
    }
}

impl Controller {
    pub fn new(plane: Plane, slots: u32, servers: usize, interface: String) -> Self {
        let servers = (0..servers).map(|_| Party::default()).collect();
        let (recalled, dismissed) = Default::default();
        let (roster, residents) = (Roster::default(), Residents::new(slots));
        Self {
            plane,
            roster,
            residents,
            servers,
            interface,
            bar: 0.0,
            spare: 0,
            recalled,
            dismissed,
        }
    }

    /// A batch of these is followed by [`settle`](Self::settle).
    pub fn hear(&mut self, server: u32, note: ToSwitch) -> Result<()> {
        match note {
            ToSwitch::Enrol(enrolment) => self.roster.enrol(&mut self.plane, server, enrolment)?,
            ToSwitch::Dismiss { number } => {
                self.dismissed.extend(self.roster.with_number(server, number))
            }
            ToSwitch::Accounts { accounts } => {
                self.roster.take_accounts(&self.plane, server, &accounts)
            }
            ToSwitch::Offers { tallies, offers } => {
                self.roster.take_tallies(&self.plane, server, &tallies);
                let party = &mut self.servers[server as usize];
                (party.is_surveyed, party.offers) = (false, Some(offers));
                if !self.servers.iter().any(|it| it.is_surveyed) {
                    self.place()?;
                }
            }
            ToSwitch::Lend { tallies, loans } => {
                self.settle()?;
                self.roster.take_tallies(&self.plane, server, &tallies);
                self.borrow(server, loans)?;
            }
            ToSwitch::Recall { lock } => self.recalled.extend(self.residents.find(server, &lock)),
            ToSwitch::Show => {
                let read = |index| self.residents.read(&self.plane, &self.roster, index, false);
                let loans = self.occupied(server).map(read).collect::<Result<_>>()?;
                let summary = self.summary(server);
                self.servers[server as usize].notes.push(ToServer::Shown { summary, loans });
            }
            ToSwitch::Unknown => {}
        }
        Ok(())
    }

    /// Measures the locks, and asks each of these servers for better ones.
    pub fn tick(&mut self, servers: impl IntoIterator<Item = u32>) -> Result<()> {
        self.roster.check(&self.plane)?;
        if self.servers.iter().any(|it| it.offers.is_some()) {
            self.place()?;
        }
        for (index, resident) in &mut self.residents.all {
            resident.heat.cool();
            self.recalled
                .extend((!resident.measure(&self.plane, index as u32)).then_some(index as u32));
        }
        self.settle()?;
        self.bar *= DECAY;
        for server in servers {
            let party = &mut self.servers[server as usize];
            if !std::mem::replace(&mut party.is_surveyed, true) {
                let tallies = self.roster.tallies(&self.plane, server)?;
                party.notes.push(ToServer::Survey { tallies, bar: self.bar });
            }
        }
        Ok(())
    }

    /// Closes all that is a server's. Its notes then have its locks, if it is still there to take them.
    pub fn part_with(&mut self, server: u32) -> Result<()> {
        self.recalled.extend(self.residents.of(server));
        self.dismissed.extend(self.roster.of(server));
        self.settle()
    }

    /// Likewise, but in parcels. It is called until the server's party [is quiet](Party::is_quiet).
    pub fn take_leave_of(&mut self, server: u32) -> Result<()> {
        self.servers[server as usize].offers = None;
        self.recalled.extend(self.residents.of(server).take(PARCEL));
        if self.recalled.is_empty() { self.part_with(server) } else { self.settle() }
    }

    pub fn summary(&self, server: u32) -> SwitchSummary {
        let [mut answered, mut passed] = self.servers[server as usize].counts;
        for seat in self.roster.of(server) {
            answered += word!(self.plane.seats[seat], Seat.answered).load(SeqCst);
            passed += word!(self.plane.seats[seat], Seat.passed).load(SeqCst);
        }
        let (interface, locks) = (self.interface.clone(), self.residents.of(server).count());
        SwitchSummary { interface, locks, answered, passed }
    }

    pub fn claims_on(&self, index: u32) -> u32 {
        word!(self.plane.locks[index], Lock.length).load(SeqCst) as u32
    }

    fn occupied(&self, server: u32) -> impl Iterator<Item = u32> {
        self.residents.of(server).filter(|&index| self.claims_on(index) > 0)
    }

    /// Sends home the locks that were recalled, and those on which a dismissed client has a claim.
    pub fn settle(&mut self) -> Result<()> {
        let (seats, mut has_claims) = (std::mem::take(&mut self.dismissed), false);
        for &seat in &seats {
            let Seat { claims, answered, passed, .. } = self.plane.close_seat(seat)?;
            let counts =
                &mut self.servers[self.roster.members[seat as usize].server as usize].counts;
            *counts = [counts[0] + answered, counts[1] + passed];
            has_claims |= claims.here > 0;
        }
        let mut locks = std::mem::take(&mut self.recalled);
        if has_claims {
            let is_theirs = |slot: &Slot| seats.contains(&slot.seat.into());
            for index in self.residents.all.iter().map(|(index, _)| index as u32) {
                if self.claims_on(index) > 0
                    && self.plane.with_lock(index, |_, queue| queue.iter().any(is_theirs))?
                {
                    locks.insert(index);
                }
            }
        }
        self.send_home(locks.into_iter().collect())?;
        seats.into_iter().for_each(|seat| self.roster.remove(&mut self.plane, seat));
        Ok(())
    }

    /// Weighs every server's offers together.
    fn place(&mut self) -> Result<()> {
        self.settle()?;
        let mut offers = Vec::new();
        for (server, party) in (0..).zip(&mut self.servers) {
            let is_new = |offer: &Offer| self.residents.find(server, &offer.lock).is_none();
            offers.extend(
                party
                    .offers
                    .take()
                    .into_iter()
                    .flatten()
                    .filter(is_new)
                    .map(|it| (server as usize, it)),
            );
        }
        let wanted = self.servers.iter().flat_map(|it| &it.wanted).flat_map(HashMap::values);
        let free = wanted.map(Heat::slots).fold(self.residents.space.slots, u32::saturating_sub);
        let residents: Vec<_> =
            self.residents.all.iter().map(|(index, it)| (index, it.heat)).collect();
        let heats: Vec<_> = offers.iter().map(|(_, offer)| offer.heat).collect();
        let plan = plan(&residents, &heats, free);
        (self.bar, self.spare) = (plan.bar, plan.spare);
        self.send_home(plan.evicted.into_iter().map(|index| index as u32).collect())?;
        self.residents.resize(&self.plane, self.spare)?;

        let mut wanted = vec![Vec::new(); self.servers.len()];
        for (server, offer) in plan.wanted.into_iter().map(|index| &offers[index]) {
            wanted[*server].push((offer.lock.clone(), offer.heat));
        }
        for (party, wanted) in self.servers.iter_mut().zip(wanted).filter(|(_, it)| !it.is_empty())
        {
            party
                .notes
                .push(ToServer::Want { locks: wanted.iter().map(|it| it.0.clone()).collect() });
            party.wanted.push_back(wanted.into_iter().collect());
        }
        Ok(())
    }

    fn borrow(&mut self, server: u32, loans: Vec<Loan>) -> Result<()> {
        let (wanted, mut refused) =
            (self.servers[server as usize].wanted.pop_front().unwrap_or_default(), Vec::new());
        for loan in loans {
            let heat = wanted.get(&loan.lock).copied().unwrap_or_default();
            if !self.residents.install(
                (&mut self.plane, &self.roster),
                server,
                &loan,
                heat,
                self.spare,
            )? {
                refused.push((loan, heat));
            }
        }
        self.give_back(server, refused)?;
        self.servers[server as usize].notes.push(ToServer::Took);
        Ok(())
    }

    fn send_home(&mut self, mut locks: Vec<u32>) -> Result<()> {
        let server_of = |residents: &Residents, index: u32| residents.all[index as usize].server;
        locks.sort_by_key(|&index| server_of(&self.residents, index));
        while let Some(server) = locks.last().map(|&index| server_of(&self.residents, index)) {
            let mut loans = Vec::new();
            while let Some(index) =
                locks.pop_if(|index| server_of(&self.residents, *index) == server)
            {
                loans.push(self.residents.remove(&mut self.plane, &self.roster, index)?);
            }
            self.give_back(server, loans)?;
        }
        Ok(())
    }

    fn give_back(&mut self, server: u32, loans: Vec<(Loan, Heat)>) -> Result<()> {
        if !loans.is_empty() {
            let tallies = self.roster.tallies(&self.plane, server)?;
            self.servers[server as usize].notes.push(ToServer::Return { tallies, loans });
        }
        Ok(())
    }
}
