//! Runs each op on a device and on the reference CPU, with the same random inputs, and compares.
//!
//! The warmup runs this on the very GPU that will serve; the tests run it with many seeds.

mod attention;
mod cases;
mod fixture;
mod packed;
mod recurrent;

use shardwright_ops::Bytes;

use self::cases::CASES;
use self::fixture::Fixture;
pub use crate::Heads;
use crate::cpu::Cpu;
use crate::{Device, Error, Mixers, Result};

const SCRATCH: Bytes = Bytes::mib(16);

/// Checks every op that a model with these mixers can use, on shapes that `seed` picks. This replaces the device's arena.
pub fn against_cpu(device: &mut dyn Device, mixers: impl Into<Mixers>, seed: u64) -> Result<()> {
    let (mixers, mut reference) = (mixers.into(), Cpu::reference(device.precision())?);
    let (recurrent, first) = (mixers.recurrent, mixers.attention().next().unwrap_or(Heads::new(1, 1, 16)));
    let of_attention = mixers.attention().map(|heads| heads.kv_heads * (heads.group + 4) * heads.head_dim);
    let of_states = recurrent.map(|heads| 4 * heads.channels() + heads.scan_state() / 32);
    let scratch = SCRATCH + Bytes(2048) * of_attention.chain(of_states).fold(0, usize::max) as u64;
    reference.allocate(scratch)?;
    device.allocate(scratch)?;
    let packed_cases = packed::cases(device.precision().packed_weights);
    let recurrent_cases = if recurrent.is_some() { recurrent::CASES } else { &[] };
    let once = CASES.iter().chain(packed_cases).chain(recurrent_cases).map(|case| (first, case));
    let for_each_shape = mixers.attention().flat_map(|heads| attention::cases(heads).map(move |case| (heads, case)));
    for (heads, &(kernel, case, tolerance)) in once.chain(for_each_shape) {
        let run = |device: &mut dyn Device| {
            case(&mut Fixture { device, heads, recurrent, random: fastrand::Rng::with_seed(seed), used: 0 })
        };
        let pairs = run(device)?.into_iter().zip(run(&mut reference)?);
        let is_close =
            |got: f32, expected: f32| got == expected || (got - expected).abs() <= tolerance * (1.0 + expected.abs());
        if let Some((index, (got, expected))) =
            pairs.enumerate().find(|(_, (got, expected))| !is_close(*got, *expected))
        {
            return Err(Error::WrongResult { kernel, seed, index, got, expected });
        }
    }
    Ok(())
}
