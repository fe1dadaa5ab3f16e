//! Words in pools that may dangle in the next run, with the lines that stored them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::ops::Range;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use farlane_fabric::parts::lock;

use super::Site;
use crate::failure::say;
use crate::pools;

/// Beyond so many, the audit still finds a word, and has no line for it.
const MOST: usize = 1 << 16;
const ADDRESS_BITS: u32 = 48;

struct Suspects {
    /// Each place, with its word and the index of its site.
    words: BTreeMap<u64, (u64, usize)>,
    /// The places that no commit has looked at.
    new: BTreeSet<u64>,
    /// The text of each site that was met, and whether it was warned of.
    sites: BTreeMap<usize, (String, bool)>,
}

static SUSPECTS: Mutex<Suspects> =
    Mutex::new(Suspects { words: BTreeMap::new(), new: BTreeSet::new(), sites: BTreeMap::new() });
static HAS_ANY: AtomicBool = AtomicBool::new(false);

fn is_tagged(word: u64) -> bool {
    word >> ADDRESS_BITS != 0 && pools::to_reference(word % (1 << ADDRESS_BITS)).is_some()
}

pub fn add(place: u64, word: u64, site: Site) {
    // Programs keep numbers in pointers, too.
    if !(1 << 32..1 << ADDRESS_BITS).contains(&word) && !is_tagged(word) {
        return;
    }
    let mut suspects = lock(&SUSPECTS);
    if suspects.words.len() < MOST {
        // SAFETY: a site is null, or a string of the code that is calling.
        let text =
            || unsafe { if site.is_null() { c"" } else { CStr::from_ptr(site) } }.to_string_lossy();
        suspects.sites.entry(site.addr()).or_insert_with(|| (text().into(), false));
        suspects.words.insert(place, (word, site.addr()));
        suspects.new.insert(place);
        HAS_ANY.store(true, Relaxed);
    }
}

/// An object or a pool is gone.
#[inline]
pub fn forget(start: u64, len: impl FnOnce() -> u64) {
    if HAS_ANY.load(Relaxed) {
        let (range, suspects) = (start..start + len(), &mut *lock(&SUSPECTS));
        suspects.words.extract_if(range.clone(), |_, _| true).for_each(drop);
        suspects.new.extract_if(range, |_| true).for_each(drop);
        HAS_ANY.store(!suspects.words.is_empty(), Relaxed);
    }
}

pub fn site_of(place: u64, word: u64) -> Option<String> {
    let suspects = lock(&SUSPECTS);
    let (_, site) = suspects.words.get(&place).filter(|it| it.0 == word)?;
    Some(suspects.sites[site].0.clone())
}

fn is_mapped(address: u64) -> bool {
    let page = ptr::without_provenance_mut(address as usize & !(rustix::param::page_size() - 1));
    // SAFETY: it writes one byte, for one page.
    unsafe { libc::mincore(page, 1, &mut 0) == 0 }
}

/// Warns of the suspects that a commit of these addresses will keep, once for each line.
/// It says whether there were any.
pub fn warn(path: &str, pool: Range<u64>) -> bool {
    if !HAS_ANY.load(Relaxed) {
        return false;
    }
    let mut has_warned = false;
    let Suspects { words, new, sites } = &mut *lock(&SUSPECTS);
    for place in new.extract_if(pool.start..pool.end - 8, |_| true) {
        let (word, site) = words[&place];
        let (site, was_warned) = sites.get_mut(&site).expect("it was added with the word");
        // SAFETY: the place is in the pool, which is mapped.
        let now = unsafe { ptr::with_exposed_provenance::<u64>(place as usize).read_unaligned() };
        let trouble = match word {
            _ if *was_warned || now != word => continue,
            _ if is_tagged(word) => {
                "a pointer with a tag in its high bits; keep tags in the low bits"
            }
            _ if pools::to_reference(word).is_some() => {
                "bytes that look like an address in a pool; if they are a pointer, assign it or use memcpy"
            }
            _ if is_mapped(word) => {
                "a pointer to memory outside any pool; allocate that between enter and leave"
            }
            _ => continue,
        };
        say(format_args!(
            "{site}: warning: {path} keeps what would dangle in the next run: {trouble}"
        ));
        (*was_warned, has_warned) = (true, true);
    }
    has_warned
}
