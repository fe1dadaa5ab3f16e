//! Typed references, and the collections beside the standard library's.

use std::collections::BTreeMap;

use farlane_pool::{Error, Map, Options, Pool, Ref, Source, Text, Vector, check, info, stored};

use crate::{Place, Words};

fn entries(words: Words, pool: &Pool, from: &str) -> Vec<(String, u64)> {
    let entries = words.iter_from(pool, from).unwrap().map(Result::unwrap);
    entries.map(|(key, value)| (key.get(pool).unwrap().into(), value)).collect()
}

#[test]
fn a_map_follows_its_model_through_commits_rollbacks_and_reopenings() {
    for seed in 0..4 {
        let (place, mut random) = (Place::new(), fastrand::Rng::with_seed(seed));
        let mut pool = place.writer();
        let words: Words = pool.root_or_insert("words", 1, Map::new).unwrap();
        pool.commit().unwrap();
        let (mut model, mut committed) = (BTreeMap::new(), BTreeMap::new());
        for round in 0..60 {
            // It grows in the first half, and shrinks in the second.
            for _ in 0..random.usize(..1500) {
                let (key, value) = (random.u32(..8000).to_string(), random.u64(..));
                assert_eq!(words.get(&pool, &key).unwrap(), model.get(&key).copied());
                if random.u8(..8) < if round < 30 { 6 } else { 1 } {
                    assert_eq!(
                        words.insert(&mut pool, &key, value).unwrap(),
                        model.insert(key, value)
                    );
                } else {
                    assert_eq!(words.remove(&mut pool, &key).unwrap(), model.remove(&key));
                }
            }
            match random.u8(..5) {
                0 => pool.rollback().unwrap(),
                1 => pool = (drop(pool), place.writer()).1,
                _ => committed = (pool.commit().unwrap(), model).1,
            }
            model = committed.clone();
            let from = random.u32(..9000).to_string();
            let expected = model.range(from.clone()..).map(|(key, &value)| (key.clone(), value));
            assert!(entries(words, &pool, &from).into_iter().eq(expected), "{seed} {round}");
            assert_eq!(words.len(&pool).unwrap(), model.len() as u64);
        }
        pool.remove_root::<Words>("words", 1).unwrap().unwrap().free(&mut pool).unwrap();
        pool.commit().unwrap();
        assert_eq!(check(&place.path).unwrap().objects, 0);
    }
}

stored! {
    #[derive(Debug)]
    struct Node {
        name: Text,
        numbers: Vector<u32>,
        next: Ref<Node>,
    }
}

#[test]
fn structures_vectors_and_strings_last() {
    let place = Place::new();
    let (mut pool, mut next) = (place.writer(), Ref::NULL);
    for count in [0, 1, 300_000] {
        let (name, numbers) = (Text::new(&mut pool, "é").unwrap(), Vector::new(&mut pool).unwrap());
        name.push_str(&mut pool, &count.to_string()).unwrap();
        (0..=count).for_each(|number| numbers.push(&mut pool, number).unwrap());
        assert_eq!(numbers.pop(&mut pool).unwrap(), Some(count));
        next = pool.allocate(Node { name, numbers, next }).unwrap();
    }
    pool.set_root("list", 1, next).unwrap();
    pool.commit().unwrap();

    let pool = place.reader();
    let mut next: Ref<Node> = pool.root("list", 1).unwrap().unwrap();
    for count in [300_000, 1, 0] {
        let node = pool.get(next).unwrap();
        assert_eq!(node.name.get(&pool).unwrap(), format!("é{count}"));
        assert!(node.numbers.items(&pool).unwrap().iter().copied().eq(0..count));
        assert_eq!(node.numbers.get(&pool, count.into()).unwrap(), None);
        next = node.next;
    }
    assert!(matches!(pool.get(next), Err(Error::Dangling(0))));
}

#[test]
fn a_root_has_one_layout_and_one_type() {
    let place = Place::new();
    let mut pool = place.writer();
    pool.root_or_insert("map", 3, Map::<u64, u64>::new).unwrap();
    let error = pool.root::<Map<u64, u64>>("map", 4).unwrap_err();
    assert!(matches!(error, Error::Layout { stored: 3, expected: 4, .. }));
    assert!(matches!(pool.root::<Map<u64, f64>>("map", 3), Err(Error::Type(_))));
    assert!(matches!(pool.set_root("map", 3, 0u64), Err(Error::Type(_))));
    assert!(matches!(pool.set_root(&"n".repeat(256), 1, 0u64), Err(Error::Invalid(_))));
}

#[test]
fn a_reference_may_be_kept_in_another_pool_and_is_followed_in_its_own() {
    let places = [Place::new(), Place::new()];
    let [mut index, mut data] = places.each_ref().map(Place::writer);
    index.set_root("there", 1, data.allocate(7u64).unwrap()).unwrap();
    index.commit().and(data.commit()).unwrap();

    let [index, data] = places.each_ref().map(Place::reader);
    let reference: Ref<u64> = index.root("there", 1).unwrap().unwrap();
    assert_eq!(*data.get(reference).unwrap(), 7);
    assert!(matches!(index.get(reference), Err(Error::OtherPool(_))));
}

#[test]
fn a_full_pool_loses_nothing_and_has_room_after_a_removal() {
    let place = Place::new();
    let mut pool = Pool::open(&place.path, &Options::new().create(true).limit(1 << 20)).unwrap();
    let words: Words = pool.root_or_insert("words", 1, Map::new).unwrap();
    let mut insert = |number: u64| words.insert(&mut pool, &number.to_string(), number).err();
    let (count, error) = (0..).find_map(|number| Some((number, insert(number)?))).unwrap();
    assert!(matches!(error, Error::Full(_)) && count > 5000);
    assert_eq!(entries(words, &pool, "").len() as u64, count);
    (0..count / 2)
        .for_each(|it| assert_eq!(words.remove(&mut pool, &it.to_string()).unwrap(), Some(it)));
    words.insert(&mut pool, "again", 0).unwrap();
    pool.commit().unwrap();
    assert_eq!(check(&place.path).and(info(&place.path)).unwrap().size, 1 << 20);
}

#[test]
fn a_vector_of_zeros_shows_nothing_of_what_was_freed() {
    let place = Place::new();
    let mut pool = place.writer();
    for len in [0, 3, 500, 100_000] {
        for _ in 0..2 {
            let vector = Vector::<u64>::zeros(&mut pool, len).unwrap();
            assert_eq!(*vector.items(&pool).unwrap(), vec![0; len as usize]);
            vector.items_mut(&mut pool).unwrap().fill(u64::MAX);
            pool.commit().unwrap();
            vector.free(&mut pool).unwrap();
        }
    }
    Vector::<u64>::zeros(&mut pool, u64::MAX).unwrap_err();
    pool.commit().unwrap();
    assert_eq!(check(&place.path).unwrap().objects, 0);
}
