//! Stops a writer at every write and sync, and cuts the power there in many ways.

use fastrand::Rng;

use super::*;
use crate::Kind;
use crate::disk::failing::Failing;
use crate::format::{FIRST_SIZE, GRAIN};

fn empty() -> Vec<u8> {
    let mut disk = Failing::new(Vec::new());
    let commit = Commit { generation: 1, size: FIRST_SIZE, digest: 0 };
    format(&mut &mut disk, Identity::new(Kind::Typed, 0x8000, 0, [7; 16]), commit, &[]).unwrap();
    disk.bytes
}

/// The journal, and the image as of its latest commit.
fn open(disk: &mut Failing) -> Result<(Journal<&mut Failing>, Vec<u8>)> {
    let (mut journal, mut memory) = (Journal::open(disk)?, Vec::new());
    journal.recover(|journal| {
        memory = journal.disk.bytes[..journal.latest.size as usize].to_vec();
        memory[..IMAGE as usize].fill(0);
        journal.overlay(&mut memory)
    })?;
    Ok((journal, memory))
}

fn pages(memory: &[u8]) -> impl Iterator<Item = u64> + use<> {
    (IMAGE..memory.len() as u64).step_by(PAGE as usize)
}

/// A writer's life: small and large commits, growth, and readers that hold the image back.
/// `allowed` gets the images that the file may hold, when a step fails or all are done.
fn live(disk: &mut Failing, seed: u64, commits: usize, allowed: &mut Vec<Vec<u8>>) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let (mut journal, mut memory) = open(disk)?;
    if !journal.is_applied() && random.bool() {
        journal.apply(&memory)?;
    }
    for _ in 0..commits {
        if random.u8(..3) == 0 {
            memory.resize(memory.len() + GRAIN as usize * [1, 3, 20][random.usize(..3)], 0);
            journal.reserve(memory.len() as u64)?;
        }
        for _ in 0..[1, 3, 40, 900][random.usize(..4)] {
            let at = random.usize(IMAGE as usize..memory.len() - 600);
            memory[at..at + 600].fill(random.u8(1..));
        }
        allowed.push(memory.clone());
        let changes = journal.compare(&memory, pages(&memory))?;
        journal.commit(&memory, &changes)?;
        *allowed = vec![memory.clone()];
        if random.bool() {
            journal.apply(&memory)?;
        }
    }
    journal.tidy()
}

#[track_caller]
fn expect(bytes: Vec<u8>, allowed: &[Vec<u8>], place: impl std::fmt::Debug) {
    let mut disk = Failing::new(bytes);
    let (journal, memory) = open(&mut disk).unwrap_or_else(|error| panic!("{place:?}: {error}"));
    assert!(allowed.contains(&memory), "{place:?} leaves the pool between commits");
    let hashes = pages(&memory).map(|offset| hash_page(offset, page(&memory, offset)));
    assert_eq!(hashes.fold(0, u64::wrapping_add), journal.latest.digest, "{place:?}");
}

#[test]
fn a_crash_at_any_step_leaves_one_commit_or_the_next() {
    let is_full = std::env::var("FARLANE_TEST_FULL").is_ok_and(|it| it == "1");
    for seed in 0..if is_full { 40 } else { 2 } {
        let mut random = Rng::with_seed(seed);
        for steps in 0.. {
            let mut disk = Failing::new(empty());
            let mut allowed = vec![vec![0; FIRST_SIZE as usize]];
            disk.steps_left.set(steps);
            let is_done = live(&mut disk, seed, 5, &mut allowed).is_ok();
            expect(disk.bytes.clone(), &allowed, (seed, steps, "kill"));
            for cut in 0..3 {
                expect(disk.moment().after_a_power_cut(&mut random), &allowed, (seed, steps, cut));
            }

            // The next writer finds what was in the cache, and the power fails under it.
            disk.steps_left.set(random.usize(..24));
            let _ = live(&mut disk, random.u64(..), 2, &mut allowed);
            expect(disk.moment().after_a_power_cut(&mut random), &allowed, (seed, steps, "again"));
            if is_done {
                break;
            }
        }
    }
}

#[test]
fn a_log_that_readers_hold_stays_in_proportion() {
    let mut disk = Failing::new(empty());
    let (mut journal, mut memory) = open(&mut disk).unwrap();
    for count in 0..2000u32 {
        memory[(IMAGE + u64::from(count % 40) * PAGE) as usize..][..4]
            .copy_from_slice(count.as_bytes());
        let changes = journal.compare(&memory, pages(&memory)).unwrap();
        journal.commit(&memory, &changes).unwrap();
        assert!(journal.disk.bytes.len() as u64 <= FIRST_SIZE + 4 * LOG);
    }
    assert!(disk.bytes[IMAGE as usize..FIRST_SIZE as usize].iter().all(|&byte| byte == 0));
    expect(disk.bytes, &[memory], "the end");
}

#[test]
fn a_full_disk_refuses_a_commit_and_takes_a_smaller_one() {
    let mut disk = Failing::new(empty());
    disk.capacity = 4 * LOG;
    let (mut journal, mut memory) = open(&mut disk).unwrap();
    let mut commit = |memory: &[u8]| {
        journal.commit(memory, &journal.compare(memory, pages(memory))?)?;
        journal.apply(memory)
    };
    memory.resize(3 * LOG as usize, 1);
    commit(&memory).unwrap();
    let mut larger = memory.clone();
    larger[IMAGE as usize..].fill(2);
    assert!(matches!(commit(&larger), Err(Error::Full(_))));
    memory[IMAGE as usize] = 3;
    commit(&memory).unwrap();
    expect(disk.bytes, &[memory], "the end");
}
