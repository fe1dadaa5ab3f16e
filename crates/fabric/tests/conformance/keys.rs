//! What a key allows, and that whatever it does not allow changes nothing.

use farlane_fabric::{Block, Descriptor, Domain, Error, Op, Rights, limits};

use crate::harness::*;

cases![
    each_right_stands_alone,
    local_keys_are_checked,
    bad_ranges_change_nothing,
    one_bad_block_refuses_all,
    windows_are_narrower,
    an_alias_has_its_own_rights_and_life,
    keys_keep_to_their_domain,
    forged_descriptors_gain_nothing,
    a_descriptor_from_before_a_restart_is_stale,
];

fn each_right_stands_alone(test: &Test) {
    let (peer, mut end) = test.pair(|_, end| {
        for granted in Rights::all().iter().flat_map(|right| [right; 2]) {
            let region = end.take();
            for (needed, result) in [
                (Rights::REMOTE_READ, end.read(&region, 0, 8).map(drop)),
                (Rights::REMOTE_WRITE, end.connection.write(&region, 0, &[1; 8])),
                (Rights::REMOTE_ATOMIC, end.connection.fetch_add(&region, 8, 2).map(drop)),
                (Rights::REMOTE_ATOMIC, end.connection.compare_swap(&region, 8, 2, 3).map(drop)),
            ] {
                assert_eq!(
                    result,
                    if needed == granted { Ok(()) } else { Err(Error::Denied(needed)) }
                );
            }
        }
    });
    let regions: Vec<_> =
        Rights::all().iter().flat_map(|right| both_routes(&end.domain, &[0; 16], right)).collect();
    regions.iter().for_each(|region| end.offer(region));
    peer.finish();
    for region in regions {
        let words = match region.descriptor().rights() {
            Rights::REMOTE_WRITE => [[1; 8], [0; 8]],
            Rights::REMOTE_ATOMIC => [[0; 8], 3u64.to_ne_bytes()],
            _ => [[0; 8]; 2],
        };
        assert_eq!(contents(&region), words.concat());
    }
}

/// Has a peer try things on a region of each route, which must come to no harm.
fn harmless(test: &Test, attempt: impl Fn(&mut End, &farlane_fabric::Import)) {
    let bytes = pattern(1, 64 * KIB);
    let (peer, mut end) = test.pair(|_, end| {
        for _ in 0..2 {
            let region = end.take();
            attempt(end, &region);
            assert_same(&end.read(&region, 0, bytes.len()).unwrap(), &bytes);
        }
    });
    let regions = both_routes(&end.domain, &bytes, Rights::all());
    regions.iter().for_each(|region| end.offer(region));
    peer.finish();
    regions.iter().for_each(|region| assert_same(&contents(region), &bytes));
}

fn local_keys_are_checked(test: &Test) {
    harmless(test, |End { domain, connection }, region| {
        let local = domain.allocate(64, Rights::empty()).unwrap();
        let key = local.local_key().clone();
        refused!(connection.run(Op::read(&key, region, 0)), Error::Denied(Rights::LOCAL_WRITE));
        let beyond = Op::write(key.slice(32..96), region, 0);
        refused!(connection.run(beyond), Error::Overrun { excess: 32, .. });
        assert_eq!(contents(&local), [0; 64]);
        local.revoke();
        refused!(connection.run(Op::write(&key, region, 0)), Error::Revoked);

        let foreign = Domain::new().unwrap().allocate(64, Rights::all()).unwrap();
        refused!(connection.run(Op::write(foreign.local_key(), region, 0)), Error::WrongDomain);
        refused!(connection.run(Op::send(foreign.local_key())), Error::WrongDomain);
        let joined = foreign.local_key().in_domain(domain);
        connection.run(Op::read(&joined, region, 0)).unwrap().result.unwrap();
        assert_eq!(contents(&foreign), pattern(1, 64));
    });
}

fn bad_ranges_change_nothing(test: &Test) {
    harmless(test, |End { connection, .. }, region| {
        let len = region.descriptor().len();
        for address in [len - 63, len, 1 << 32, 1 << 63, u64::MAX - 63, u64::MAX - 7, u64::MAX] {
            refused!(connection.write(region, address, &[0; 64]), Error::Overrun { .. });
            refused!(connection.read(region, address, &mut [0; 64]), Error::Overrun { .. });
        }
        refused!(connection.fetch_add(region, u64::MAX - 7, 1), Error::Overrun { .. });
        for address in 1..8 {
            refused!(connection.fetch_add(region, address, 1), Error::Misaligned(_));
            refused!(connection.compare_swap(region, address, 0, 1), Error::Misaligned(_));
        }
        let long = [0; limits::MAX_INLINE + 1];
        refused!(connection.run(Op::write_inline(&long, region, 0)), Error::TooLarge { .. });
    });
}

fn one_bad_block_refuses_all(test: &Test) {
    harmless(test, |End { connection, .. }, region| {
        for bad in [
            Block { local: 0, remote: region.descriptor().len() - 1, len: 2 },
            Block { local: 0, remote: u64::MAX, len: 2 },
            Block { local: 7999, remote: 0, len: 2 },
            Block { local: usize::MAX, remote: 0, len: 2 },
            Block { local: 1, remote: 1, len: usize::MAX },
        ] {
            let good = |index: usize| Block { local: index * 8, remote: index as u64 * 16, len: 8 };
            let mut blocks: Vec<_> = (0..1000).map(good).collect();
            blocks[900] = bad;
            let buffer = || vec![9; 8000];
            for op in [
                Op::write_blocks(buffer(), region, &blocks),
                Op::read_blocks(buffer(), region, &blocks),
            ] {
                let rejected = connection.run(op).unwrap_err();
                assert!(matches!(rejected.error, Error::Overrun { .. }), "{rejected}");
                assert_same(&rejected.buffer.unwrap(), &buffer());
            }
        }
    });
}

fn windows_are_narrower(test: &Test) {
    let (peer, mut end) = test.pair(|_, end| {
        let window = end.take();
        assert!(window.as_ptr().is_none(), "a mapping could not be taken back");
        end.connection.write(&window, 100, &[1; 100]).unwrap();
        refused!(end.connection.write(&window, 99, &[2; 2]), Error::Underrun { base: 100, .. });
        refused!(end.connection.write(&window, 199, &[2; 2]), Error::Overrun { excess: 1, .. });
        refused!(end.read(&window, 100, 1), Error::Denied(Rights::REMOTE_READ));
    });
    let region = end.domain.allocate(300, Rights::REMOTE_READ | Rights::REMOTE_WRITE).unwrap();
    refused!(region.window(.., Rights::REMOTE_ATOMIC), Error::Denied(Rights::REMOTE_ATOMIC));
    refused!(region.window(200..301, Rights::REMOTE_READ), Error::Overrun { excess: 1, .. });
    let window = region.window(100..200, Rights::REMOTE_WRITE).unwrap();
    end.offer(&window);
    peer.finish();
    assert_eq!(contents(&region), [[0; 100], [1; 100], [0; 100]].concat());
}

fn an_alias_has_its_own_rights_and_life(test: &Test) {
    let (peer, mut end) = test.pair(|_, end| {
        let (alias, revoked) = (end.take(), end.descriptor());
        assert_eq!(end.read(&alias, 0, 6).unwrap(), b"shared");
        refused!(end.connection.write(&alias, 0, b"no"), Error::Denied(Rights::REMOTE_WRITE));
        refused!(end.connection.import(&revoked), Error::Revoked);
    });
    let rights = Rights::REMOTE_READ | Rights::REMOTE_WRITE;
    let [region, _] = both_routes(&Domain::new().unwrap(), b"shared", rights);
    refused!(region.alias(&end.domain, Rights::all()), Error::Denied(_));
    let alias = region.alias(&end.domain, Rights::REMOTE_READ).unwrap();
    let revoked = Descriptor::from(&region.alias(&end.domain, rights).unwrap());
    region.revoke();
    end.offer(&alias);
    end.offer(revoked);
    peer.finish();
}

fn keys_keep_to_their_domain(test: &Test) {
    let (peer, mut end) = test.pair(|_, end| {
        let foreign = end.descriptor();
        refused!(end.connection.import(&foreign), Error::WrongDomain);
        let window = end.take();
        end.connection.write(&window, 0, b"joined").unwrap();

        let mut other = test.connect_to("far:///other");
        let region = other.connection.import(&foreign).unwrap();
        assert_eq!(other.read(&region, 0, 6).unwrap(), b"joined");
        refused!(other.connection.import(window.descriptor()), Error::WrongDomain);
        refused!(end.read(&region, 0, 6), Error::Invalid(_));
    });
    let other = Domain::new().unwrap();
    let _listener = other.listen(&here().replace("case", "other")).unwrap();
    let region = other.allocate(64, Rights::all()).unwrap();
    let window = region.window_in(&end.domain, .., Rights::REMOTE_WRITE).unwrap();
    refused!(end.domain.publish("far:///no?listen=127.0.0.1:0", &region), Error::WrongDomain);
    end.offer(&region);
    end.offer(&window);
    peer.finish();
}

fn forged_descriptors_gain_nothing(test: &Test) {
    let (peer, mut end) = test.pair(|_, end| {
        for _ in 0..2 {
            let real = end.descriptor();
            let forge = |offset: usize, patch: &[u8]| {
                let mut bytes = real.to_bytes();
                bytes[offset..][..patch.len()].copy_from_slice(patch);
                Descriptor::from_bytes(&bytes).unwrap()
            };
            let (longer, mightier) = (forge(16, &8192u64.to_le_bytes()), forge(2, &[15]));
            assert_eq!((longer.len(), mightier.rights()), (8192, Rights::all()));
            for forged in [longer, mightier] {
                let region = end.connection.import(&forged).unwrap();
                assert_eq!(*region.descriptor(), real);
                refused!(end.read(&region, 64, 1), Error::Overrun { .. });
                refused!(end.connection.write(&region, 0, b"x"), Error::Denied(_));
            }
            refused!(end.connection.import(&forge(24, &pattern(1, 16))), Error::Revoked);
        }
    });
    let regions = both_routes(&end.domain, &[5; 64], Rights::REMOTE_READ);
    regions.iter().for_each(|region| end.offer(region));
    peer.finish();
    regions.iter().for_each(|region| assert_eq!(contents(region), [5; 64]));
}

fn a_descriptor_from_before_a_restart_is_stale(test: &Test) {
    let owner = test.role(|side| {
        let domain = Domain::new().unwrap();
        let region = domain.allocate(64, Rights::all()).unwrap();
        let _listener = domain.listen(here()).unwrap();
        side.say(region.descriptor());
        side.linger();
    });
    let mut first = owner.spawn();
    let old = first.hear().parse().unwrap();
    test.connect().connection.import(&old).unwrap();
    first.kill();

    let (mut second, mut end) = (owner.spawn(), test.connect());
    assert_says(refused!(end.connection.import(&old), Error::Stale), "stale");
    end.connection.import(&second.hear().parse().unwrap()).unwrap();
}
