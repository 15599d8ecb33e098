//! How fast the driver copies within the GPU's memory: the yardstick for decoding.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cudarc::driver::result::stream::{self, StreamKind};
use cudarc::driver::result::{self, ctx, device, primary_ctx};
use shardwright_planner::Bytes;

use crate::Size;

const FILLING: u8 = 0xA5;
const TRIALS: usize = 5;

pub fn measure(size: Size) -> Result<()> {
    // The full size is far beyond any cache, and long enough for the host's clock.
    let (buffer, copies) = if size == Size::Full { (Bytes::mib(1024), 40) } else { (Bytes::mib(4), 2) };
    let fastest = time_copies(buffer.0 as usize, copies)?;
    let rate = (2 * buffer.0 * copies) as f64 / fastest.as_secs_f64() / 1e9;
    println!(
        "copy bandwidth: {rate:.1} GB/s, read and written; the best of {TRIALS} times {copies} copies of {buffer}"
    );
    Ok(())
}

/// Frees nothing: the process ends with this part.
fn time_copies(bytes: usize, copies: u64) -> Result<Duration> {
    let (mut fastest, mut tail) = (Duration::MAX, [0u8; 16]);
    // SAFETY: the driver is initialised and the context current; each access lies within an allocation of `bytes`;
    // and `tail` is not read until the stream is done.
    unsafe {
        ctx::set_current(primary_ctx::retain(device::get(0)?)?)?;
        let queue = stream::create(StreamKind::NonBlocking)?;
        let (source, target) = (result::malloc_sync(bytes)?, result::malloc_sync(bytes)?);
        result::memset_d8_async(source, FILLING, bytes, queue)?;
        stream::synchronize(queue)?;
        for _ in 0..TRIALS {
            let start = Instant::now();
            (0..copies).try_for_each(|_| result::memcpy_dtod_async(target, source, bytes, queue))?;
            stream::synchronize(queue)?;
            fastest = fastest.min(start.elapsed());
        }
        let last = target + (bytes - tail.len()) as u64;
        result::memcpy_dtoh_async(&mut tail, last, queue)?;
        stream::synchronize(queue)?;
    }
    ensure!(tail.iter().all(|byte| *byte == FILLING), "the copy did not arrive");
    Ok(fastest)
}
