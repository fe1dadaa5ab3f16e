//! Asking the nodes who holds and who waits. It takes no lease.

use std::time::Duration;

use farlane_fabric::{Address, Domain};

use super::line::LEAST_TIMEOUT;
use super::{Options, cut_off, dialling, explain, route};
use crate::limits::MAX_LISTED;
use crate::wire::control::{self, Answer, Chart, Wish};
use crate::{Listing, Name, Result};

/// Who holds and who waits for the locks whose names start with `prefix`, at every node of a cluster.
/// A tenant sees only those that it has a permit for.
pub fn list(address: &str, prefix: &str, options: &Options) -> Result<Listing> {
    let first = route(address)?;
    let (own, chart) = ask_for_listing(&first, prefix, options.timeout)?;
    let Some(chart) = chart else { return own.ok_or_else(|| cut_off(&first)) };
    let addresses = chart.addresses(&first)?;
    let ask = |(place, address)| match chart.me == Some(place) {
        true => own.clone(),
        false => ask_for_listing(address, prefix, options.timeout.min(LEAST_TIMEOUT)).ok()?.0,
    };
    let parts: Vec<_> = std::thread::scope(|scope| {
        let asked: Vec<_> = (0..).zip(&addresses).map(|it| scope.spawn(move || ask(it))).collect();
        asked.into_iter().map(|it| it.join().expect("asking does not panic")).collect()
    });
    if parts.iter().all(Option::is_none) {
        return Err(cut_off(&first));
    }
    let (entries, omitted, awaited, unreachable, cluster) = Default::default();
    let switch = own.as_ref().and_then(|own| own.switch.clone());
    let mut all = Listing { entries, omitted, awaited, switch, unreachable, cluster };
    for (part, address) in parts.into_iter().zip(&addresses) {
        let Some(part) = part else {
            all.unreachable.push(address.to_string());
            continue;
        };
        (all.omitted, all.awaited) =
            (all.omitted.saturating_add(part.omitted), all.awaited.saturating_add(part.awaited));
        all.entries.extend(part.entries);
    }
    all.entries.sort_by_cached_key(|entry| Name::from(entry.lock.as_str()));
    all.omitted = all.omitted.saturating_add(all.entries.len().saturating_sub(MAX_LISTED));
    all.entries.truncate(MAX_LISTED);
    Ok(all)
}

/// A node that is cut off from its cluster gives only its chart.
fn ask_for_listing(
    address: &Address,
    prefix: &str,
    timeout: Duration,
) -> Result<(Option<Listing>, Option<Chart>)> {
    let settings = dialling(Wish::List { prefix: prefix.into() }).timeout(timeout);
    let connection = Domain::new()?.connect_with(&address.to_string(), &settings);
    match Answer::read(&connection.map_err(|error| explain(address, error))?.receive()?)? {
        Answer::Listing(mut listing) => {
            let chart = listing.cluster.take();
            Ok((Some(listing), chart))
        }
        Answer::Elsewhere { cluster } => Ok((None, cluster)),
        _ => Err(control::no_locks()),
    }
}
