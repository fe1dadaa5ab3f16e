//! The data plane's state, and how the controller changes it while the programs run.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use aya::Ebpf;
use aya::maps::{HashMap, MapData};

use super::layout::{Account, Array, BUSY, CLOSED, IDLE, Key, Lock, Seat, Slot, word};
use crate::{Error, Result};

/// A program has a word for microseconds, unless its processor is taken from it.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Plane {
    pub slots: Array<Slot>,
    pub locks: Array<Lock>,
    pub seats: Array<Seat>,
    pub accounts: Array<Account>,
    pub lock_index: HashMap<MapData, Key, u32>,
    pub seat_index: HashMap<MapData, u32, u32>,
}

pub fn wiped() -> Error {
    Error::System("something has changed the switch's maps; start it again".into())
}

/// Keeps the programs off an entry. Gives what its word was: idle, or closed.
fn take(word: &AtomicU64) -> Result<u64> {
    let mut start = None;
    loop {
        match word.compare_exchange(IDLE, BUSY, SeqCst, SeqCst) {
            Ok(found) | Err(found @ CLOSED) => return Ok(found),
            Err(BUSY) if start.get_or_insert_with(Instant::now).elapsed() < PATIENCE => {
                std::thread::yield_now()
            }
            Err(_) => return Err(wiped()),
        }
    }
}

impl Plane {
    pub fn of(object: &mut Ebpf) -> Result<Self> {
        let mut take = |name| object.take_map(name).expect("the program has these maps");
        Ok(Self {
            lock_index: take("lock_index").try_into().expect("it is a hash of keys"),
            seat_index: take("seat_index").try_into().expect("it is a hash of numbers"),
            slots: Array::map(object.map("slots"))?,
            locks: Array::map(object.map("locks"))?,
            seats: Array::map(object.map("seats"))?,
            accounts: Array::map(object.map("accounts"))?,
        })
    }

    /// Lets `change` have a lock and its queue, from head to tail, to itself. It may move the queue's
    /// bounds, or close the lock. Meanwhile clients are told to ask again.
    pub fn with_lock<T>(
        &self,
        index: u32,
        change: impl FnOnce(&mut Lock, &[Slot]) -> T,
    ) -> Result<T> {
        let word = take(word!(self.locks[index], Lock.word))?;
        let mut lock = Lock { word, ..self.locks.load(index) };
        let (left, size) = (lock.left, lock.size);
        if lock.length > size.into() || u64::from(lock.holders) > lock.length {
            return Err(wiped());
        }
        let ring = (0..lock.length as u32).map(|position| left + (lock.head + position) % size);
        let queue: Vec<_> = ring.map(|place| self.slots.load(place)).collect();
        let result = change(&mut lock, &queue);
        if (lock.left, lock.size) == (left, size) {
            word!(self.locks[index], Lock.word).store(lock.word, SeqCst);
        } else {
            self.write(index, lock, &queue);
        }
        Ok(result)
    }

    /// For an index that is vacant, closed or taken.
    pub fn write(&self, index: u32, lock: Lock, queue: &[Slot]) {
        (lock.left..).zip(queue).for_each(|(place, slot)| self.slots.store(place, slot));
        self.locks.store(index, &Lock { head: 0, length: queue.len() as u64, ..lock });
    }

    /// Once this returns, no program adds a claim of that seat.
    pub fn close_seat(&self, index: u32) -> Result<Seat> {
        let word = word!(self.seats[index], Seat.word);
        take(word).map(|_| word.store(CLOSED, SeqCst)).map(|()| self.seats.load(index))
    }

    /// Counts a claim that the controller has moved in, or out.
    pub fn count_claim(&self, seat: u32, account: Option<u32>, change: i64) {
        let account = account.map(|it| word!(self.accounts[it], Account.claims.here));
        for count in account.into_iter().chain([word!(self.seats[seat], Seat.claims.here)]) {
            count.fetch_add(change as u64, SeqCst);
        }
    }
}
