//! A disk in memory that remembers what was done to it, and so what a power cut could leave.

use std::io;

use super::Disk;

const SECTOR: usize = 512;

#[derive(Clone)]
enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

/// What is certain to survive a power cut, and what may.
#[derive(Clone, Default)]
pub struct Moment {
    durable: Vec<u8>,
    unsynced: Vec<Change>,
}

impl Moment {
    /// Each sector of each unsynced write is kept, lost, or torn inside.
    pub fn after_a_power_cut(&self, random: &mut fastrand::Rng) -> Vec<u8> {
        let (mut bytes, luck) = (self.durable.clone(), [0.0, 0.5, 0.97, 1.0][random.usize(..4)]);
        for change in &self.unsynced {
            match change {
                Change::Resize(len) if random.bool() => bytes.resize(*len, 0),
                Change::Write(at, written) if random.u8(..4) > 0 => {
                    for (at, sector) in (*at..).step_by(SECTOR).zip(written.chunks(SECTOR)) {
                        let torn = random.usize(..sector.len()) * usize::from(random.bool());
                        let kept = if random.f64() < luck { sector.len() } else { torn };
                        if let Some(place) = bytes.get_mut(at..at + kept) {
                            place.copy_from_slice(&sector[..kept]);
                        }
                    }
                }
                _ => {}
            }
        }
        bytes
    }
}

pub struct Failing {
    /// What the kernel's cache has.
    pub bytes: Vec<u8>,
    now: std::cell::RefCell<Moment>,
    /// Steps that work, before all fail as if the process had been killed.
    pub steps_left: std::cell::Cell<usize>,
    pub capacity: u64,
}

impl Failing {
    pub fn new(bytes: Vec<u8>) -> Self {
        let now = Moment { durable: bytes.clone(), unsynced: Vec::new() }.into();
        Self { bytes, now, steps_left: usize::MAX.into(), capacity: u64::MAX }
    }

    pub fn moment(&self) -> Moment {
        self.now.borrow().clone()
    }

    fn step(&self) -> io::Result<()> {
        let left = self.steps_left.get().checked_sub(1).ok_or(io::ErrorKind::BrokenPipe)?;
        self.steps_left.set(left);
        Ok(())
    }
}

impl Disk for &mut Failing {
    fn len(&self) -> io::Result<u64> {
        Ok(self.bytes.len() as u64)
    }

    fn read(&self, at: u64, bytes: &mut [u8]) -> io::Result<()> {
        let source = self.bytes.get(at as usize..at as usize + bytes.len());
        bytes.copy_from_slice(source.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write(&mut self, at: u64, bytes: &[u8]) -> io::Result<()> {
        self.step()?;
        self.bytes[at as usize..][..bytes.len()].copy_from_slice(bytes);
        self.now.get_mut().unsynced.push(Change::Write(at as usize, bytes.to_vec()));
        Ok(())
    }

    fn write_durably(&mut self, at: u64, bytes: &[u8]) -> io::Result<()> {
        self.write(at, bytes)?;
        self.step()?;
        let (now, range) = (self.now.get_mut(), at as usize..at as usize + bytes.len());
        now.durable[range.clone()].copy_from_slice(bytes);
        // Nothing older can land on these bytes now.
        for change in &mut now.unsynced {
            if let Change::Write(start, older) = change {
                let shared = range.start.max(*start)..range.end.min(*start + older.len());
                shared.for_each(|at| older[at - *start] = bytes[at - range.start]);
            }
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.step()?;
        self.now.replace(Moment { durable: self.bytes.clone(), unsynced: Vec::new() });
        Ok(())
    }

    fn resize(&mut self, len: u64) -> io::Result<()> {
        self.step()?;
        if len > self.capacity.max(self.bytes.len() as u64) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.bytes.resize(len as usize, 0);
        self.now.get_mut().unsynced.push(Change::Resize(len as usize));
        Ok(())
    }
}
