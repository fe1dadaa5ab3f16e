//! How well the controller spends few slots on many locks, and how soon it follows a change.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use farlane::lock::{Client, Guard, Pending, Request};
use fastrand::Rng;

use super::node::Node;

pub const SLOTS: usize = 4096;
const LOCKS: usize = 1_000_000;
const EXPONENT: f64 = 0.99;

/// The acquires in a datagram, beside the releases of those before.
const GROUP: usize = 16;

/// The groups in flight, so that the client need not wait for the server.
const GROUPS: usize = 4;

/// The last lock that deserves a slot is asked for only a few times a second.
const SETTLING: Duration = Duration::from_secs(2);

/// The switch has recovered once its share over a window is within so many points of the best.
const WINDOW: Duration = Duration::from_millis(100);
const NEAR: f64 = 5.0;
const PATIENCE: Duration = Duration::from_secs(4);

/// In percent: the switch's share, the best placement's, a random one's, and the first's distance
/// from the second. Then the seconds that it takes to recover.
pub fn measure(node: &Node, time: Duration) -> Result<[f64; 5]> {
    let mut load = Load::new(node.connect()?);
    load.play(SETTLING)?;
    let ([best, random], share) = node.share_during(|| load.play(time))?;

    load.first_id += LOCKS as u64;
    let moved_at = Instant::now();
    while moved_at.elapsed() < PATIENCE {
        let ([best, _], share) = node.share_during(|| load.play(WINDOW))?;
        if best - share <= NEAR {
            break;
        }
    }
    Ok([share, best, random, best - share, moved_at.elapsed().min(PATIENCE).as_secs_f64()])
}

struct Load {
    client: Client,
    random: Rng,
    /// By rank: the weight of that lock and all the more popular ones.
    weights: Vec<f64>,
    /// By rank: whether the random placement has it.
    is_picked: Vec<bool>,
    /// The most popular lock's. The others follow by rank.
    first_id: u64,
    asked: VecDeque<Pending>,
    held: Vec<Guard>,
}

impl Load {
    fn new(client: Client) -> Self {
        let (mut random, mut sum) = (Rng::with_seed(7460), 0.0);
        let weights = Vec::from_iter((1..=LOCKS).map(|rank| {
            sum += (rank as f64).powf(-EXPONENT);
            sum
        }));
        let mut is_picked = Vec::from_iter((0..LOCKS).map(|rank| rank < SLOTS));
        random.shuffle(&mut is_picked);
        Self {
            client,
            random,
            weights,
            is_picked,
            first_id: 0,
            asked: VecDeque::new(),
            held: Vec::new(),
        }
    }

    fn draw(random: &mut Rng, weights: &[f64]) -> usize {
        let point = random.f64() * weights[LOCKS - 1];
        weights.partition_point(|&sum| sum < point)
    }

    /// The percentages of its requests that the best placement and the random one would have had.
    fn play(&mut self, time: Duration) -> Result<[f64; 2]> {
        let (start, mut all, mut hits) = (Instant::now(), 0, [0u32; 2]);
        while all == 0 || start.elapsed() < time {
            let batch = self.client.batch();
            self.held.clear();
            self.asked.extend((0..GROUP).map(|_| {
                let rank = Self::draw(&mut self.random, &self.weights);
                hits[0] += u32::from(rank < SLOTS);
                hits[1] += u32::from(self.is_picked[rank]);
                // Shared, since a group may name a lock twice.
                self.client.request(Request::shared(self.first_id + rank as u64))
            }));
            drop(batch);
            let due = self.asked.len().saturating_sub(GROUP * (GROUPS - 1));
            for pending in self.asked.drain(..due) {
                self.held.push(pending.wait()?);
            }
            all += GROUP;
        }
        Ok(hits.map(|hits| 100.0 * f64::from(hits) / all as f64))
    }
}
