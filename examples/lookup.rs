//! Looks up keys in another process's map by one-sided reads, in which that process has no part.
//!
//! ```sh
//! cargo run --example lookup -- offer squares.pool far:///squares &
//! cargo run --example lookup -- find far:///squares 12 999
//! ```

use std::time::Duration;

use farlane::Domain;
use farlane::pool::{Map, Offer, Options, Pool, RemotePool, Source};

type Squares = Map<u64, u64>;
type Result = std::result::Result<(), Box<dyn std::error::Error>>;

fn main() -> Result {
    let words: Vec<_> = std::env::args().skip(1).collect();
    match words.as_slice() {
        [verb, path, address] if verb == "offer" => offer(path, address),
        [verb, address, keys @ ..] if verb == "find" => find(address, keys),
        _ => Err("usage: lookup offer POOL ADDRESS | lookup find ADDRESS KEY...".into()),
    }
}

/// Commits a thousand more squares each second, from where the last run stopped.
fn offer(path: &str, address: &str) -> Result {
    let mut pool = Pool::open(path, &Options::new().create(true))?;
    let squares: Squares = pool.root_or_insert("squares", 1, Map::new)?;
    let _offer = Offer::new(&Domain::new()?, path, address)?;
    loop {
        let first = squares.len(&pool)?;
        for number in first..first + 1000 {
            squares.insert(&mut pool, &number, number * number)?;
        }
        pool.commit()?;
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn find(address: &str, keys: &[String]) -> Result {
    let mut remote = RemotePool::open(&Domain::new()?, address, Duration::from_secs(10))?;
    for key in keys {
        let key = key.parse()?;
        let square = remote.lookup(|view| match view.root::<Squares>("squares", 1)? {
            Some(squares) => squares.get(view, &key),
            None => Ok(None),
        })?;
        println!("{key}: {square:?}, over {}", remote.lane());
    }
    Ok(())
}
