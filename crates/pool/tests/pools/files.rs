//! Files that are not what they should be, those of earlier releases, and those on DAX.

use std::fs;
use std::os::unix::fs::FileExt;

use farlane_pool::{Error, Options, Pool, check};

use crate::{Place, commit_words, count_words};

fn closed_pool() -> (Place, Vec<u8>) {
    let place = Place::new();
    commit_words(&mut place.writer(), 100);
    let bytes = fs::read(&place.path).unwrap();
    (place, bytes)
}

#[track_caller]
fn refusal(place: &Place, bytes: &[u8]) -> Error {
    fs::write(&place.path, bytes).unwrap();
    let error = Pool::open(&place.path, &Options::new().create(true)).unwrap_err();
    assert!(fs::read(&place.path).unwrap() == bytes, "{error}, and the file was changed");
    error
}

#[test]
fn a_foreign_newer_truncated_or_damaged_file_is_refused_untouched() {
    let (place, bytes) = closed_pool();
    let changed = |places: &[usize]| {
        let mut bytes = bytes.clone();
        places.iter().for_each(|&at| bytes[at] += 1);
        refusal(&place, &bytes)
    };
    assert!(matches!(refusal(&place, b""), Error::Foreign));
    assert!(matches!(refusal(&place, &[b'x'; 1 << 20]), Error::Foreign));
    assert!(matches!(changed(&[16]), Error::Newer(2)));
    for len in [17, 4096, 8192, 70_000, bytes.len() / 2, bytes.len() - 1] {
        assert!(matches!(refusal(&place, &bytes[..len]), Error::Damaged(_)), "{len}");
    }
    for places in [&[20][..], &[40], &[4000], &[4100, 8200], &[(64 << 10) + 21]] {
        assert!(matches!(changed(places), Error::Damaged(_)), "{places:?}");
    }
}

#[test]
fn one_copy_of_the_state_is_enough() {
    for at in [4100, 8200] {
        let (place, _) = closed_pool();
        fs::File::options()
            .write(true)
            .open(&place.path)
            .unwrap()
            .write_all_at(b"bad", at)
            .unwrap();
        commit_words(&mut place.writer(), 101);
        assert_eq!(count_words(&place.reader()).unwrap(), Some(101));
    }
}

#[test]
fn check_finds_any_changed_word_and_using_it_does_not_panic() {
    let ((place, bytes), mut random) = (closed_pool(), fastrand::Rng::with_seed(1));
    let words: Vec<_> =
        (64 << 10..256 << 10).step_by(8).filter(|&at| bytes[at..at + 8] != [0; 8]).collect();
    for _ in 0..400 {
        let (mut bytes, [to, from]) =
            (bytes.clone(), [(); 2].map(|()| words[random.usize(..words.len())]));
        let before = bytes[to..to + 8].to_vec();
        bytes.copy_within(from..from + 8, to);
        if bytes[to..to + 8] == before || random.bool() {
            bytes[to + random.usize(..8)] ^= 0x80;
        }
        fs::write(&place.path, &bytes).unwrap();
        assert!(matches!(check(&place.path), Err(Error::Damaged(_))), "at {to}");
        let _ = Pool::open(&place.path, &Options::new().read_only(true)).and_then(|mut pool| {
            let _ = count_words(&pool);
            let words: crate::Words = pool.root_or_insert("words", 1, farlane_pool::Map::new)?;
            for number in 0..100 {
                let _ = words.insert(&mut pool, &number.to_string(), 0);
                let _ = words.remove(&mut pool, &format!("word {number}"));
            }
            words.free(&mut pool)
        });
    }
}

/// Its last commit is in the log only. Each line is an offset and the bytes there.
#[test]
fn a_pool_of_format_1_opens_whole() {
    let place = Place::new();
    let file = fs::File::create(&place.path).unwrap();
    for (offset, hex) in include_str!("format-1.hex").lines().map(|it| it.split_once(' ').unwrap())
    {
        let bytes =
            (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
        file.write_all_at(&bytes.collect::<Vec<_>>(), u64::from_str_radix(offset, 16).unwrap())
            .unwrap();
    }
    assert_eq!(count_words(&place.reader()).unwrap(), Some(41));
    commit_words(&mut place.writer(), 42);
    assert_eq!(check(&place.path).unwrap().generation, 4);
}

#[test]
#[ignore = "TMPDIR must be on persistent memory, as in scripts/test-dax"]
fn on_dax_it_writes_through_a_synchronous_mapping() {
    let (place, written) = (Place::new(), || {
        let io = fs::read_to_string("/proc/thread-self/io").unwrap();
        io.lines().find(|line| line.starts_with("wchar")).unwrap().to_owned()
    });
    let (mut pool, before) = (place.writer(), written());
    commit_words(&mut pool, 20_000);
    assert_eq!(written(), before, "it wrote by system calls");
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    assert!(maps.lines().any(|line| line.starts_with("VmFlags") && line.contains(" sf")));
    assert_eq!(count_words(&place.reader()).unwrap(), Some(20_000));
}
