//! One writer, and many readers.

use std::thread;

use farlane_pool::{Error, Options, Pool, Source, check, snapshot};

use crate::{Place, commit_words, count_words};

#[test]
fn a_second_writer_is_refused_or_waits() {
    let place = Place::new();
    let mut first = place.writer();
    assert!(matches!(Pool::open(&place.path, &Options::new()), Err(Error::Busy)));
    thread::scope(|scope| {
        let second = scope.spawn(|| Pool::open(&place.path, &Options::new().wait(true)).unwrap());
        commit_words(&mut first, 5);
        drop(first);
        assert_eq!(count_words(&second.join().unwrap()).unwrap(), Some(5));
    });
}

#[test]
fn a_writer_that_stops_keeps_what_it_saw_and_lets_another_in() {
    let place = Place::new();
    let mut first = place.writer();
    commit_words(&mut first, 2000);
    first.set_root("uncommitted", 1, 7u8).unwrap();
    first.stop_writing().unwrap();
    assert!(matches!(first.commit(), Err(Error::ReadOnly)));

    let mut second = place.writer();
    assert_eq!(second.root::<u8>("uncommitted", 1).unwrap(), None);
    commit_words(&mut second, 40_000);
    drop(second);
    assert_eq!(count_words(&first).unwrap(), Some(2000));
    assert_eq!(first.root::<u8>("uncommitted", 1).unwrap(), Some(7));
}

#[test]
fn a_reader_keeps_its_commit_until_it_refreshes() {
    let place = Place::new();
    let mut readers = Vec::new();
    for count in [10, 5_000, 6_000, 40_000] {
        // Each writer finds a log that readers keep it from emptying.
        let mut writer = place.writer();
        commit_words(&mut writer, count);
        writer.set_root("uncommitted", 1, 0u8).unwrap();
        readers.push((place.reader(), count));
        readers.iter().for_each(|(it, count)| assert_eq!(count_words(it).unwrap(), Some(*count)));
    }
    for (reader, _) in &mut readers {
        assert!(matches!(reader.commit(), Err(Error::ReadOnly)));
        reader.refresh().unwrap();
        assert_eq!(count_words(reader).unwrap(), Some(40_000));
    }
    assert_eq!(farlane_pool::info(&place.path).unwrap().roots.len(), 1);
    check(&place.path).unwrap();
}

#[test]
fn a_snapshot_is_the_latest_commit_and_replaces_nothing() {
    let (place, copy) = (Place::new(), Place::new());
    let (mut writer, _holds_the_log) = (place.writer(), place.reader());
    commit_words(&mut writer, 3000);
    snapshot(&place.path, &copy.path).unwrap();
    commit_words(&mut writer, 3001);
    snapshot(&place.path, &copy.path).unwrap_err();
    assert_eq!(count_words(&copy.writer()).unwrap(), Some(3000));
}
