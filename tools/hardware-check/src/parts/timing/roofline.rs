//! Measures the roofline that other timings are compared with: copy bandwidth, and cuBLAS's peak FLOP/s.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cudarc::driver::result::stream::{self, StreamKind};
use cudarc::driver::result::{self, ctx, device, primary_ctx};
use shardwright_kernels::{Bytes, Device, MatMul, Op, Region, Tensor};

use super::fill::Filler;
use super::{timer, work};
use crate::figures::{self, Key, SHARDWRIGHT, Work};
use crate::parts::harness::{Harness, single_rank};
use crate::step::Step;
use crate::workload::Size;

const FILLING: u8 = 0xA5;
const TRIALS: usize = 5;

pub fn measure_roofline(harness: Harness) -> Result<()> {
    // The full size is far larger than any cache, and takes long enough for the host's clock to time.
    let (buffer, copies, side) =
        if harness.size == Size::Full { (Bytes::mib(1024), 40, 8192) } else { (Bytes::mib(4), 2, 64) };
    println!("the best of {TRIALS} times {copies} copies of {buffer}, counting what is read and what is written");
    let seconds = time_copies(buffer.0 as usize, copies)?.as_secs_f64();
    figures::record(&Key::copy(), SHARDWRIGHT, seconds, Work { bytes: (2 * buffer.0 * copies) as f64, flops: 0.0 })?;

    println!("a product of two random {side} × {side} matrices in bf16");
    let (mut cuda, bytes) = (harness.open_as_served(single_rank())?, 2 * side * side);
    cuda.allocate(Bytes(3 * bytes))?;
    let element = cuda.activation_dtype();
    Filler::new(harness.size).floats(&mut cuda, Region { offset: 0, bytes: 2 * bytes }, element)?;
    let matrix = |at: u64| Tensor::new(Region { offset: at * bytes, bytes }, side as usize, side as usize, element);
    let product = [Op::MatMul(MatMul::new(matrix(0)?, matrix(1)?, matrix(2)?))];
    let seconds = timer::time(harness, &mut cuda, &product)?;
    figures::record(&Key::peak_product(), SHARDWRIGHT, seconds, work::of(&product, &Step::even(1, side, side)))
}

/// It frees nothing, because the process exits after this check.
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
