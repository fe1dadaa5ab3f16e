use farlane::Domain;
use farlane::pool::limits::*;
use farlane::pool::{self, Map, Offer, Options, Pool, RemotePool, Source, Vector};

use crate::Case::{self, Edge, Growth, Vast};
use crate::{PATIENCE, refused};

pub const CASES: &[(&str, Case)] = &[
    ("roots", Edge(roots)),
    ("size", Edge(size)),
    ("remote_read", Vast(remote_read)),
    ("remote_reads", Edge(remote_reads)),
    ("map", Growth(1_000_000, map)),
    ("commits", Growth(2000, commits)),
];

fn open() -> Pool {
    Pool::open("pool", &Options::new().create(true)).unwrap()
}

fn roots() {
    let (mut pool, name) = (open(), |it| format!("{it:0MAX_NAME$}"));
    refused(pool.set_root(&(name(0) + "n"), 1, 0u64), MAX_NAME);
    (0..MAX_ROOTS).for_each(|it| pool.set_root(&name(it), 1, it as u64).unwrap());
    refused(pool.set_root("another", 1, 0u64), MAX_ROOTS);
    pool.commit().unwrap();
    drop(pool);
    let pool = open();
    assert!((0..MAX_ROOTS).all(|it| pool.root(&name(it), 1).unwrap() == Some(it as u64)));
}

fn size() {
    const LIMIT: u64 = 16 << 20;
    let mut pool = Pool::open("pool", &Options::new().create(true).limit(LIMIT)).unwrap();
    refused(Vector::<u8>::zeros(&mut pool, LIMIT), LIMIT);
    Vector::<u8>::zeros(&mut pool, LIMIT * 15 / 16).and_then(|_| pool.commit()).unwrap();
    drop(pool);
    refused(Vector::<u8>::zeros(&mut open(), MAX_SIZE), MAX_SIZE);
}

fn offered() -> (Offer, RemotePool) {
    let domain = Domain::new().unwrap();
    let offer = Offer::new(&domain, "pool", "far:///pool").unwrap();
    (offer, RemotePool::open(&domain, "far:///pool", PATIENCE).unwrap())
}

fn remote_read() {
    let mut pool = open();
    let [most, more] =
        [0, 1].map(|it| Vector::<u8>::zeros(&mut pool, MAX_REMOTE_READ + it).unwrap());
    pool.commit().unwrap();
    let (_offer, mut remote) = offered();
    let mut len_of = |bytes: Vector<u8>| remote.lookup(|view| Ok(bytes.items(view)?.len() as u64));
    assert_eq!(len_of(most).unwrap(), MAX_REMOTE_READ);
    refused(len_of(more), MAX_REMOTE_READ);
}

fn remote_reads() {
    let mut pool = open();
    let one = pool.allocate(1u64).and_then(|one| pool.commit().map(|_| one)).unwrap();
    let (_offer, mut remote) = offered();
    let mut sum =
        |count| remote.lookup(|view| (0..count).map(|_| view.read(one)).sum::<pool::Result<u64>>());
    assert_eq!(sum(MAX_LOOKUP_READS).unwrap(), MAX_LOOKUP_READS);
    refused(sum(MAX_LOOKUP_READS + 1), MAX_LOOKUP_READS);
}

fn map(count: usize) {
    let (mut pool, key) = (open(), |it: u64| it.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let map: Map<u64, u64> = pool.root_or_insert("map", 1, Map::new).unwrap();
    (0..count as u64).for_each(|it| _ = map.insert(&mut pool, &key(it), it).unwrap());
    pool.commit().unwrap();
    assert!((0..count as u64).all(|it| map.get(&pool, &key(it)).unwrap() == Some(it)));
    assert_eq!(pool::check("pool").unwrap().dangling, 0);
}

/// Each adds a page, and must not cost what the earlier ones have added.
fn commits(count: usize) {
    let mut pool = open();
    let first = pool.generation();
    (0..count).for_each(|_| pool.allocate([1u64; 512]).and_then(|_| pool.commit()).unwrap());
    assert_eq!(pool.generation(), first + count as u64);
}
