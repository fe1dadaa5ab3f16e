//! The real switch on the way to the server, and the connection between the two.

use std::collections::VecDeque;
use std::time::Instant;

use fastrand::Rng;

use super::path::{Passage, Path};
use crate::service::Service;
use crate::switch::rig::Rig;
use crate::wire::note::{ToServer, ToSwitch};

pub struct Switch<'a> {
    rig: &'a mut Rig,
    rng: Rng,
    /// Whether each end still has the connection. One that has lost it leaves the other none the wiser,
    /// so the programs may go on granting long after the server has given up on them.
    has_server: bool,
    is_servers: bool,
    to_switch: VecDeque<ToSwitch>,
    to_server: VecDeque<ToServer>,
    /// The controller is paused until then.
    rests: u32,
    shelter: u32,
    /// The datagrams that it has answered, and the locks that it has returned with a queue.
    pub counts: &'a mut [usize; 2],
}

impl<'a> Switch<'a> {
    pub fn new(rig: &'a mut Rig, seed: u64, counts: &'a mut [usize; 2]) -> Self {
        let (mut rng, (to_switch, to_server)) = (Rng::with_seed(!seed), Default::default());
        rig.restart([2, 6, 24, 64][rng.usize(..4)]);
        let shelter = [1, 4, 4, 16][rng.usize(..4)];
        Self {
            rig,
            rng,
            shelter,
            has_server: false,
            is_servers: false,
            to_switch,
            to_server,
            rests: 0,
            counts,
        }
    }

    fn restart(&mut self) {
        self.rig.restart(self.rng.u32(1..32));
        self.has_server = false;
    }

    fn run_controller(&mut self) {
        if self.has_server && !self.is_servers && self.rng.u8(..20) == 0 {
            self.rig.hang_up();
            self.has_server = false;
        }
        let count = self.rng.usize(..=self.to_switch.len());
        if self.has_server {
            self.to_switch.drain(..count).for_each(|note| self.rig.hear(note));
            if self.rng.u8(..10) == 0 && !self.rig.tick() {
                self.restart();
            }
            self.to_server.extend(self.rig.notes());
        }
    }
}

impl Path for Switch<'_> {
    fn shelter(&self) -> u32 {
        self.shelter
    }

    fn make_trouble(&mut self, step: u32) {
        match self.rng.u32(..1200) {
            0..2 => self.rests = step + [self.rng.u32(..30), 400][self.rng.usize(..2)],
            2..4 => self.is_servers = false,
            4..6 => self.restart(),
            6 => self.rig.wipe(),
            7..12 if self.has_server => {
                self.to_server.extend(self.rig.leave());
                self.restart();
            }
            _ => {}
        }
    }

    fn pass(&mut self, process: u32, datagram: &[u8]) -> Passage {
        // Some clients always have another way, and the rest now and then.
        if process.is_multiple_of(29) || self.rng.u32(..25 * self.shelter) == 0 {
            return Passage::round(datagram);
        }
        let outcome = self.rig.take_datagram(process, datagram);
        self.counts[0] += usize::from(!outcome.sent_back.is_empty());
        Passage { onward: outcome.onward, answers: outcome.sent_back, is_in_force: self.is_servers }
    }

    fn step(&mut self, step: u32) {
        if step >= self.rests {
            self.run_controller();
        }
    }

    fn confer(&mut self, service: &mut Service, now: Instant) -> bool {
        let was_servers = self.is_servers || service.has_switch();
        self.is_servers &= service.has_switch();
        // What a killed controller had sent still arrives.
        if self.is_servers && !self.has_server && self.to_server.is_empty() {
            self.is_servers = false;
        }
        if !self.is_servers {
            service.lose_switch(now);
        }
        if !self.is_servers && !self.has_server && !was_servers && self.rng.u8(..10) == 0 {
            (self.to_switch, self.to_server) = Default::default();
            (self.is_servers, self.has_server) = (true, true);
            service.admit_switch(now);
        }
        self.to_switch.extend(service.notes.drain(..));
        if let Some(note) = self.to_server.pop_front_if(|_| self.is_servers && self.rng.u8(..4) > 0)
        {
            if let ToServer::Return { loans, .. } = &note {
                self.counts[1] += loans.iter().filter(|(loan, _)| loan.claims.len() > 1).count();
            }
            service.wait_for_switch(now);
            service.hear_switch(note, now);
        }
        was_servers && !self.is_servers
    }

    fn is_empty(&mut self) -> bool {
        self.rig.locks().iter().all(|(_, claims)| *claims == 0)
    }
}
