//! `kill -9` at random moments, under load.

use std::fs;
use std::time::{Duration, Instant};

use farlane_fabric::{ConnectionId, Descriptor, Error, Event, Import, Op, Options, Rights};

use crate::harness::*;

cases![either_side_dies_and_nothing_is_left];

const LEN: usize = 256 * KIB;

/// Keeps every kind of traffic going both ways on one connection, and checks all that arrives.
struct Load {
    id: ConnectionId,
    random: fastrand::Rng,
    imports: Vec<Import>,
    /// Posted, and completed.
    tags: (u64, u64),
    expected: Vec<u8>,
}

impl Load {
    /// Runs until the connection ends. `meanwhile` is told how many operations have completed.
    fn run(pump: &mut Pump, seed: u64, mut meanwhile: impl FnMut(u64)) -> Error {
        let (random, expected) = (fastrand::Rng::with_seed(seed), pattern(1, LEN));
        let regions = both_routes(&pump.domain, &expected, Rights::all());
        let mut load = Self { id: pump.id(), random, imports: Vec::new(), tags: (0, 0), expected };
        for region in &regions {
            let _ = pump.poller.send(load.id, &region.descriptor().to_bytes());
        }
        let mut offers = regions.len();
        loop {
            meanwhile(load.tags.1);
            load.add(pump);
            pump.poll(Duration::from_millis(1));
            while let Some(event) = pump.backlog.pop_front() {
                match event {
                    Event::Message { message, .. } if offers > 0 => {
                        offers -= 1;
                        load.post(pump, Op::import(&Descriptor::from_bytes(&message).unwrap()));
                    }
                    Event::Message { message, .. } => load.check(&message),
                    Event::Completed(completion) => {
                        assert_eq!(completion.tag, load.tags.1);
                        load.tags.1 += 1;
                        let Ok(outcome) = completion.result else { continue };
                        completion.buffer.inspect(|buffer| load.check(buffer));
                        load.imports.extend(outcome.into_import());
                    }
                    Event::Closed { reason, .. } => {
                        assert_eq!(load.tags.0, load.tags.1, "each operation completes once");
                        return reason;
                    }
                    _ => {}
                }
            }
        }
    }

    fn check(&self, bytes: &[u8]) {
        assert_same(bytes, &self.expected[..bytes.len()]);
    }

    fn post(&mut self, pump: &mut Pump, op: Op) {
        self.tags.0 += u64::from(pump.poller.post(self.id, self.tags.0, op).is_ok());
    }

    fn add(&mut self, pump: &mut Pump) {
        let Some(import) = self.random.choice(&self.imports).cloned() else { return };
        for _ in self.tags.0..self.tags.1 + 8 {
            let limit = LEN >> self.random.u32(..16);
            let bytes = self.expected[..self.random.usize(..=limit)].to_vec();
            match self.random.u8(..5) {
                0 => self.post(pump, Op::write(bytes, &import, 0)),
                1 => self.post(pump, Op::read(vec![0; bytes.len()], &import, 0)),
                2 => self.post(pump, Op::fetch_add(&import, 0, 0)),
                3 => self.post(pump, Op::send(bytes)),
                _ => _ = pump.poller.send(self.id, &bytes),
            }
        }
    }
}

/// This process's descriptors, threads and shared mappings.
fn holdings() -> [usize; 3] {
    let count = |path| fs::read_dir(path).unwrap().count();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let shared = maps.lines().filter(|line| line.split(' ').nth(1).unwrap().ends_with('s'));
    [count("/proc/self/fd"), count("/proc/self/task"), shared.count()]
}

fn either_side_dies_and_nothing_is_left(test: &Test) {
    const VICTIM: &str = "far:///victim";
    let victim = test.role(|side| {
        let mut pump = Pump::new(test);
        let (seed, options) = (side.hear().parse::<u64>().unwrap(), Options::new());
        if seed.is_multiple_of(2) {
            pump.poller.listen(&pump.domain, &here().replace(DIAL, VICTIM), &options).unwrap();
        } else {
            pump.poller.connect(&pump.domain, DIAL, &options).unwrap();
        }
        side.say("started");
        pump.accept();
        panic!("the survivor's end came first: {}", Load::run(&mut pump, seed, drop));
    });
    if !full() && std::env::var_os("FI_PROVIDER").is_some_and(|provider| provider == "shm") {
        skip("the provider can die holding a lock of its peer's, so only a full run risks it");
    }
    let rounds = match (full(), emulated() || test.lane() == "ofi") {
        (true, false) => 1000,
        (true, true) => 50,
        (false, false) => 100,
        (false, true) => 6,
    };
    let (mut pump, mut random) =
        (Pump::listening(test, &Options::new()), fastrand::Rng::with_seed(9));
    let mut before = None;
    for seed in 0..rounds {
        let mut peer = Some(victim.spawn());
        peer.as_mut().unwrap().say(seed);
        peer.as_mut().unwrap().expect("started");
        let dialled =
            (seed % 2 == 0).then(|| pump.poller.connect(&pump.domain, VICTIM, &Options::new()));

        if seed > 1 && random.u8(..5) == 0 {
            // In the handshake, or hardly out of it.
            let end = Instant::now() + Duration::from_micros(random.u64(..1500));
            while Instant::now() < end {
                pump.poll(Duration::ZERO);
            }
            peer.take().unwrap().kill();
            dialled.into_iter().for_each(|id| pump.poller.abort(id.unwrap()));
            eventually("the dead peer's connection is gone", || {
                pump.poll_for_ms(10);
                pump.backlog.drain(..).count() == 0 && Some(holdings()) == before
            });
            continue;
        }
        pump.accept();
        let after = if seed < 2 { 200 } else { random.u64(..200) };
        let reason = Load::run(&mut pump, !seed, |completed| {
            peer.take_if(|_| completed >= after).into_iter().for_each(Peer::kill);
        });
        assert!(peer.is_none() && matches!(reason, Error::PeerLost(_)), "round {seed}: {reason}");
        // What a process keeps for good, it has made by the end of its first connections.
        if seed == 1 {
            before = Some(holdings());
        }
    }
    assert_eq!(Some(holdings()), before);

    drop(pump.domain.listen(&here().replace(DIAL, VICTIM)).unwrap());
    drop(pump);
    let left: Vec<_> =
        fs::read_dir(farlane_fabric::runtime_directory().unwrap()).unwrap().collect();
    assert!(left.is_empty(), "{left:?}");
}
