//! A SUB's or XSUB's topics. They pass no mark, and each new connection is told all of them.

use std::collections::BTreeSet;

use crate::limits::MAX_TOPIC;
use crate::link::Link;
use crate::pipe::{PipeId, Pipes};
use crate::queue::Queue;
use crate::topics::Topics;
use crate::wire::command::Command;
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Subscriber {
    /// How often each has been subscribed to.
    topics: Topics<usize>,
    pub(super) publishers: BTreeSet<PipeId>,
}

impl Subscriber {
    pub(super) fn add(&mut self, id: PipeId) {
        self.publishers.insert(id);
    }

    pub(super) fn remove(&mut self, id: PipeId) {
        self.publishers.remove(&id);
    }

    #[inline]
    pub(super) fn wants(&self, first: &[u8]) -> bool {
        self.topics.matching(first).next().is_some()
    }

    /// Subscribes or cancels. Publishers hear of each subscription, and of the last cancellation.
    pub fn change(&mut self, topic: &[u8], adds: bool, pipes: &mut Pipes) -> Result<()> {
        Error::at_most("bytes in a topic", topic.len(), MAX_TOPIC)?;
        match self.topics.get_mut(topic) {
            _ if adds => *self.topics.entry(topic) += 1,
            Some(1) => self.topics.remove(topic),
            Some(count) => {
                *count -= 1;
                return Ok(());
            }
            None => return Ok(()),
        }
        self.publishers.iter().for_each(|&id| tell(id, topic, adds, pipes));
        Ok(())
    }

    pub(super) fn replay(&self, id: PipeId, pipes: &mut Pipes) {
        self.topics.for_each(|topic| tell(id, topic, true, pipes));
    }
}

fn tell(id: PipeId, topic: &[u8], adds: bool, pipes: &mut Pipes) {
    match &pipes[id].link {
        link if !link.is_open() => {}
        Link::Stream(connection) if !connection.is_3_0 => {
            pipes
                .command(id, if adds { Command::Subscribe(topic) } else { Command::Cancel(topic) });
        }
        _ => pipes.write(id, &mut Queue::default(), [&[adds.into()], topic].concat()[..].into()),
    }
}
