use fastrand::Rng;

use super::*;
use crate::error::During;
use crate::format::{FIRST_SIZE, GRAIN};

fn heap(memory: &mut Mapping) -> Heap<'_, impl FnMut(&mut Mapping, u64) -> Result<()> + use<>> {
    let grow = |memory: &mut Mapping, len: u64| match len {
        ..0x80_0000 => memory.grow(len.next_multiple_of(GRAIN)).during("grow"),
        _ => Err(Error::Full("".into())),
    };
    Heap { memory, grow }
}

fn length(random: &mut Rng) -> u64 {
    let bits = random.u32(1..19);
    random.u64(..1 << bits)
}

#[test]
fn objects_keep_their_bytes_and_coalesce_to_nothing() {
    for seed in 0..10 {
        let (mut random, mut memory) =
            (Rng::with_seed(seed), Mapping::anywhere(FIRST_SIZE).unwrap());
        let (mut heap, mut live) = (heap(&mut memory), Vec::<(u64, u64, u8)>::new());
        for step in 0..4000 {
            let (len, byte, choice) = (length(&mut random), random.u8(1..), random.u8(..5));
            let old = (choice < 3 && !live.is_empty())
                .then(|| live.swap_remove(random.usize(..live.len())));
            let placed = match old {
                Some((at, had, was)) => {
                    assert!(heap.memory.bytes(at..at + had).iter().all(|&it| it == was));
                    if choice < 1 {
                        heap.free(at).unwrap();
                        assert!(matches!(heap.free(at), Err(Error::Dangling(_))));
                        continue;
                    }
                    heap.resize(at, len).map(|at| (at, had.min(len), was))
                }
                None => {
                    let align = 1 << random.u32(..13);
                    heap.allocate(len, align)
                        .inspect(|at| assert_eq!(at % align, 0))
                        .map(|at| (at, len, 0))
                }
            };
            match placed {
                Ok((at, known, expected)) => {
                    assert!(capacity(heap.memory, at).unwrap() >= len);
                    assert!(heap.memory.bytes(at..at + known).iter().all(|&it| it == expected));
                    heap.memory.bytes_mut(at..at + len).fill(byte);
                    live.push((at, len, byte));
                }
                Err(Error::Full(_)) => live.extend(old),
                Err(error) => panic!("seed {seed}: {error}"),
            }
            if step % 50 == 0 {
                assert_eq!(check(heap.memory).unwrap(), live.len() as u64);
                free_pages(heap.memory)
                    .unwrap()
                    .into_iter()
                    .for_each(|it| heap.memory.bytes_mut(it).fill(0xee));
            }
        }
        live.iter().for_each(|&(at, ..)| heap.free(at).unwrap());
        assert_eq!((check(&memory).unwrap(), end(&memory).unwrap()), (0, FIRST));
    }
}

#[test]
fn an_overwritten_heap_gives_errors_and_no_panic() {
    let mut errors = 0;
    for seed in 0..400 {
        let (mut random, mut memory) =
            (Rng::with_seed(seed), Mapping::anywhere(FIRST_SIZE).unwrap());
        let mut heap = heap(&mut memory);
        let objects: Vec<_> =
            (0..40).map(|_| heap.allocate(random.u64(..200), 16).unwrap()).collect();
        objects.iter().step_by(3).for_each(|&at| heap.free(at).unwrap());
        for _ in 0..20 {
            let at = [IMAGE, FIRST][random.usize(..2)] + 8 * random.u64(..300);
            let value =
                [random.u64(..), objects[random.usize(..40)], u64::MAX, 32][random.usize(..4)];
            heap.memory.set_word(at, value).unwrap();
        }
        for &at in &objects {
            let resized = heap.resize(at, length(&mut random)).and_then(|at| heap.free(at));
            errors += usize::from(resized.and(heap.allocate(length(&mut random), 64)).is_err());
        }
        errors += usize::from(check(&memory).and(free_pages(&memory)).is_err());
    }
    assert!(errors > 400);
}
