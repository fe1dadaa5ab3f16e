//! What must hold, as seen from outside: by what clients believe, and by what the server says.

use std::collections::{BTreeMap, BTreeSet};

use crate::wire::op::{self, Op};
use crate::{Mode, Name, Request};

/// A client's process, and one of its transactions.
pub type Key = (u32, u64);

#[derive(Default)]
pub struct Judge {
    pub requests: BTreeMap<Key, Request>,
    /// The highest token that any client has had for each lock, and the highest exclusive one.
    tokens: BTreeMap<Name, (u64, u64)>,
    /// The claims that the server has said are waiting, with their stamps and sessions.
    waiting: BTreeMap<Key, (u64, u32)>,
    /// The first stamp that each claim had, from any server or switch.
    stamps: BTreeMap<Key, u64>,
    /// Those that this server has said are granted, which it repeats when it is asked again.
    told: BTreeSet<Key>,
    pub grants: usize,
}

impl Judge {
    /// A client has found that it holds a lock, while `others` believe that they do.
    pub fn granted(&mut self, key: Key, token: u64, others: &[Key]) -> Result<(), String> {
        let Request { name, mode, .. } = &self.requests[&key];
        let clashes = |other: &&Key| {
            let other = &self.requests[other];
            other.name == *name && other.mode.max(*mode) == Mode::Exclusive
        };
        if let Some(other) = others.iter().find(clashes) {
            return Err(format!("exclusion: {key:?} and {other:?} both hold {name}"));
        }
        let (highest, exclusive) = self.tokens.entry(name.clone()).or_default();
        if token <= if *mode == Mode::Exclusive { *highest } else { *exclusive } {
            return Err(format!("token: {key:?} got {token} for {name}, after {highest}"));
        }
        *highest = token.max(*highest);
        *exclusive = if *mode == Mode::Exclusive { token } else { *exclusive };
        self.grants += 1;
        Ok(())
    }

    /// The server has given these answers in one step. No grant may pass over a claim that came
    /// earlier and has at least its priority.
    pub fn answered(
        &mut self,
        answers: &[(u32, u32, Op)],
        is_recovering: bool,
    ) -> Result<(), String> {
        let mut granted = Vec::new();
        for (session, process, op) in answers {
            let key = (*process, op.transaction.get());
            match op.action {
                op::QUEUED if !self.told.contains(&key) => {
                    _ = self.waiting.insert(key, (op.value.get(), *session))
                }
                op::GRANTED if self.told.insert(key) => {
                    let stamp =
                        self.waiting.remove(&key).map(|it| it.0).or(self.stamps.get(&key).copied());
                    granted.push((key, stamp.unwrap_or(op.value.get())))
                }
                _ => {}
            }
            self.overheard(*process, op);
        }
        for (key, stamp) in granted.into_iter().filter(|_| !is_recovering) {
            let request = &self.requests[&key];
            let was_first = |(other, (theirs, _)): &(&Key, &(u64, u32))| {
                let other = &self.requests[other];
                other.name == request.name && other.priority >= request.priority && *theirs < stamp
            };
            if let Some((other, _)) = self.waiting.iter().find(was_first) {
                return Err(format!("order: {key:?} got {} before {other:?}", request.name));
            }
        }
        Ok(())
    }

    /// For any answer, even one that the server knows nothing of.
    pub fn overheard(&mut self, process: u32, op: &Op) {
        let key = (process, op.transaction.get());
        match op.action {
            op::QUEUED => _ = self.stamps.entry(key).or_insert(op.value.get()),
            op::GRANTED | op::RELEASED => _ = self.waiting.remove(&key),
            _ => {}
        }
    }

    pub fn ended(&mut self, session: u32) {
        self.waiting.retain(|_, (_, theirs)| *theirs != session);
    }

    /// The order of what a switch had is lost with it.
    pub fn lost_switch(&mut self) {
        self.waiting.clear();
    }

    pub fn crashed(&mut self) {
        (self.waiting, self.told) = Default::default();
    }
}
