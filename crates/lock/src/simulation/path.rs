//! What is between the clients and the server, besides the network.

use std::time::Instant;

use crate::service::Service;

/// What becomes of a client's datagram.
pub struct Passage {
    pub onward: Option<Vec<u8>>,
    /// By process; and whether they are of a switch that the server still counts on.
    pub answers: Vec<(u32, Vec<u8>)>,
    pub is_in_force: bool,
}

impl Passage {
    pub fn round(datagram: &[u8]) -> Self {
        Self { onward: Some(datagram.into()), answers: Vec::new(), is_in_force: false }
    }
}

/// What these do by default is to be no switch at all.
pub trait Path {
    /// By how much the world's own faults are rarer. No lock gets hot in a whole storm.
    fn shelter(&self) -> u32 {
        1
    }

    fn make_trouble(&mut self, _step: u32) {}

    fn step(&mut self, _step: u32) {}

    fn pass(&mut self, _process: u32, datagram: &[u8]) -> Passage {
        Passage::round(datagram)
    }

    /// Has the server hear one note, if one has come. True if the server has just lost its switch.
    fn confer(&mut self, _: &mut Service, _now: Instant) -> bool {
        false
    }

    fn is_empty(&mut self) -> bool {
        true
    }
}

pub struct Direct;

impl Path for Direct {}
