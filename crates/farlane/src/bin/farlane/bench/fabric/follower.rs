//! The end that does as it is asked.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use farlane::{Address, Connection, Domain, Error, Event, Events, Options, Poller, Rights};
use serde::{Deserialize, Serialize};

use super::end::{End, LARGE, MIB, Request, STOP, Writer, fill, hear, tell};
use crate::bench::measure;
use crate::output::{Output, quoted};

#[derive(Serialize, Deserialize)]
pub struct Serving {
    pub address: String,
}

pub fn serve(address: &Address, output: Output) -> Result<()> {
    let stop = crate::stop_flag()?;
    let domain = Domain::new()?;
    let mut listener = domain.listen(&address.to_string())?;
    let serving = Serving { address: listener.address().to_string() };
    output.report(
        &serving,
        format_args!("measure with: farlane bench fabric {}", quoted(&serving.address)),
    )?;
    let reached = listener.address().clone().with_auth(address.auth());
    while !stop.load(std::sync::atomic::Ordering::Relaxed) {
        match listener.accept_timeout(Duration::from_millis(50)) {
            Err(Error::TimedOut) => {}
            accepted => match follow(&domain, &reached, accepted?) {
                Err(error) if error.downcast_ref() != Some(&Error::Closed) => {
                    tracing::warn!("{error:#}")
                }
                _ => {}
            },
        }
    }
    Ok(())
}

/// An address for a second listener, reached as the one at `address` is.
fn beside(address: &Address) -> Result<String> {
    let mut beside = Address::local("")?.with_auth(address.auth());
    if let Some((host, _)) = address.host() {
        let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
        beside = beside.with_option(&format!("listen={host}:0"))?;
    }
    Ok(if address.is_insecure() { beside.with_option("insecure")? } else { beside }.to_string())
}

fn follow(domain: &Domain, address: &Address, mut control: Connection) -> Result<()> {
    let mut poller = Poller::new()?;
    let (_, data) = poller.listen(domain, &beside(address)?, &Options::new())?;
    tell(&mut control, &data.to_string())?;
    control.set_timeout(Some(Duration::from_secs(60)));
    hear::<()>(&mut control)?;
    let mut end = End::new(poller)?;
    let domain = control.info().peer.tenant().map_or(Ok(domain.clone()), |it| domain.tenant(it))?;
    loop {
        match hear(&mut control)? {
            Request::Offer { len, brought } => {
                ensure!(len <= LARGE, "the leader asks for too much memory");
                let builder = domain.region(Rights::all()).prefault(true);
                let region =
                    if brought { builder.register(vec![0; len]) } else { builder.allocate(len) }?;
                tell(&mut control, &region.descriptor().to_string())?;
                until_stop(&mut end, |_, _| Ok(()))?;
            }
            Request::Mirror(theirs) => {
                let region = domain.allocate(8, Rights::REMOTE_WRITE)?;
                tell(&mut control, &region.descriptor().to_string())?;
                let (mut writer, mut value) =
                    (Writer::new(&mut end, &mut control, &theirs, region.word(0)?)?, 0);
                while value != STOP {
                    value = writer.watch(value)?;
                    writer.write(value)?;
                }
                until_stop(&mut end, |_, _| Ok(()))?;
            }
            Request::Echo => {
                tell(&mut control, &())?;
                until_stop(&mut end, End::send)?;
            }
            Request::Sink { read_all } => {
                tell(&mut control, &())?;
                sink(&mut end, read_all)?;
            }
            Request::Idle(time) => {
                let (start, used) = (Instant::now(), measure::processor_time());
                end.poller.poll(&mut Events::new(), Some(time.min(Duration::from_secs(30))))?;
                tell(
                    &mut control,
                    &(measure::processor_time() - used).div_duration_f64(start.elapsed()),
                )?;
            }
            Request::Memory => tell(&mut control, &measure::memory()?)?,
        }
    }
}

/// Gives each message to `handle`, and returns each notification, up to the one that says stop.
#[inline]
fn until_stop(end: &mut End, mut handle: impl FnMut(&mut End, &[u8]) -> Result<()>) -> Result<()> {
    end.until(|end, event| match *event {
        Event::Message { ref message, .. } => handle(end, message).map(|()| None),
        Event::Notified { value, .. } => end.notify(value).map(|()| (value == STOP).then_some(())),
        _ => Ok(None),
    })
}

/// A message has its number in its first and last words, and the pattern between them.
fn sink(end: &mut End, read_all: bool) -> Result<()> {
    let (mut number, mut expected) = (0u64, vec![0; MIB]);
    fill(&mut expected, 0);
    until_stop(end, |_, message| {
        let stamp = Some(&number.to_le_bytes());
        let body = 8..message.len().saturating_sub(8);
        let is_whole = message.first_chunk() == stamp
            && message.last_chunk() == stamp
            && (!read_all || message.get(body.clone()) == expected.get(body));
        ensure!(is_whole, "message {number} is damaged or out of order");
        number += 1;
        Ok(())
    })
}
