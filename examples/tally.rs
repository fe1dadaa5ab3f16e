//! Adds one to a number on a volume, safely against any crash or pause. Run many at once.
//!
//! ```sh
//! farlane serve &
//! farlane volume create tally --size 4k && farlane volume fence tally --lock tally
//! cargo run --example tally
//! ```

use farlane::lock::{self, Client, Request};
use farlane::store::{Options, Volume};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let client = Client::connect("far:///", &lock::Options::new())?;
    let guard = client.acquire(Request::exclusive("tally"))?;

    // If this process stalls past its lease and another takes over, the write below is refused.
    let mut volume = Volume::open("far:///tally", &Options::new().token(guard.token()))?;
    let mut sector = [0; 512];
    volume.read_at(0, &mut sector)?;
    let tally = u64::from_le_bytes(sector[..8].try_into()?) + 1;
    sector[..8].copy_from_slice(&tally.to_le_bytes());
    volume.write_through_at(0, &sector)?;

    println!("{tally}, under token {}", guard.token());
    Ok(())
}
