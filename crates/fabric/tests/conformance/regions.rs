//! Each kind of region, and each way to address one.

use std::fs::{self, File};

use farlane_fabric::{Addressing, Descriptor, Domain, Error, Op, Options, Region, Rights};
use rustix::mm::{MprotectFlags, mprotect};

use crate::harness::*;

cases![
    mr_66,
    allocated,
    prefaulted,
    huge_pages,
    too_many_huge_pages_name_the_remedy,
    registered_memory_comes_back,
    writable_file,
    read_only_file,
    truncated_file,
    file_truncated_in_mid_transfer,
    empty,
    addressing_modes,
    published,
    read_only_mappings_are_enforced_by_the_kernel,
    reexport_reaches_a_third_process,
    a_relay_takes_no_part_where_the_lane_allows,
];

/// No multiple of a page, nor of what one request carries.
const LEN: usize = 3 * MIB + 24;

fn mr_66(test: &Test) {
    let bytes = pattern(66, 16 * KIB);
    let (peer, mut end) = test.pair(|_, end| {
        for _ in 0..2 {
            let region = end.take();
            assert_same(&end.read(&region, 0x103FC0, 64).unwrap(), &bytes[0x3FC0..]);

            let mut target = [7; 64];
            let overrun = end.connection.read(&region, 0x103FE0, &mut target);
            let text = refused!(overrun, Error::Overrun { excess: 32, .. });
            assert_says(text, "overrun the region by 32 bytes");
            assert_eq!(target, [7; 64]);

            let write = end.connection.write(&region, 0x103FC0, &target);
            assert_says(refused!(write, Error::Denied(_)), "the region lacks remote write");
        }
    });
    let builder = end.domain.region(Rights::REMOTE_READ).addressing(Addressing::Base(0x100000));
    let regions =
        [builder.clone().allocate(16 * KIB).unwrap(), builder.register(bytes.clone()).unwrap()];
    regions[0].write_at(0, &bytes).unwrap();
    regions.iter().for_each(|region| end.offer(region));
    peer.finish();
    regions.iter().for_each(|region| assert_same(&contents(region), &bytes));
}

/// Has a peer read all of a region of `LEN` zeros once it is filled, and overwrite it.
fn exchange(test: &Test, mappable: bool, make: impl FnOnce(&Domain) -> Region) -> Region {
    let (peer, mut end) = test.pair(|_, end| {
        let region = end.take();
        assert_eq!(region.as_ptr().is_some(), mappable && end.maps());
        assert_same(&end.read(&region, 0, LEN).unwrap(), &pattern(1, LEN));
        end.connection.write(&region, 0, &pattern(2, LEN)).unwrap();
        assert_eq!(end.connection.fetch_add(&region, 0, 0).unwrap().to_ne_bytes(), *pattern(2, 8));
        refused!(end.read(&region, LEN as u64, 1), Error::Overrun { excess: 1, .. });
    });
    let region = make(&end.domain);
    assert_same(&contents(&region), &vec![0; LEN]);
    region.write_at(0, &pattern(1, LEN)).unwrap();
    end.offer(&region);
    peer.finish();
    assert_same(&contents(&region), &pattern(2, LEN));
    region
}

fn allocated(test: &Test) {
    exchange(test, true, |domain| domain.allocate(LEN, Rights::all()).unwrap());
}

fn prefaulted(test: &Test) {
    exchange(test, true, |domain| {
        let region = domain.region(Rights::all()).prefault(true).allocate(LEN).unwrap();
        let mut resident = vec![0; LEN.div_ceil(rustix::param::page_size())];
        // SAFETY: the range is mapped, and the vector has a byte for each of its pages.
        assert_eq!(unsafe { libc::mincore(region.as_ptr().cast(), LEN, resident.as_mut_ptr()) }, 0);
        assert!(resident.iter().all(|page| page & 1 == 1));
        region
    });
}

fn huge_pages(test: &Test) {
    exchange(test, true, |domain| {
        match domain.region(Rights::all()).huge_pages(true).allocate(LEN) {
            Err(Error::Invalid(remedy)) => skip(remedy),
            region => region.unwrap(),
        }
    });
}

fn too_many_huge_pages_name_the_remedy(_: &Test) {
    let builder = Domain::new().unwrap().region(Rights::all()).huge_pages(true);
    assert_says(refused!(builder.allocate(1 << 45), Error::Invalid(_)), "vm.nr_hugepages");
}

fn registered_memory_comes_back(test: &Test) {
    let region = exchange(test, false, |it| it.register(vec![0; LEN], Rights::all()).unwrap());
    let place = region.as_ptr().cast_const();
    let memory: Vec<u8> = region.into_inner().unwrap();
    assert_eq!(memory.as_ptr(), place);
    assert_same(&memory, &pattern(2, LEN));
}

fn file_of(bytes: &[u8]) -> File {
    fs::write("data", bytes).unwrap();
    File::options().read(true).write(true).open("data").unwrap()
}

fn writable_file(test: &Test) {
    exchange(test, false, |domain| domain.map_file(file_of(&vec![0; LEN]), Rights::all()).unwrap());
    assert_same(&fs::read("data").unwrap(), &pattern(2, LEN));
}

fn read_only_file(test: &Test) {
    let (peer, mut end) = test.pair(|_, end| {
        let region = end.take();
        assert_eq!(region.as_ptr().is_some(), end.maps());
        assert_same(&end.read(&region, 0, LEN).unwrap(), &pattern(1, LEN));
        refused!(end.connection.write(&region, 0, b"x"), Error::Denied(Rights::REMOTE_WRITE));
    });
    file_of(&pattern(1, LEN));
    let file = File::open("data").unwrap();
    refused!(end.domain.map_file(&file, Rights::REMOTE_WRITE), Error::Invalid(_));
    refused!(end.domain.map_file(File::open(".").unwrap(), Rights::REMOTE_READ), Error::Invalid(_));
    let region = end.domain.map_file(file, Rights::REMOTE_READ).unwrap();
    refused!(region.write_at(0, b"x"), Error::Denied(Rights::LOCAL_WRITE));
    end.offer(&region);
    peer.finish();
}

fn truncated_file(test: &Test) {
    let (peer, mut end) = test.pair(|_, end| {
        let (region, lost) = (end.take(), MIB as u64);
        for len in [8, MIB] {
            refused!(end.read(&region, lost, len), Error::Fault);
            refused!(end.connection.write(&region, lost, &vec![1; len]), Error::Fault);
        }
        refused!(end.connection.fetch_add(&region, lost, 1), Error::Fault);
        refused!(end.read(&region, 0, LEN), Error::Fault);
        assert_same(&end.read(&region, 0, 64 * KIB).unwrap(), &pattern(1, 64 * KIB));
    });
    let file = file_of(&pattern(1, LEN));
    let region = end.domain.map_file(&file, Rights::all()).unwrap();
    file.set_len(64 << 10).unwrap();
    refused!(region.to_vec(..), Error::Fault);
    end.offer(&region);
    peer.finish();
}

fn file_truncated_in_mid_transfer(test: &Test) {
    const LARGE: usize = 32 * MIB;
    let mover = test.role(|side| {
        let mut pump = Pump::new(test);
        let (id, region) = (pump.dial(&Options::new()), pump.take());
        for op in [Op::read(vec![0; LARGE], &region, 0), Op::write(vec![0; LARGE], &region, 0)] {
            side.expect("go");
            pump.stop_amid(side, id, [op]);
            refused!(pump.completion().result, Error::Fault);
            side.say("failed");
        }
    });
    let (mut peer, mut pump) = (mover.spawn(), Pump::listening(test, &Options::new()));
    let (id, file) = (pump.accept(), file_of(&vec![1; LARGE]));
    let region = pump.domain.map_file(&file, Rights::all()).unwrap();
    pump.poller.send(id, &region.descriptor().to_bytes()).unwrap();
    for _ in 0..2 {
        file.set_len(LARGE as u64).unwrap();
        peer.say("go");
        peer.until_stopped();
        sleep_ms(if emulated() { 1000 } else { 100 });
        file.set_len(0).unwrap();
        peer.resume();
        peer.expect("failed");
    }
    peer.finish();
}

fn empty(test: &Test) {
    let (peer, mut end) = test.pair(|_, end| {
        for _ in 0..3 {
            let region = end.take();
            assert!(region.descriptor().is_empty());
            end.read(&region, 0, 0).unwrap();
            end.connection.write(&region, 0, &[]).unwrap();
            end.connection.run(Op::read_blocks(vec![], &region, &[])).unwrap().result.unwrap();
            refused!(end.read(&region, 0, 1), Error::Overrun { excess: 1, .. });
            refused!(end.connection.fetch_add(&region, 0, 1), Error::Overrun { excess: 8, .. });
        }
    });
    let [allocated, registered] = both_routes(&end.domain, &[], Rights::all());
    let file = end.domain.map_file(file_of(&[]), Rights::all()).unwrap();
    [&allocated, &registered, &file].into_iter().for_each(|region| end.offer(region));
    peer.finish();
}

fn addressing_modes(test: &Test) {
    const TOP: u64 = u64::MAX - 4096 - 7;
    let modes = [Addressing::Zero, Addressing::Virtual, Addressing::Base(TOP)];
    let (mut peer, mut end) = test.pair(|side, end| {
        for _ in 0..2 * modes.len() {
            let (region, base): (_, u64) = (end.take(), side.hear().parse().unwrap());
            assert_eq!(region.descriptor().base(), base);
            end.connection.write(&region, base + 4091, b"hello").unwrap();
            end.connection.fetch_add(&region, base + 8, 3).unwrap();
            refused!(end.read(&region, base + 4091, 6), Error::Overrun { excess: 1, .. });
            if base > 0 {
                refused!(end.read(&region, base - 1, 2), Error::Underrun { .. });
            }
            side.say("done");
        }
    });
    for mode in modes {
        let builder = end.domain.region(Rights::all()).addressing(mode);
        for region in [builder.clone().allocate(4096), builder.register(vec![0; 4096])] {
            let region = region.unwrap();
            end.offer(&region);
            peer.say(match mode {
                Addressing::Virtual => region.as_ptr().addr() as u64,
                Addressing::Base(base) => base,
                _ => 0,
            });
            peer.expect("done");
            assert_eq!(region.to_vec(4091..).unwrap(), b"hello");
            assert_eq!(region.to_vec(8..16).unwrap(), 3u64.to_ne_bytes());
        }
    }
    let wrapping = end.domain.region(Rights::all()).addressing(Addressing::Base(TOP));
    refused!(wrapping.allocate(8192), Error::Invalid(_));
    peer.finish();
}

fn published(test: &Test) {
    let writer = test.role(|_| {
        let mut remote = Domain::new().unwrap().open(DIAL, PATIENCE).unwrap();
        test.check_lane(remote.info());
        remote.write_at(0, b"hello").unwrap();
        refused!(remote.write_at(u64::MAX, b"hello"), Error::Overrun { .. });
        remote.notify(5).unwrap();
    });
    let domain = Domain::new().unwrap();
    let builder = domain.region(Rights::REMOTE_WRITE).addressing(Addressing::Virtual);
    let region = builder.allocate(4096).unwrap();
    let mut inbox = domain.publish(here(), &region).unwrap();
    // The writers have come and gone before the owner first looks.
    (0..3).for_each(|_| writer.spawn().finish());
    (0..3).for_each(|_| assert_eq!(inbox.wait().unwrap().value, 5));
    assert_eq!(region.to_vec(..5).unwrap(), b"hello");
}

fn read_only_mappings_are_enforced_by_the_kernel(test: &Test) {
    let (peer, mut end) = test.pair(|_, end| {
        for _ in 0..2 {
            let region = end.take();
            let (start, both) =
                (region.as_ptr().unwrap(), MprotectFlags::READ | MprotectFlags::WRITE);
            // SAFETY: the import keeps the page mapped, and it would stay readable.
            assert!(unsafe { mprotect(start.cast(), 4096, both) }.is_err());
        }
    });
    if !end.maps() {
        skip("the lane maps nothing");
    }
    let memory = end.domain.allocate(4096, Rights::REMOTE_READ | Rights::LOCAL_WRITE).unwrap();
    let file = end.domain.map_file(file_of(&[1; 4096]), Rights::REMOTE_READ).unwrap();
    end.offer(&memory);
    end.offer(&file);
    peer.finish();
}

fn reexport_reaches_a_third_process(test: &Test) {
    let third = test.role(|side| {
        let mut remote = Domain::new().unwrap().open("far:///onward", PATIENCE).unwrap();
        test.check_lane(remote.info());
        remote.write_at(0, &pattern(3, LEN)).unwrap();
        side.say("written");
        side.expect("revoked");
        if !remote.info().capabilities.direct_transfers || test.lane() == "shm" {
            refused!(remote.write_at(0, b"lost"), Error::Revoked);
        }
    });
    // Only a mapping can be passed on, so the first hop is shm whatever the second is.
    let bridge = test.role(|side| {
        let domain = Domain::new().unwrap();
        let mut remote = domain.open("far:///first?lane=shm", PATIENCE).unwrap();
        let import = remote.parts().1;
        refused!(domain.region(Rights::all()).reexport(import), Error::Denied(_));
        let region = domain.region(Rights::REMOTE_WRITE).reexport(import).unwrap();
        let _onward = domain.publish("far:///onward?listen=127.0.0.1:0", &region).unwrap();
        side.linger();
    });
    let domain = Domain::new().unwrap();
    let region = domain.allocate(LEN, Rights::REMOTE_WRITE).unwrap();
    let _first = domain.publish("far:///first?lane=shm", &region).unwrap();
    let bridge = bridge.spawn();
    let mut third = third.spawn();
    third.expect("written");
    assert_same(&contents(&region), &pattern(3, LEN));
    region.revoke();
    third.say("revoked");
    third.finish();
    bridge.finish();
}

fn a_relay_takes_no_part_where_the_lane_allows(test: &Test) {
    let relay = test.role(|side| {
        let (domain, options) = (Domain::new().unwrap(), Options::new().relay(true));
        let mut first = domain.connect_with("far:///first?lane=shm", &options).unwrap();
        let import = first.import(&Descriptor::from_bytes(&first.info().greeting).unwrap());
        let mut onward = domain.connect_with(DIAL, &options).unwrap();
        let regions = [Rights::REMOTE_READ | Rights::REMOTE_WRITE, Rights::REMOTE_READ]
            .map(|rights| domain.region(rights).reexport(import.as_ref().unwrap()).unwrap());
        regions.iter().for_each(|it| onward.send(&it.descriptor().to_bytes()).unwrap());
        side.linger();
    });
    let owner = Domain::new().unwrap();
    let region = owner.allocate(LEN, Rights::REMOTE_READ | Rights::REMOTE_WRITE).unwrap();
    let _first = owner.publish("far:///first?lane=shm", &region).unwrap();
    let (relay, domain) = (relay.spawn(), Domain::new().unwrap());
    let mut end = End { connection: test.accept(&mut domain.listen(here()).unwrap()), domain };
    let (writable, read_only) = (end.take(), end.take());
    assert_eq!(writable.as_ptr().is_some(), end.maps());
    assert!(read_only.as_ptr().is_none(), "the file would let it write");
    for len in [1, 8, 4096, LEN] {
        end.connection.write(&writable, 0, &pattern(len as u64, len)).unwrap();
        assert_same(&region.to_vec(..len).unwrap(), &pattern(len as u64, len));
        assert_same(&end.read(&read_only, 0, len).unwrap(), &pattern(len as u64, len));
    }
    relay.finish();
}
