//! Reads a whole volume with many requests in flight, and counts the bytes that are not zero.
//!
//! ```text
//! farlane serve disk.img &
//! cargo run --example queue -- far:///disk.img
//! ```

use farlane::store::{Memory, Options, Queue, Request};

const DEPTH: usize = 16;
const BLOCK: usize = 256 << 10;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).ok_or("give a volume's address")?;
    let memory = Memory::new(DEPTH * BLOCK)?;
    let mut queue = Queue::open(&address, &memory, &Options::new())?;
    let size = queue.info().size;

    let mut offsets = (0..size).step_by(BLOCK);
    let (mut free, mut ranges) = (Vec::from_iter(0..DEPTH), vec![0..0; DEPTH]);
    let (mut completions, mut count) = (Vec::new(), 0);
    loop {
        for (slot, offset) in free.drain(..).zip(&mut offsets) {
            ranges[slot] = slot * BLOCK..slot * BLOCK + BLOCK.min((size - offset) as usize);
            queue.push(slot as u64, Request::read(offset, ranges[slot].clone()))?;
        }
        if queue.is_empty() {
            break;
        }
        queue.poll(&mut completions, None)?;
        for completion in completions.drain(..) {
            completion.result?;
            let slot = completion.tag as usize;
            count += memory.to_vec(ranges[slot].clone())?.iter().filter(|&&byte| byte != 0).count();
            free.push(slot);
        }
    }
    println!("{count} of {size} bytes are not zero, read over {}", queue.connection().lane);
    Ok(())
}
