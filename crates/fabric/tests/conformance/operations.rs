//! Reads, writes, atomics and sends, and that they need nothing of the owner's threads.

use std::time::Duration;

use farlane_fabric::{Block, Domain, Error, Event, Op, Options, Rights, limits};

use crate::harness::*;

cases![
    transfers_of_every_size,
    thousands_of_blocks_complete_once,
    atomics_from_several_processes,
    posted_sends_and_batches,
    too_many_pending_is_full_then_ready,
    both_directions_at_once,
    the_owner_may_sleep,
    the_owner_may_spin,
    the_owner_may_be_stopped,
    the_owner_may_leave_after_a_refused_call,
];

fn transfers_of_every_size(test: &Test) {
    const LEN: usize = 6 * MIB;
    let (peer, mut end) = test.pair(|_, end| {
        let local = end.domain.allocate(LEN, Rights::LOCAL_WRITE).unwrap();
        for region in [end.take(), end.take()] {
            let edges =
                [1, 8, 56, 4 * KIB, 8 * KIB, 16 * KIB, 64 * KIB, 128 * KIB, 2 * MIB, 4 * MIB];
            for len in edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]) {
                let (bytes, address, key) =
                    (pattern(len as u64, len), len as u64 % 13, local.local_key());
                let write = match len {
                    0..=limits::MAX_INLINE => Op::write_inline(&bytes, &region, address),
                    _ => Op::write(bytes.clone(), &region, address),
                };
                for op in [write, Op::read(key.slice(3..3 + len), &region, address)] {
                    end.connection.run(op).unwrap().result.unwrap();
                }
                assert_same(&local.to_vec(3..3 + len).unwrap(), &bytes);
                end.connection
                    .run(Op::write(key.slice(3..3 + len), &region, 99))
                    .unwrap()
                    .result
                    .unwrap();
                assert_same(&end.read(&region, 99, len).unwrap(), &bytes);
            }
        }
    });
    let regions = both_routes(&end.domain, &vec![0; LEN], Rights::all());
    regions.iter().for_each(|region| end.offer(region));
    peer.finish();
}

fn thousands_of_blocks_complete_once(test: &Test) {
    const SLOT: usize = 2 * KIB;
    const LEN: usize = 8192 * SLOT;
    let (peer, mut pump) = test.pump_pair(|side, end| {
        let regions = both_routes(&end.domain, &vec![0; LEN], Rights::all());
        regions.iter().for_each(|region| end.offer(region));
        side.linger();
    });
    let mut random = fastrand::Rng::with_seed(1);
    let mut slots: Vec<_> = (0..LEN).step_by(SLOT).collect();
    random.shuffle(&mut slots);
    let block = |(index, slot)| Block {
        local: index * SLOT,
        remote: slot as u64,
        len: random.usize(..=SLOT),
    };
    let blocks: Vec<_> = slots.into_iter().enumerate().map(block).collect();
    let (source, mut scattered, mut gathered) = (pattern(1, LEN), vec![0; LEN], vec![0; LEN]);
    for &Block { local, remote, len } in &blocks {
        scattered[remote as usize..][..len].copy_from_slice(&source[local..][..len]);
        gathered[local..][..len].copy_from_slice(&source[local..][..len]);
    }
    for region in [pump.take(), pump.take()] {
        pump.post(0, Op::write_blocks(source.clone(), &region, &blocks));
        pump.post(1, Op::read(vec![0; LEN], &region, 0));
        pump.post(2, Op::read_blocks(vec![0; LEN], &region, &blocks));
        for (tag, expected) in (0..).zip([&source, &scattered, &gathered]) {
            let completion = pump.completion();
            assert_eq!((completion.tag, completion.result.map(drop)), (tag, Ok(())));
            assert_same(&completion.buffer.unwrap(), expected);
        }
    }
    peer.finish();
}

fn atomics_from_several_processes(test: &Test) {
    const ROUNDS: u64 = 1000;
    let adder = test.role(|side| {
        let mut end = test.connect();
        let region = end.connection.import(&side.hear().parse().unwrap()).unwrap();
        side.say("ready");
        side.expect("go");
        let (mut tickets, mut guess) = (0, 0);
        for _ in 0..ROUNDS {
            tickets += end.connection.fetch_add(&region, 0, 1).unwrap();
            loop {
                match end.connection.compare_swap(&region, 8, guess, guess + 1).unwrap() {
                    found if found == guess => break,
                    found => guess = found,
                }
            }
        }
        side.say(tickets);
    });
    let domain = Domain::new().unwrap();
    let _listener = domain.listen(here()).unwrap();
    let region = domain.allocate(16, Rights::REMOTE_ATOMIC).unwrap();
    let window = region.window(.., Rights::REMOTE_ATOMIC).unwrap();
    let mut peers = [(); 4].map(|()| adder.spawn());
    for (peer, key) in peers.iter_mut().zip([region.descriptor(), window.descriptor()].repeat(2)) {
        peer.say(key);
        peer.expect("ready");
    }
    peers.iter_mut().for_each(|peer| peer.say("go"));
    let counter = region.word(0).unwrap();
    let mut tickets: u64 = (0..ROUNDS).map(|_| counter.fetch_add(1).unwrap()).sum();
    tickets += peers.iter_mut().map(|peer| peer.hear().parse::<u64>().unwrap()).sum::<u64>();
    assert_eq!((counter.load(), tickets), (5 * ROUNDS, (0..5 * ROUNDS).sum()));
    assert_eq!(region.word(8).unwrap().load(), 4 * ROUNDS);
}

fn posted_sends_and_batches(test: &Test) {
    let sizes = [0, 100, 20 * KIB, MIB];
    let (peer, mut pump) = test.pump_pair(|side, end| {
        for len in sizes {
            for _ in 0..3 {
                assert_same(&end.connection.receive().unwrap(), &pattern(1, len));
            }
            assert_eq!(end.connection.wait().unwrap(), len as u64);
        }
        side.linger();
    });
    let (id, local) = (pump.id(), pump.domain.register(pattern(1, MIB), Rights::empty()).unwrap());
    for len in sizes {
        let bytes = pattern(1, len);
        let mut batch = pump.poller.batch().unwrap();
        batch.post(id, 0, Op::send(bytes.clone())).unwrap();
        batch.send(id, &bytes).unwrap();
        batch.post(id, 1, Op::send(bytes.clone())).unwrap();
        batch.notify(id, len as u64).unwrap();
        batch.post(id, 2, Op::flush()).unwrap();
        drop(batch);
        for tag in 0..3 {
            let completion = pump.completion();
            assert_eq!((completion.tag, completion.result.map(drop)), (tag, Ok(())));
            assert_eq!(completion.buffer.as_deref(), (tag < 2).then_some(&bytes[..]));
        }
    }
    // A key does as well as a buffer, and a send completes without the peer's program.
    pump.post(3, Op::send(local.local_key().slice(..100)));
    pump.completion().result.unwrap();
    peer.finish();
}

fn too_many_pending_is_full_then_ready(test: &Test) {
    let (peer, mut pump) = test.pump_pair(|side, end| {
        let regions = both_routes(&end.domain, &[0; 8], Rights::all());
        regions.iter().for_each(|region| end.offer(region));
        side.linger();
    });
    for region in [pump.take(), pump.take()] {
        let tags = 0..limits::MAX_PENDING as u64;
        tags.clone().for_each(|tag| pump.post(tag, Op::fetch_add(&region, 0, 1)));
        refused!(pump.poller.post(pump.id(), 0, Op::fetch_add(&region, 0, 1)), Error::Full);
        pump.find(|event| matches!(event, Event::Ready { .. }));
        tags.for_each(|tag| assert_eq!(pump.completion().result.unwrap().value(), Some(tag)));
    }
    peer.finish();
}

/// Each end's requests are queued behind its own large writes, which must starve neither.
fn both_directions_at_once(test: &Test) {
    const LEN: usize = 8 * MIB;
    let exchange = |pump: &mut Pump, seed| {
        let ours = pump.domain.register(vec![0; LEN], Rights::all()).unwrap();
        pump.poller.send(pump.id(), &ours.descriptor().to_bytes()).unwrap();
        let (theirs, bytes) = (pump.take(), pattern(seed, LEN));
        for _ in 0..4 {
            pump.post(0, Op::write(bytes.clone(), &theirs, 0));
            pump.post(1, Op::read(vec![0; LEN], &theirs, 0));
        }
        for _ in 0..8 {
            let completion = pump.completion();
            completion.result.unwrap();
            assert_same(&completion.buffer.unwrap(), &bytes);
        }
        pump.poller.send(pump.id(), b"done").unwrap();
        pump.message();
        assert_same(&contents(&ours), &pattern(1 - seed, LEN));
    };
    let other = test.role(|_| {
        let mut pump = Pump::new(test);
        pump.dial(&Options::new());
        exchange(&mut pump, 1);
    });
    let (peer, mut pump) = (other.spawn(), Pump::listening(test, &Options::new()));
    pump.accept();
    exchange(&mut pump, 0);
    peer.finish();
}

/// The owner makes no call from before its peer connects until the peer's last atomic lands.
fn while_the_owner_is_away(test: &Test, pass_time: fn()) {
    let owner = test.role(|side| {
        let pump = Pump::listening(test, &Options::new());
        let region = pump.domain.register(vec![0; 8 + 4 * MIB], Rights::all()).unwrap();
        side.say(region.descriptor());
        while region.word(0).unwrap().load() < 3 {
            pass_time();
        }
        side.linger();
    });
    let (mut peer, mut end) = (owner.spawn(), test.connect());
    let region = end.connection.import(&peer.hear().parse().unwrap()).unwrap();
    for round in 0..3 {
        end.connection.write(&region, 8, &pattern(round, 4 * MIB)).unwrap();
        assert_same(&end.read(&region, 8, 4 * MIB).unwrap(), &pattern(round, 4 * MIB));
        // Long enough for whoever serves to have gone to sleep.
        sleep_ms(20);
        assert_eq!(end.connection.fetch_add(&region, 0, 1).unwrap(), round);
    }
    peer.finish();
}

fn the_owner_may_sleep(test: &Test) {
    while_the_owner_is_away(test, || sleep_ms(50));
}

fn the_owner_may_spin(test: &Test) {
    while_the_owner_is_away(test, std::hint::spin_loop);
}

fn the_owner_may_leave_after_a_refused_call(test: &Test) {
    let reader = test.role(|side| {
        let options = Options::new().credit(1, 1);
        let mut connection = Domain::new().unwrap().connect_with(DIAL, &options).unwrap();
        let region = connection.import(&side.hear().parse().unwrap()).unwrap();
        connection.set_timeout(Some(Duration::from_secs(5)));
        assert_eq!(connection.fetch_add(&region, 0, 0), Ok(0));
    });
    let (mut peer, mut pump) = (reader.spawn(), Pump::listening(test, &Options::new()));
    let (id, region) = (pump.accept(), pump.domain.register(vec![0; 8], Rights::all()).unwrap());
    // Long enough for the connection's upkeep to have stopped.
    for pause in [100, 100, 1600] {
        while pump.poller.notify(id, 0).is_ok() {}
        sleep_ms(pause);
    }
    refused!(pump.poller.send(id, b""), Error::Full);
    peer.say(region.descriptor());
    peer.finish();
}

fn the_owner_may_be_stopped(test: &Test) {
    let (peer, mut end) = test.pair(|side, end| {
        let region = end.domain.allocate(MIB, Rights::all()).unwrap();
        end.offer(&region);
        side.linger();
    });
    let (region, can) = (end.take(), end.connection.info().capabilities);
    assert_eq!(region.is_direct(), can.direct_transfers);
    if !can.direct_transfers {
        skip("the lane needs the owner's processor");
    }
    // A provider may connect on first use.
    end.read(&region, 0, 1).unwrap();
    peer.stop();
    end.connection.write(&region, 0, &pattern(1, MIB)).unwrap();
    assert_same(&end.read(&region, 0, MIB).unwrap(), &pattern(1, MIB));
    if can.direct_atomics {
        assert_eq!(end.connection.fetch_add(&region, 0, 1).unwrap().to_ne_bytes(), *pattern(1, 8));
    }
}
