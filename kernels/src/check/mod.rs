//! Runs each op on a device and on the reference CPU, with the same random inputs, and compares.
//!
//! The warmup runs this on the very GPU that will serve; the tests run it with many seeds.

mod attention;
mod cases;
mod fixture;
mod packed;

use shardwright_ops::Bytes;

use self::cases::CASES;
use self::fixture::Fixture;
pub use crate::Heads;
use crate::cpu::Cpu;
use crate::{Device, Error, Result};

const SCRATCH: Bytes = Bytes::mib(16);

/// Checks every op, on shapes that `seed` picks. This replaces the device's arena.
pub fn against_cpu(device: &mut dyn Device, heads: Heads, seed: u64) -> Result<()> {
    let mut reference = Cpu::reference(device.precision())?;
    let scratch = SCRATCH + Bytes(2048) * (heads.kv_heads * (heads.group + 4) * heads.head_dim) as u64;
    reference.allocate(scratch)?;
    device.allocate(scratch)?;
    let packed_cases = if device.precision().packed_weights { &packed::CASES[..] } else { &[] };
    for &(kernel, case, tolerance) in CASES.iter().chain(packed_cases) {
        let run = |device: &mut dyn Device| {
            case(&mut Fixture { device, heads, random: fastrand::Rng::with_seed(seed), used: 0 })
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
