//! Heartbeats: when to ping, and when a peer's silence means that it is dead.
//!
//! A full queue stops an end from reading, and so from seeing pings and pongs. That is no death.
//! Such an end blames its peer for nothing, and sends pongs unasked if it has ever been pinged. It
//! sends none to other peers: one that has closed its socket would answer with a reset, and lose
//! what its kernel still had to send.

use std::time::{Duration, Instant};

use crate::Options;

/// How often pongs are sent unasked: at least, to a peer that has pinged only once, and at most.
const UNASKED: [Duration; 3] =
    [Duration::from_millis(5), Duration::from_millis(50), Duration::from_secs(1)];

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Beat {
    Rest,
    Ping,
    Pong,
    Dead,
}

#[derive(Default)]
pub(crate) struct Heart {
    /// Something has come since the last beat. The reader sets it, and needs no clock for that.
    pub heard: bool,
    ping_at: Option<Instant>,
    /// When silence becomes death: for want of an answer, and by the peer's own time to live.
    answer_by: Option<Instant>,
    live_until: Option<Instant>,
    pong_at: Option<Instant>,
    /// When the peer last pinged, and how long that was after the time before.
    pinged: Option<(Instant, Option<Duration>)>,
}

impl Heart {
    /// Sets the next ping. One that is `at_once` gets ahead of the messages, so that the peer knows
    /// of the heartbeat before its queue can be full.
    pub fn start(&mut self, options: &Options, now: Instant, at_once: bool) {
        let next = |interval| if at_once { Some(now) } else { now.checked_add(interval) };
        self.ping_at = options.heartbeat.and_then(next);
    }

    /// Notes a ping. Whatever comes after it sets `heard` again.
    pub fn pinged(&mut self, ttl: u16, now: Instant) {
        self.pinged = Some((now, self.pinged.map(|(before, _)| now - before)));
        self.live_until = (ttl > 0).then(|| now + Duration::from_millis(100) * ttl.into());
        (self.answer_by, self.heard) = (None, false);
    }

    pub fn was_pinged(&self) -> bool {
        self.pinged.is_some()
    }

    /// Starts the pongs of an end that has stopped reading.
    pub fn deafened(&mut self, now: Instant) {
        let Some((_, gap)) = self.pinged else { return };
        let pause = gap.map_or(UNASKED[1], |gap| (gap / 2).clamp(UNASKED[0], UNASKED[2]));
        self.pong_at.get_or_insert(now + pause);
    }

    pub fn next(&self) -> Option<Instant> {
        [self.ping_at, self.answer_by, self.live_until, self.pong_at].into_iter().flatten().min()
    }

    /// `deaf` says that this end is not reading, and `excused` that the peer may not be.
    pub fn beat(&mut self, options: &Options, now: Instant, deaf: bool, excused: bool) -> Beat {
        let is_due = |at: &mut Instant| *at <= now;
        if std::mem::take(&mut self.heard) || deaf || excused {
            (self.answer_by, self.live_until) = (None, None);
        }
        if self.answer_by.take_if(is_due).or(self.live_until.take_if(is_due)).is_some() {
            return Beat::Dead;
        }
        if self.ping_at.take_if(is_due).is_some() {
            self.start(options, now, false);
            let timeout =
                options.heartbeat_timeout.or(options.heartbeat).filter(|it| !it.is_zero());
            self.answer_by = self.answer_by.or(timeout.and_then(|it| now.checked_add(it)));
            return Beat::Ping;
        }
        if self.pong_at.take_if(is_due).is_some() && deaf {
            self.deafened(now);
            return Beat::Pong;
        }
        Beat::Rest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(1);

    /// The first few beats of a heart that pings each second.
    fn beats(heard: bool, deaf: bool) -> Vec<Beat> {
        let options = Options { heartbeat: Some(INTERVAL), ..Options::default() };
        let mut heart = Heart::default();
        heart.start(&options, Instant::now(), false);
        let beat = |_| {
            heart.heard = heard;
            heart.beat(&options, heart.next().unwrap(), deaf, false)
        };
        (0..2).map(beat).collect()
    }

    #[test]
    fn only_silence_that_could_have_been_broken_is_death() {
        assert_eq!(beats(false, false), [Beat::Ping, Beat::Dead]);
        assert_eq!(beats(true, false), [Beat::Ping, Beat::Ping]);
        assert_eq!(beats(false, true), [Beat::Ping, Beat::Ping]);
    }

    #[test]
    fn an_end_that_cannot_read_answers_twice_as_often_as_it_was_pinged() {
        let (mut heart, start) = (Heart::default(), Instant::now());
        heart.pinged(0, start);
        heart.pinged(0, start + INTERVAL);
        heart.deafened(start + INTERVAL);
        let at = heart.next().unwrap();
        assert_eq!(at - start, INTERVAL * 3 / 2);
        assert_eq!(heart.beat(&Options::default(), at, true, false), Beat::Pong);
        assert_eq!(heart.beat(&Options::default(), at + INTERVAL, false, false), Beat::Rest);
        assert_eq!(heart.next(), None);
    }
}
