//! The owner's side of remote lookups.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use farlane_fabric::{Address, Domain, Publication, Region, Rights};
use zerocopy::{FromZeros, IntoBytes};

use crate::error::During;
use crate::format::{STAMP, Stamp};
use crate::image::Image;
use crate::{Error, Options, Result};

/// How often it looks whether the pool has outgrown its region.
const LOOK: Duration = Duration::from_millis(100);

/// Offers a pool of any kind to [`RemotePool`](crate::RemotePool)s, until it is dropped.
///
/// Its writer may be this process, another or none, and peers see each commit. They can read the
/// whole file, and so also what was freed.
#[derive(Debug)]
pub struct Offer {
    address: Address,
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Offer {
    /// Publishes the pool's file at `address`.
    pub fn new(domain: &Domain, path: impl AsRef<Path>, address: &str) -> Result<Self> {
        let (path, domain) = (path.as_ref().to_owned(), domain.clone());
        recover(&path)?;
        let file = File::open(&path).during("open the pool")?;
        let mut current = Some(publish(&domain, &file, address)?);
        let public = current.as_ref().map(|it| it.0.address().clone()).expect("it is there");
        // What peers open lacks the listener's own options, such as its credential.
        let again = address.parse::<Address>()?.or_port(public.host().map_or(0, |it| it.1));
        let again = again.with_name(public.name())?.to_string();
        let (stop, stopped) = mpsc::channel();
        let follow = move || {
            let mut unstamped = 0;
            while stopped.recv_timeout(LOOK) == Err(RecvTimeoutError::Timeout) {
                // The writer may have died while it changed the image.
                unstamped = if size(&file) == 0 { unstamped + 1 } else { 0 };
                if unstamped % 10 == 9 {
                    let _ = recover(&path);
                }
                current.take_if(|(_, region)| size(&file) > region.len() as u64);
                current = current.take().or_else(|| publish(&domain, &file, &again).ok());
                // Peers have nothing to say, and what they do must not pile up.
                current
                    .iter_mut()
                    .for_each(|it| while it.0.wait_timeout(Duration::ZERO).is_ok() {});
            }
        };
        let thread = thread::Builder::new().name("farlane-offer".into()).spawn(follow);
        Ok(Self { address: public, thread: Some((stop, thread.during("start a thread")?)) })
    }

    /// What peers should open.
    pub fn address(&self) -> &Address {
        &self.address
    }
}

/// After a crash the image may lack pages of the log, until a writer has been.
fn recover(path: &Path) -> Result<()> {
    match crate::info(path)?.clean {
        true => Ok(()),
        false => match Image::open(path, None, &Options::new()) {
            Ok(_) | Err(Error::Busy) => Ok(()),
            Err(error) => Err(error),
        },
    }
}

fn publish(domain: &Domain, file: &File, address: &str) -> Result<(Publication, Region)> {
    let region = domain.map_file(file, Rights::REMOTE_READ)?;
    Ok((domain.publish(address, &region)?, region))
}

fn size(file: &File) -> u64 {
    let mut stamp = Stamp::new_zeroed();
    let read = file.read_exact_at(stamp.as_mut_bytes(), STAMP).ok();
    read.and_then(|()| stamp.open(0)).map_or(0, |commit| commit.size)
}

impl Drop for Offer {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
