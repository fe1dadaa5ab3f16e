//! The identities by which a ROUTER or a STREAM knows its peers.

use std::collections::HashMap;

use farlane_fabric::parts::random;

use crate::pipe::{Pipe, PipeId};

pub(crate) struct Routes {
    pipes: HashMap<Box<[u8]>, PipeId>,
    /// The number in the next identity that is made up.
    next: u32,
    /// The identity that was last given out.
    pub newest: Box<[u8]>,
}

impl Routes {
    pub(super) fn new() -> Self {
        Self { pipes: HashMap::new(), next: random(), newest: Box::default() }
    }

    #[inline]
    pub fn find(&self, identity: &[u8]) -> Option<PipeId> {
        self.pipes.get(identity).copied()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = PipeId> {
        self.pipes.values().copied()
    }

    /// Whether the program chose the identity, whatever the peer may say.
    pub(super) fn is_named(&self, pipe: &Pipe) -> bool {
        pipe.options.peer_identity.is_some()
    }

    /// A peer that will say nothing of itself can be given its identity before it is connected.
    pub(super) fn add(&mut self, pipe: &mut Pipe, is_mute: bool) {
        match pipe.options.peer_identity.clone() {
            Some(identity) => _ = self.give(pipe, identity.into()),
            None if is_mute => _ = self.identify(pipe, &[]),
            None => {}
        }
    }

    /// Takes note of what a peer calls itself. Gives the pipe that had that identity.
    pub(super) fn identify(&mut self, pipe: &mut Pipe, identity: &[u8]) -> Option<PipeId> {
        if self.is_named(pipe)
            || (identity.is_empty() && self.find(&pipe.identity) == Some(pipe.id))
        {
            return None;
        }
        let identity = if identity.is_empty() { self.make_up() } else { identity.into() };
        self.give(pipe, identity)
    }

    fn give(&mut self, pipe: &mut Pipe, identity: Box<[u8]>) -> Option<PipeId> {
        self.remove(pipe);
        (pipe.identity, self.newest) = (identity.clone(), identity.clone());
        self.pipes.insert(identity, pipe.id)
    }

    fn make_up(&mut self) -> Box<[u8]> {
        loop {
            self.next = self.next.wrapping_add(1);
            let identity = [&[0][..], &self.next.to_be_bytes()].concat();
            if self.find(&identity).is_none() {
                return identity.into();
            }
        }
    }

    /// The pipe keeps its identity for the messages that it has left.
    pub(super) fn remove(&mut self, pipe: &Pipe) {
        if self.find(&pipe.identity) == Some(pipe.id) {
            self.pipes.remove(&pipe.identity);
        }
    }
}
