//! Orders for a thread that waits on a poller.

use std::sync::mpsc;

use super::{Poller, Waker};

/// Where a thread's orders are left. Its poller then yields [`Woken`](crate::Event::Woken).
pub struct Mailbox<T> {
    sender: mpsc::Sender<T>,
    waker: Waker,
}

impl<T> Mailbox<T> {
    /// With the end that the thread reads.
    pub fn new(poller: &Poller) -> (Self, mpsc::Receiver<T>) {
        let (sender, orders) = mpsc::channel();
        (Self { sender, waker: poller.waker() }, orders)
    }

    /// An order for a thread that has ended is dropped.
    pub fn post(&self, order: T) {
        let _ = self.sender.send(order);
        self.waker.wake();
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), waker: self.waker.clone() }
    }
}
