//! What a switch does with its servers' notes, and at each tick. It knows nothing of connections.
//!
//! An error means that its memory cannot be trusted. It must then hang up on every server.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;

use super::layout::{Lock, Seat, word};
use super::placement::plan;
use super::plane::Plane;
use super::residents::Residents;
use super::roster::Roster;
use crate::wire::note::{DECAY, Heat, Loan, Offer, ToServer, ToSwitch};
use crate::{Name, Result, SwitchSummary};

pub struct Controller {
    pub plane: Plane,
    roster: Roster,
    pub residents: Residents,
    pub servers: Vec<Party>,
    interface: String,
    bar: f32,
    spare: u32,
}

/// What is kept for one server.
#[derive(Default)]
pub struct Party {
    /// For the caller to send.
    pub notes: Vec<ToServer>,
    is_surveyed: bool,
    /// The locks that it has been asked for.
    wanted: HashMap<Name, Heat>,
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
        let (roster, residents) = (Roster::default(), Residents::new(slots));
        Self { plane, roster, residents, servers, interface, bar: 0.0, spare: 0 }
    }

    pub fn hear(&mut self, server: u32, note: ToSwitch) -> Result<()> {
        match note {
            ToSwitch::Enrol(enrolment) => self.roster.enrol(&mut self.plane, server, enrolment)?,
            ToSwitch::Dismiss { number } => self
                .roster
                .with_number(server, number)
                .map_or(Ok(()), |seat| self.dismiss(server, seat))?,
            ToSwitch::Accounts { accounts } => {
                self.roster.take_accounts(&self.plane, server, &accounts)
            }
            ToSwitch::Offers { tallies, offers } => {
                self.roster.take_tallies(&self.plane, server, &tallies);
                self.servers[server as usize].is_surveyed = false;
                self.place(server, offers)?;
            }
            ToSwitch::Lend { tallies, loans } => {
                self.roster.take_tallies(&self.plane, server, &tallies);
                self.borrow(server, loans)?;
            }
            ToSwitch::Recall { lock } => {
                self.send_home(Vec::from_iter(self.residents.find(server, &lock)))?
            }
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
        let mut overflowed = Vec::new();
        for (index, resident) in &mut self.residents.all {
            resident.heat.cool();
            overflowed
                .extend((!resident.measure(&self.plane, index as u32)).then_some(index as u32));
        }
        self.send_home(overflowed)?;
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
        self.send_home(self.residents.of(server).collect())?;
        let seats: Vec<_> = self.roster.of(server).collect();
        seats.into_iter().try_for_each(|seat| self.dismiss(server, seat))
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

    fn dismiss(&mut self, server: u32, seat: u32) -> Result<()> {
        let Seat { claims, answered, passed, .. } = self.plane.close_seat(seat)?;
        let mut theirs = Vec::new();
        for index in self.occupied(server).take_while(|_| claims.here > 0) {
            let has_claim = self
                .plane
                .with_lock(index, |_, queue| queue.iter().any(|it| u32::from(it.seat) == seat))?;
            theirs.extend(has_claim.then_some(index));
        }
        self.send_home(theirs)?;
        self.roster.remove(&mut self.plane, seat);
        let counts = &mut self.servers[server as usize].counts;
        *counts = [counts[0] + answered, counts[1] + passed];
        Ok(())
    }

    fn place(&mut self, server: u32, mut offers: Vec<Offer>) -> Result<()> {
        offers.retain(|offer| self.residents.find(server, &offer.lock).is_none());
        let promised: u32 =
            self.servers.iter().flat_map(|it| it.wanted.values()).map(Heat::slots).sum();
        let residents: Vec<_> =
            self.residents.all.iter().map(|(index, it)| (index, it.heat)).collect();
        let heats: Vec<_> = offers.iter().map(|offer| offer.heat).collect();
        let plan = plan(&residents, &heats, self.residents.space.slots.saturating_sub(promised));
        (self.bar, self.spare) = (plan.bar, plan.spare);
        self.send_home(plan.evicted.into_iter().map(|index| index as u32).collect())?;
        self.residents.resize(&self.plane, self.spare)?;

        let party = &mut self.servers[server as usize];
        let wanted = plan.wanted.into_iter().map(|index| &offers[index]);
        party.wanted.extend(wanted.clone().map(|offer| (offer.lock.clone(), offer.heat)));
        let locks: Vec<_> = wanted.map(|offer| offer.lock.clone()).collect();
        party.notes.extend((!locks.is_empty()).then_some(ToServer::Want { locks }));
        Ok(())
    }

    fn borrow(&mut self, server: u32, loans: Vec<Loan>) -> Result<()> {
        let (wanted, mut refused) =
            (std::mem::take(&mut self.servers[server as usize].wanted), Vec::new());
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
