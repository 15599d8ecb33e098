//! The cases for recurrent layers. Each back end lays out its states as it likes, so only outputs are compared.

use std::ops::Range;

use super::cases::{Case, EXACT, ROUNDED};
use super::fixture::Fixture;
use crate::Element::F32;
use crate::{
    CONTINUES, CausalConv, CopyBlocks, Error, GatedRmsNorm, NO_SLOT, Op, Recurrence, RecurrentHeads, RecurrentScan,
    Result, StateSlots,
};

pub const CASES: &[(&str, Case, f32)] = &[
    ("causal convolution", causal_conv, EXACT),
    ("recurrent decoding", decoding_scan, EXACT),
    ("chunked scan", chunked_scan, ROUNDED),
    ("gated RMSNorm", gated_norm, ROUNDED),
    ("state copy", copy_states, 0.0),
];

const SLOTS: usize = 4;

/// The slot and the positions of each sequence.
type Step = Vec<(u32, Range<u32>)>;

/// Prompts that end on and after the border of a chunk, or are shorter than the convolution. Then each goes on from its
/// state, in a mixed step and in one that only decodes.
fn mixed_steps(fixture: &mut Fixture) -> Vec<Step> {
    let end = 66 + fixture.size(20) as u32;
    vec![
        vec![(2, 0..1), (0, 0..64), (3, 0..2)],
        vec![(0, 64..65), (NO_SLOT, 7..8), (2, 1..end), (NO_SLOT, 3..5), (3, 2..3)],
        vec![(3, 3..4), (2, end..end + 1)],
    ]
}

/// Two draft tokens with a slot each. The second is rejected, and two more tokens then share the first one's slot.
fn speculative_steps() -> Vec<Step> {
    vec![
        vec![(3, 0..1), (1, 0..1)],
        vec![(1, 1..2), (CONTINUES, 2..3), (CONTINUES + 2, 3..4), (NO_SLOT, 1..2), (3, 1..2)],
        vec![(0, 3..4), (CONTINUES, 4..5)],
        vec![(0, 5..6), (1, 2..3), (2, 4..5)],
    ]
}

impl Fixture<'_> {
    /// The model's head sizes. A few heads take every path that all of them would.
    fn few_heads(&self) -> Result<RecurrentHeads> {
        let heads = self.recurrent.ok_or_else(|| Error::InvalidOp("the model has no recurrent layers".into()))?;
        Ok(RecurrentHeads { key_heads: heads.key_heads.min(2), group: heads.group.min(2), ..heads })
    }

    fn state_slots(&mut self, step: &Step) -> Result<StateSlots> {
        let (mut positions, mut starts) = (Vec::new(), vec![0]);
        for (_, sequence) in step {
            positions.extend(sequence.clone());
            starts.push(positions.len() as u32);
        }
        Ok(StateSlots {
            positions: self.indices(&positions)?,
            sequence_starts: self.indices(&starts)?,
            slots: self.indices(&Vec::from_iter(step.iter().map(|(slot, _)| *slot)))?,
            decodes: step.iter().take_while(|(_, positions)| positions.len() == 1).count(),
        })
    }
}

fn causal_conv(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (width, channels) = (fixture.few_heads()?.conv_width, 4 * fixture.size(80));
    let (weights, bias) = (fixture.vector(channels * width)?, fixture.vector(channels)?);
    let (states, bias) = (fixture.tensor(SLOTS, (width - 1) * channels, F32)?, fixture.random.bool().then_some(bias));
    let mut results = Vec::new();
    for (index, step) in [mixed_steps(fixture), speculative_steps()].concat().iter().enumerate() {
        let batch = fixture.state_slots(step)?;
        let input = fixture.scaled(batch.positions.columns, channels + index, F32, 4.0)?;
        let output = fixture.place(input.rows, channels, F32)?;
        let op = CausalConv { input, weights, bias, states, batch, output };
        results.extend(fixture.result(Op::CausalConv(op), &[output])?);
    }
    Ok(results)
}

fn decoding_scan(fixture: &mut Fixture) -> Result<Vec<f32>> {
    scan(fixture, &speculative_steps())
}

fn chunked_scan(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let steps = mixed_steps(fixture);
    scan(fixture, &steps)
}

/// The slots start full of stale values.
fn scan(fixture: &mut Fixture, steps: &[Step]) -> Result<Vec<f32>> {
    let heads = fixture.few_heads()?;
    let (value_heads, is_mamba) = (heads.value_heads(), heads.recurrence == Recurrence::Mamba2);
    let (a_log, dt_bias) = (fixture.place(1, value_heads, F32)?, fixture.tensor(1, value_heads, F32)?);
    // The first head remembers for longer than a chunk, and the fourth hardly at all.
    let a_logs = Vec::from_iter((0..value_heads).map(|head| 2.0 * head as f32 - 4.5));
    fixture.device.write(a_log.offset, &F32.encode(&a_logs))?;
    let skip = is_mamba.then_some(fixture.tensor(1, value_heads, F32)?);
    let (states, mut results) = (fixture.tensor(SLOTS, heads.scan_state(), F32)?, Vec::new());
    for step in steps {
        let batch = fixture.state_slots(step)?;
        let tokens = batch.positions.columns;
        // The outputs are then about a quarter: far above the tolerance, and their rounding errors far below it.
        let scale = if is_mamba { 0.25 } else { (heads.key_dim as f32).sqrt() };
        let qkv = fixture.scaled(tokens, heads.channels(), F32, scale)?;
        let rates = fixture.scaled(tokens, 2 * value_heads + 1, F32, 2.0)?;
        let scratch = Some(fixture.place(1, heads.scan_scratch(tokens), F32)?);
        let (output, dt_limits) = (fixture.place(tokens, value_heads * heads.value_dim, F32)?, [0.2, 2.0]);
        let op = RecurrentScan { heads, qkv, rates, a_log, dt_bias, skip, dt_limits, states, batch, scratch, output };
        results.extend(fixture.result(Op::RecurrentScan(op), &[output])?);
    }
    Ok(results)
}

/// Gated delta-net's heads are normalised one by one and share a weight. Mamba-2's are normalised by groups.
fn gated_norm(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (value_dim, mut results) = (fixture.few_heads()?.value_dim, Vec::new());
    // Only some gates are aligned for vector loads.
    for (gates_first, gate_column) in [(false, 4), (false, 1), (true, 8), (true, 3)] {
        let norm_width = value_dim * if gates_first { fixture.size(9) } else { 1 };
        let (tokens, width) = (fixture.size(3), norm_width * fixture.size(if gates_first { 2 } else { 10 }));
        let (input, gates) = (fixture.tensor(tokens, width, F32)?, fixture.scaled(tokens, width + 8, F32, 4.0)?);
        let norm = fixture.rms(if gates_first { width } else { norm_width }, 0.0)?;
        let output = fixture.activations(tokens, width)?;
        let op = GatedRmsNorm { input, gates, gate_column, gates_first, norm, norm_width, output_scale: 0.5, output };
        results.extend(fixture.result(Op::GatedRmsNorm(op), &[output])?);
    }
    Ok(results)
}

/// The rows are long enough that several thread blocks share each copy.
fn copy_states(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let size = 4 * (2048 + fixture.size(1024));
    let (blocks, pairs) = (fixture.tensor(SLOTS, size, F32)?, fixture.records(&[[3u32, 0], [1, 2]])?);
    fixture.result(Op::CopyBlocks(CopyBlocks { blocks, pairs }), &[blocks])
}
