//! Feeds farlane's parsers as a hostile peer or a damaged file would. `scripts/fuzz` runs it.
//!
//! Each [`Target`] goes through the public interface, on real sockets and files, so it reaches the state
//! behind a parser too. Where a tag, a checksum or a cipher would stop every mutation, the target
//! applies it after the mutation.

mod counters;
mod doors;
mod fabric;
mod files;
mod locks;
mod metrics;
mod pools;
mod sockets;
mod vhost;
mod volumes;
mod wire;

use std::path::Path;

/// Something that reads bytes from outside.
pub trait Target {
    /// Inputs that are sound.
    fn seeds(&self) -> Vec<Vec<u8>>;

    /// True if the input got through to what lies behind the parser. Every seed must.
    fn run(&mut self, input: &[u8]) -> bool;
}

/// Makes a target, which may keep files in the directory.
pub type Start = fn(&Path) -> Box<dyn Target>;

/// Every target, by name.
pub const TARGETS: &[(&str, Start)] = &[
    ("handshake", |_| Box::new(fabric::Listening::new(fabric::Way::Handshake))),
    ("frames", |_| Box::new(fabric::Listening::new(fabric::Way::Frames))),
    ("ring", |_| Box::new(fabric::Listening::new(fabric::Way::Ring))),
    ("replies", |_| Box::new(fabric::Dialling::new())),
    ("volume-messages", |_| Box::new(volumes::Messages::new())),
    ("zmtp", |place| Box::new(sockets::Zmtp::new(place, false))),
    ("curve", |place| Box::new(sockets::Zmtp::new(place, true))),
    ("nbd", |place| Box::new(doors::Nbd::new(place))),
    ("nvme", |_| Box::new(doors::Nvme::new())),
    ("vhost", |place| Box::new(vhost::FrontEnd::new(place))),
    ("locks", |place| Box::new(locks::Locks::new(place))),
    ("texts", |_| Box::new(files::Texts)),
    ("data-directory", |place| Box::new(files::DataDirectory(place.join("data")))),
    ("pool", |place| Box::new(pools::PoolFile::new(place))),
    ("counters", |_| Box::new(counters::Table)),
    ("metrics", |_| Box::new(metrics::Port::new())),
];
