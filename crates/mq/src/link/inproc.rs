//! `inproc://`: a queue each way between two sockets of one context, and the names that they meet at.
//!
//! The writer adds to a queue under a lock. The reader trades its own empty queue for that one, so
//! it takes the lock once for a whole burst.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use farlane_fabric::parts::lock;

use crate::mailbox::{Letter, Mailbox};
use crate::message::Part;
use crate::pipe::PipeId;
use crate::queue::Queue;

/// What a socket says of itself, in place of a handshake.
#[derive(Clone, Default)]
pub(crate) struct Hello {
    pub identity: Vec<u8>,
    pub window: u64,
}

/// What stands for the commands of a stream. A reader takes them after the messages.
pub(crate) enum Note {
    /// From a socket that has bound after the other connected.
    Hello(Hello),
    Credit(u64),
    Withdraw,
    Withdrawn,
    Bye,
}

/// One direction. The reader polls `has_news`, which is on a line of its own.
#[derive(Default)]
struct Half {
    has_news: Apart<AtomicBool>,
    state: Apart<Mutex<State>>,
}

#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct State {
    queue: Queue,
    notes: Vec<Note>,
    /// Whether `has_news` is set.
    has_news: bool,
    /// Whom to tell of news, and whether to.
    reader: Option<(Arc<Mailbox>, PipeId)>,
    is_parked: bool,
    is_deserted: bool,
}

pub(crate) struct End {
    halves: Arc<[Half; 2]>,
    /// The half that this end reads.
    side: usize,
    /// Whether it is told of news even while it is active.
    is_eager: bool,
    woke_peer: bool,
}

impl End {
    fn pair() -> [Self; 2] {
        let halves = Arc::<[Half; 2]>::default();
        [0, 1].map(|side| Self { halves: halves.clone(), side, is_eager: false, woke_peer: false })
    }

    /// Says whose end it is. An `eager` one is for a socket that may only ever send, and must not
    /// miss what its peer did a moment before.
    pub fn claim(&mut self, mailbox: &Arc<Mailbox>, pipe: PipeId, eager: bool) {
        let mut state = lock(&self.halves[self.side].state.0);
        (state.reader, state.is_parked) = (Some((mailbox.clone(), pipe)), eager);
        self.is_eager = eager;
        // A writer tells only of the first news, and until now had nobody to tell.
        if eager && state.has_news {
            mailbox.post(Letter::Wake(pipe));
        }
    }

    /// False if the peer has gone.
    #[inline(always)]
    pub fn send(&mut self, draft: &Queue, last: Part) -> bool {
        self.change(
            #[inline(always)]
            move |state| {
                state.queue.append(draft);
                state.queue.push(0, last);
            },
        )
    }

    #[inline(always)]
    pub fn send_short(&mut self, len: u8, bytes: &[u8]) -> bool {
        self.change(
            #[inline(always)]
            move |state| {
                state.queue.push_short(len, bytes);
                state.queue.claim_ahead();
            },
        )
    }

    pub fn note(&mut self, note: Note) {
        self.change(|state| match (state.notes.last_mut(), note) {
            (Some(last @ Note::Credit(_)), note @ Note::Credit(_)) => *last = note,
            (_, note) => state.notes.push(note),
        });
    }

    #[inline(always)]
    fn change(&mut self, change: impl FnOnce(&mut State)) -> bool {
        let half = &self.halves[1 - self.side];
        let mut state = lock(&half.state.0);
        if state.is_deserted {
            return false;
        }
        change(&mut state);
        if !std::mem::replace(&mut state.has_news, true) {
            half.has_news.0.store(true, Ordering::Relaxed);
            let reader = state.reader.as_ref().filter(|_| state.is_parked).cloned();
            drop(state);
            if let Some((mailbox, pipe)) = reader {
                mailbox.post(Letter::Wake(pipe));
                self.woke_peer = true;
            }
        }
        true
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.halves[self.side].has_news.0.load(Ordering::Relaxed)
    }

    /// Moves all that has come to `inbox`, and gives the notes.
    pub fn receive(&mut self, inbox: &mut Queue) -> Vec<Note> {
        let half = &self.halves[self.side];
        let mut state = lock(&half.state.0);
        state.has_news = false;
        half.has_news.0.store(false, Ordering::Relaxed);
        inbox.take_from(&mut state.queue);
        std::mem::take(&mut state.notes)
    }

    /// False if there is news.
    pub(super) fn park(&mut self) -> bool {
        let mut state = lock(&self.halves[self.side].state.0);
        state.is_parked |= !state.has_news;
        !state.has_news
    }

    pub(super) fn unpark(&mut self) {
        lock(&self.halves[self.side].state.0).is_parked = self.is_eager;
    }

    pub(super) fn woke_peer(&mut self) -> bool {
        std::mem::take(&mut self.woke_peer)
    }

    pub(super) fn trim(&mut self) {
        lock(&self.halves[self.side].state.0).queue.trim();
    }

    /// Takes no more, and says how many messages were left unread.
    pub fn desert(&mut self) -> usize {
        let mut state = lock(&self.halves[self.side].state.0);
        (state.is_deserted, state.reader) = (true, None);
        let unread = std::mem::take(&mut state.queue);
        // Dropping them may run the program's own code.
        drop(state);
        unread.messages
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.desert();
        self.note(Note::Bye);
    }
}

/// A peer that has connected to a name, for the socket that is bound there.
pub(crate) struct Caller {
    pub name: Arc<str>,
    pub end: End,
    pub hello: Hello,
}

/// A context's names.
#[derive(Default)]
pub(crate) struct Names(Mutex<HashMap<Arc<str>, Name>>);

enum Name {
    Bound(Arc<Mailbox>, Hello),
    Awaited(Vec<Caller>),
}

impl Names {
    /// Gives the peers that were waiting, or `None` if the name is taken.
    pub fn bind(
        &self,
        name: &Arc<str>,
        mailbox: &Arc<Mailbox>,
        hello: Hello,
    ) -> Option<Vec<Caller>> {
        let mut names = lock(&self.0);
        if let Some(Name::Bound(..)) = names.get(name) {
            return None;
        }
        match names.insert(name.clone(), Name::Bound(mailbox.clone(), hello)) {
            Some(Name::Awaited(callers)) => Some(callers),
            _ => Some(Vec::new()),
        }
    }

    pub fn unbind(&self, name: &str) {
        lock(&self.0).remove(name);
    }

    /// This end, and the other's hello if the name is bound. If it is not, the other end `waits`
    /// for a socket to bind, or else is dropped.
    pub fn connect(&self, name: &Arc<str>, hello: Hello, waits: bool) -> (End, Option<Hello>) {
        let [ours, end] = End::pair();
        let (caller, mut names) = (Caller { name: name.clone(), end, hello }, lock(&self.0));
        match names.get_mut(name) {
            Some(Name::Bound(mailbox, hello)) => {
                mailbox.post(Letter::Caller(caller));
                return (ours, Some(hello.clone()));
            }
            _ if !waits => {}
            Some(Name::Awaited(callers)) => callers.push(caller),
            None => _ = names.insert(name.clone(), Name::Awaited(vec![caller])),
        }
        (ours, None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipe::Pipes;

    #[test]
    fn an_eager_end_is_told_of_news_however_early_it_comes() {
        let pipe = Pipes::default().add("inproc://early".into(), Arc::default());
        for notes_before_the_claim in 0..=2 {
            let (mailbox, [mut ours, mut theirs]) =
                (Arc::new(Mailbox::new().unwrap()), End::pair());
            (0..notes_before_the_claim).for_each(|_| theirs.note(Note::Credit(1)));
            ours.claim(&mailbox, pipe, true);
            (notes_before_the_claim..2).for_each(|_| theirs.note(Note::Credit(1)));
            assert!(matches!(mailbox.collect()[..], [Letter::Wake(woken)] if woken == pipe));
        }
    }
}
