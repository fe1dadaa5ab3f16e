//! Subscribing, and a publisher's view of its subscribers.

use std::time::Duration;

use super::Socket;
use crate::kind::{Publishes, Subscribes};
use crate::pattern::Rule;
use crate::{Error, Result};

impl<R: Subscribes> Socket<R> {
    /// Receives the messages whose first part starts with `topic`; the empty one starts all.
    ///
    /// Publishers are told now, and whenever they connect. No mark holds a subscription back.
    pub fn subscribe(&mut self, topic: impl AsRef<[u8]>) -> Result<()> {
        self.change_topic(topic.as_ref(), true)
    }

    /// Undoes one [`subscribe`](Self::subscribe) to the same topic.
    pub fn unsubscribe(&mut self, topic: impl AsRef<[u8]>) -> Result<()> {
        self.change_topic(topic.as_ref(), false)
    }

    fn change_topic(&mut self, topic: &[u8], adds: bool) -> Result<()> {
        self.core.change(|engine| match &mut engine.pattern.rule {
            Rule::Subscribe(subscriber) => subscriber.change(topic, adds, &mut engine.pipes),
            _ => Err(engine.pattern.unsupported("subscribe")),
        })
    }
}

impl<R: Publishes> Socket<R> {
    /// Waits until `count` peers have each subscribed to something, so that they miss nothing of what
    /// follows. Gives how many have; or [`Error::NotReady`] after `timeout`.
    pub fn wait_for_subscribers(
        &mut self,
        count: usize,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        self.core.call(
            |_| timeout,
            |_| false,
            |engine, _| match &engine.pattern.rule {
                Rule::Publish(publisher) => Some(publisher.subscribed(&engine.pipes))
                    .filter(|&it| it >= count)
                    .ok_or(Error::NotReady),
                _ => Err(engine.pattern.unsupported("have subscribers")),
            },
        )
    }

    /// For a [manual](crate::Options::manual) XPUB: gives a topic to the peer whose subscription or
    /// cancellation it received last, or takes it away.
    pub fn grant(&mut self, topic: impl AsRef<[u8]>, granted: bool) -> Result<()> {
        self.core.change(|engine| match &mut engine.pattern.rule {
            Rule::Publish(publisher) if engine.options.manual => {
                publisher.grant(topic.as_ref(), granted);
                Ok(())
            }
            _ => Err(engine.pattern.unsupported("grant topics unless it is a manual XPUB")),
        })
    }
}
