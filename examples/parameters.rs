//! The shape of ps-lite, MXNet's parameter server: each process receives on one ROUTER, and sends
//! on one DEALER for each process that it talks to.
//!
//! Here every process serves one slice of a vector, and adds its own share to every slice.
//!
//! ```sh
//! cargo run --example parameters      # starts three processes
//! ```

use std::error::Error;
use std::process::Command;

use farlane::mq::{Context, Dealer, Router};

const NODES: usize = 3;
const SLICE: usize = 1 << 16;

fn main() -> Result<(), Box<dyn Error>> {
    if let [_, job, rank] = &std::env::args().collect::<Vec<_>>()[..] {
        let sums = node(job, rank.parse()?)?;
        println!("node {rank} has all {} sums, and each is {}", sums.len(), sums[0]);
        return Ok(());
    }
    let (program, job) = (std::env::current_exe()?, std::process::id().to_string());
    let start = |rank: usize| Command::new(&program).args([&job, &rank.to_string()]).spawn();
    for mut process in (0..NODES).map(start).collect::<Result<Vec<_>, _>>()? {
        assert!(process.wait()?.success());
    }
    Ok(())
}

/// Plays one node, and gives the whole vector. No node waits for another to start.
fn node(job: &str, rank: usize) -> farlane::mq::Result<Vec<f32>> {
    let (context, endpoint) = (Context::new()?, |rank| format!("ipc://@parameters-{job}-{rank}"));
    let mut inbox = Router::new(&context)?;
    inbox.bind(&endpoint(rank))?;
    let mut peers = Vec::new();
    for other in 0..NODES {
        let peer = peers.push_mut(Dealer::new(&context)?);
        peer.configure(|options| options.identity = vec![b'n', rank as u8])?;
        peer.connect(&endpoint(other))?;
        peer.send_parts([b"push", &to_bytes(&[rank as f32 + 1.0; SLICE])[..]])?;
    }

    let (mut own, mut whole) = (vec![0.0; SLICE], vec![0.0; NODES * SLICE]);
    let mut pushes = 0;
    for _ in 0..2 * NODES {
        let [sender, verb, values] = &inbox.recv_parts()?[..] else { panic!("a stray message") };
        let values = values.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
        if verb == "push" {
            own.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
            pushes += 1;
            if pushes == NODES {
                let sums = to_bytes(&own);
                peers.iter_mut().try_for_each(|peer| peer.send_parts([b"sums", &sums[..]]))?;
            }
        } else {
            let slice = &mut whole[usize::from(sender[1]) * SLICE..][..SLICE];
            slice.iter_mut().zip(values).for_each(|(place, value)| *place = value);
        }
    }
    Ok(whole)
}

fn to_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

#[test]
fn every_node_ends_with_every_sum() {
    let start = |rank| std::thread::spawn(move || node(&std::process::id().to_string(), rank));
    for thread in (0..NODES).map(start).collect::<Vec<_>>() {
        assert!(thread.join().unwrap().unwrap() == vec![6.0; NODES * SLICE]);
    }
}
