//! Taking memory back: from a peer by revoking, and from an operation by giving up on it.

use std::time::Duration;

use farlane_fabric::{Error, Event, Op, Options, Rights};

use crate::harness::*;

cases![
    a_window_goes_alone,
    a_region_takes_its_windows_along,
    a_writer_stopped_halfway_changes_no_more,
    a_read_in_flight_leaks_nothing_later,
    abort_fails_each_operation_once,
    death_fails_each_operation_once,
    a_read_that_timed_out_writes_no_more,
    a_receive_that_timed_out_has_done_nothing,
];

/// More than a lane can have on its way, so that a stopped process leaves a transfer half done.
const LARGE: usize = 48 * MIB;

fn a_window_goes_alone(test: &Test) {
    let (mut peer, mut end) = test.pair(|side, end| {
        let [region, gone, kept] = [(); 3].map(|()| end.take());
        end.connection.write(&gone, 0, &[1; 8]).unwrap();
        side.say("imported");
        side.expect("revoked");
        refused!(end.connection.write(&gone, 0, &[2; 8]), Error::Revoked);
        refused!(end.read(&gone, 0, 8), Error::Revoked);
        refused!(end.connection.fetch_add(&gone, 0, 1), Error::Revoked);
        refused!(end.connection.import(gone.descriptor()), Error::Revoked);
        end.connection.write(&kept, 8, &[3; 8]).unwrap();
        assert_eq!(end.read(&region, 0, 16).unwrap(), [[1; 8], [3; 8]].concat());
    });
    let region = end.domain.allocate(16, Rights::all()).unwrap();
    let [gone, kept] = [(); 2].map(|()| region.window(.., Rights::all()).unwrap());
    for descriptor in [region.descriptor(), gone.descriptor(), kept.descriptor()] {
        end.offer(descriptor);
    }
    peer.expect("imported");
    gone.revoke();
    peer.say("revoked");
    peer.finish();
}

fn a_region_takes_its_windows_along(test: &Test) {
    let (mut peer, mut end) = test.pair(|side, end| {
        let imports = [(); 2].map(|()| end.take());
        side.say("imported");
        side.expect("revoked");
        for import in &imports {
            refused!(end.connection.write(import, 0, b"x"), Error::Revoked);
            refused!(end.read(import, 0, 8), Error::Revoked);
            refused!(end.connection.fetch_add(import, 0, 1), Error::Revoked);
            refused!(end.connection.import(import.descriptor()), Error::Revoked);
        }
    });
    let region = end.domain.allocate(16, Rights::all()).unwrap();
    let window = region.window(.., Rights::all()).unwrap();
    end.offer(&region);
    end.offer(&window);
    peer.expect("imported");
    region.revoke();
    peer.say("revoked");
    peer.finish();
}

fn a_writer_stopped_halfway_changes_no_more(test: &Test) {
    let (peer, mut end) = test.pair(|_, end| {
        let (window, mut bytes) = (end.take(), vec![0; LARGE]);
        let failure = (1..=u8::MAX).cycle().find_map(|round| {
            bytes.fill(round);
            end.connection.write(&window, 0, &bytes).err()
        });
        assert_eq!(failure, Some(Error::Revoked));
        end.connection.send(b"still connected").unwrap();
    });
    let region = end.domain.allocate(LARGE, Rights::REMOTE_WRITE).unwrap();
    let window = region.window(.., Rights::REMOTE_WRITE).unwrap();
    end.offer(&window);
    let halfway = || region.to_vec(..1).unwrap() != region.to_vec(LARGE - 1..).unwrap();
    loop {
        eventually("a write is under way", halfway);
        peer.stop();
        sleep_ms(20);
        if halfway() {
            break;
        }
        peer.resume();
    }
    window.revoke();
    let after = contents(&region);
    peer.resume();
    assert_eq!(&*end.connection.receive().unwrap(), b"still connected");
    assert_same(&contents(&region), &after);
    peer.finish();
}

fn a_read_in_flight_leaks_nothing_later(test: &Test) {
    const SECRET: u8 = 0xEE;
    let reader = test.role(|side| {
        let mut pump = Pump::new(test);
        let id = pump.dial(&Options::new());
        let (window, other) = (pump.take(), pump.take());
        let reads = [Op::read(vec![0; LARGE], &window, 0), Op::read(vec![0; MIB], &other, 0)];
        pump.stop_amid(side, id, reads);
        let cut = pump.completion();
        assert!(!cut.buffer.unwrap().contains(&SECRET));
        refused!(cut.result, Error::Revoked);
        let whole = pump.completion();
        whole.result.unwrap();
        assert_same(&whole.buffer.unwrap(), &pattern(1, MIB));
    });
    let (peer, mut pump) = (reader.spawn(), Pump::listening(test, &Options::new()));
    let id = pump.accept();
    let region = pump.domain.register(vec![1; LARGE], Rights::REMOTE_READ).unwrap();
    let window = region.window(.., Rights::REMOTE_READ).unwrap();
    let other = pump.domain.register(pattern(1, MIB), Rights::REMOTE_READ).unwrap();
    for descriptor in [window.descriptor(), other.descriptor()] {
        pump.poller.send(id, &descriptor.to_bytes()).unwrap();
    }
    peer.until_stopped();
    pump.poll_for_ms(50);
    window.revoke();
    region.write_at(0, &vec![SECRET; LARGE]).unwrap();
    peer.resume();
    peer.finish();
}

fn serve_ones(side: Side, end: &mut End) {
    let region = served(&end.domain, &vec![1; MIB]);
    end.offer(&region);
    side.linger();
}

/// Leaves operations of every kind pending on a stopped owner, has `cut` end them, and gives the
/// reason that they and the connection agree on.
fn cut_short(test: &Test, cut: impl FnOnce(&mut Pump, Peer) -> Option<Peer>) -> Error {
    let (peer, mut pump) = test.pump_pair(serve_ones);
    let region = pump.take();
    peer.stop();
    // More than may be requested at once, so that some have not even started.
    for tag in (0..2000).step_by(5) {
        pump.post(tag, Op::read(vec![7; 16 * KIB], &region, 0));
        pump.post(tag + 1, Op::write(vec![7; 16 * KIB], &region, 0));
        pump.post(tag + 2, Op::send(vec![7; 100]));
        pump.post(tag + 3, Op::fetch_add(&region, 0, 1));
        pump.post(tag + 4, Op::flush());
    }
    pump.poll_for_ms(50);
    assert!(pump.backlog.is_empty(), "nothing completes without its owner");

    let _peer = cut(&mut pump, peer);
    let reason = pump.closed(pump.id());
    assert_eq!(pump.backlog.len(), 2000, "all completions come before the end");
    pump.poll_for_ms(50);
    for tag in 0..2000 {
        let completion = pump.completion();
        assert_eq!((completion.tag, completion.buffer.is_some()), (tag, tag % 5 < 3));
        assert_eq!(completion.result.unwrap_err(), reason);
        assert!(completion.buffer.iter().all(|buffer| buffer.iter().all(|&byte| byte == 7)));
    }
    assert!(!pump.backlog.iter().any(|event| matches!(event, Event::Completed(_))));
    refused!(pump.poller.post(pump.id(), 0, Op::flush()), Error::Closed);
    reason
}

fn abort_fails_each_operation_once(test: &Test) {
    let reason = cut_short(test, |pump, peer| {
        pump.poller.abort(pump.id());
        peer.resume();
        Some(peer)
    });
    assert_eq!(reason, Error::Cancelled);
}

fn death_fails_each_operation_once(test: &Test) {
    let reason = cut_short(test, |_, peer| {
        peer.kill();
        None
    });
    assert!(matches!(reason, Error::PeerLost(_)), "{reason}");
}

fn a_read_that_timed_out_writes_no_more(test: &Test) {
    let (peer, mut end) = test.pair(serve_ones);
    let (region, mut bytes) = (end.take(), vec![7; MIB]);
    peer.stop();
    end.connection.set_timeout(Some(Duration::from_millis(50)));
    refused!(end.connection.read(&region, 0, &mut bytes), Error::TimedOut);
    peer.resume();
    sleep_ms(100);
    assert_same(std::hint::black_box(&bytes), &vec![7; MIB]);
    assert!(end.connection.send(b"late").is_err());
    peer.finish();
}

fn a_receive_that_timed_out_has_done_nothing(test: &Test) {
    let (mut peer, mut end) = test.pair(|side, end| {
        side.expect("go");
        end.connection.send(b"late").unwrap();
    });
    for limit in [0, 20] {
        end.connection.set_timeout(Some(Duration::from_millis(limit)));
        refused!(end.connection.receive(), Error::TimedOut);
    }
    end.connection.set_timeout(None);
    peer.say("go");
    assert_eq!(&*end.connection.receive().unwrap(), b"late");
    peer.finish();
}
