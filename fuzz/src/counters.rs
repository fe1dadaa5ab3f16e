//! The table of counters that `farlane stat` reads from another process.

use std::fs::File;
use std::io::Write;

use farlane_fabric::counters::records;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::Target;
use crate::wire::words;

const ROW: usize = 640;

/// The input is the file.
pub struct Table;

/// A row that is timed.
fn row(id: u64, kind: u64, is_total: bool, parent: u64) -> Vec<u8> {
    let numbers = [&[id][..], &[7; 32], &[kind | u64::from(is_total) << 32, parent, 1]].concat();
    let texts = format!("{:\0<16}{:\0<104}{:\0<224}", "shm", "a peer", "a seed");
    [words(&numbers), texts.into(), words(&[id])].concat()
}

impl Target for Table {
    fn seeds(&self) -> Vec<Vec<u8>> {
        let mut heading = words(&[2, 3, 3]);
        heading.resize(ROW, 0);
        let rows = [row(1, 0, true, 0), row(2, 0, false, 1), row(3, 2, false, 0)].concat();
        vec![[heading, rows, words(&[1; 3 * 128])].concat()]
    }

    fn run(&mut self, input: &[u8]) -> bool {
        let mut file = File::from(memfd_create("farlane-counters", MemfdFlags::CLOEXEC).unwrap());
        file.write_all(input).unwrap();
        let records = records(std::process::id()).unwrap_or_default();
        for record in &records {
            let texts = [&record.name, &record.lane, &record.peer];
            assert!(!texts.iter().any(|text| text.contains(char::is_control)), "{record:?}");
            assert_eq!(record.latency.quantile(0.99).is_some(), record.latency.count() > 0);
        }
        records.iter().any(|record| record.name == "a seed")
    }
}
