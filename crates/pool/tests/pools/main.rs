//! Pools as a Rust program uses them. Those of C and C++ are judged in `bindings/pool/tests`.

mod collections;
mod files;
mod remote;
mod sharing;

use std::path::PathBuf;

use farlane_pool::{Map, Options, Pool, Source, Text};

type Words = Map<Text, u64>;

/// Where a pool is.
struct Place {
    path: PathBuf,
    _directory: tempfile::TempDir,
}

impl Place {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { path: directory.path().join("test.pool"), _directory: directory }
    }

    fn writer(&self) -> Pool {
        Pool::open(&self.path, &Options::new().create(true)).unwrap()
    }

    fn reader(&self) -> Pool {
        Pool::open(&self.path, &Options::new().read_only(true)).unwrap()
    }
}

/// Commits a map of so many words, which all have that count as their value.
fn commit_words(pool: &mut Pool, count: u64) {
    let words: Words = pool.root_or_insert("words", 1, Map::new).unwrap();
    for number in 0..count {
        words.insert(pool, &format!("word {number}"), count).unwrap();
    }
    pool.commit().unwrap();
}

/// That count, if the map is whole.
fn count_words(source: &impl Source) -> farlane_pool::Result<Option<u64>> {
    let Some(words) = source.root::<Words>("words", 1)? else { return Ok(None) };
    let values = words.iter(source)?.map(|entry| Ok(entry?.1));
    let values = values.collect::<farlane_pool::Result<Vec<_>>>()?;
    let count = values.len() as u64;
    Ok(values.iter().all(|&value| value == count).then_some(count))
}
