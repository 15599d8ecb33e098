//! The ops of a recurrent layer against their definitions, taken one token at a time in f64.

use std::collections::HashMap;
use std::ops::Range;

use shardwright_kernels::Element::{F32, Half, U32};
use shardwright_kernels::{
    CausalConv, Device, Element, GatedRmsNorm, NO_SLOT, Op, Recurrence, RecurrentHeads, RecurrentScan, RmsNorm,
    StateSlots, Tensor,
};
use shardwright_ops::{Bytes, Region};

const SLOTS: usize = 4;
const DT_LIMITS: [f32; 2] = [0.002, 25.0];

/// The slot and the positions of each sequence of a step.
pub type Step<'a> = &'a [(u32, Range<u32>)];

/// Decodes and prompts together, which end on, before and after the borders of chunks. Slot 1 is used a second time.
pub const MIXED_STEPS: &[Step] = &[
    &[(2, 0..1), (0, 0..64), (1, 0..2), (3, 0..65)],
    &[(0, 64..65), (NO_SLOT, 9..10), (1, 2..3), (3, 65..196), (NO_SLOT, 5..8), (2, 1..2)],
    &[(3, 196..197), (2, 2..4), (1, 0..31)],
    &[(1, 31..32), (2, 4..5), (0, 65..66), (3, 197..198)],
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Inputs {
    Plain,
    /// Some tokens wipe the state, and the others barely decay it.
    StrongDecays,
    /// The keys differ by a hundredth, hardly anything decays, and each token overwrites what its key recalls.
    NearlyEqualKeys,
    /// Mamba-2's state grows past the range of f16.
    Large,
}

pub fn heads(recurrence: Recurrence, key_heads: usize, group: usize, dims: [usize; 2]) -> RecurrentHeads {
    RecurrentHeads { recurrence, key_heads, group, key_dim: dims[0], value_dim: dims[1], conv_width: 4 }
}

fn silu(x: f64) -> f64 {
    x / (1.0 + (-x).exp())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Places tensors on a device, one after another.
struct Arena<'a> {
    device: &'a mut dyn Device,
    used: u64,
    random: fastrand::Rng,
}

impl<'a> Arena<'a> {
    fn new(device: &'a mut dyn Device, floats: usize) -> Self {
        device.allocate(Bytes::mib(1) + Bytes(4 * floats as u64)).unwrap();
        Self { device, used: 0, random: fastrand::Rng::with_seed(1) }
    }

    fn place(&mut self, rows: usize, columns: usize, element: Element) -> Tensor {
        let region = Region { offset: self.used, bytes: (rows * columns * element.bytes()) as u64 };
        self.used = region.end().next_multiple_of(256);
        Tensor::new(region, rows, columns, element).unwrap()
    }

    /// `value` gets the column, and a random number within ±1. The values come back as the device holds them.
    fn fill(&mut self, shape: [usize; 2], element: Element, value: impl Fn(usize, f32) -> f32) -> (Tensor, Vec<f64>) {
        let tensor = self.place(shape[0], shape[1], element);
        let values = Vec::from_iter((0..tensor.count()).map(|at| value(at % shape[1], 2.0 * self.random.f32() - 1.0)));
        self.device.write(tensor.offset, &element.encode(&values)).unwrap();
        (tensor, self.device.read_floats(tensor).unwrap().into_iter().map(f64::from).collect())
    }

    /// The last rows of the states are used, and start full of NaN.
    fn states(&mut self, unused_rows: usize, columns: usize) -> Tensor {
        let states = self.place(unused_rows + SLOTS, columns, F32);
        let used = states.part(unused_rows..states.rows);
        self.device.write(used.offset, &F32.encode(&vec![f32::NAN; used.count()])).unwrap();
        states
    }

    fn batch(&mut self, step: Step, unused_rows: usize) -> StateSlots {
        let positions = Vec::from_iter(step.iter().flat_map(|(_, positions)| positions.clone()));
        let starts = Vec::from_iter((0..=step.len()).map(|count| tokens_of(&step[..count]) as u32));
        let slots = Vec::from_iter(step.iter().map(|(slot, _)| slot.saturating_add(unused_rows as u32)));
        let [positions, sequence_starts, slots] = [positions, starts, slots].map(|values| {
            let tensor = self.place(1, values.len(), U32);
            self.device.write(tensor.offset, bytemuck::cast_slice(&values)).unwrap();
            tensor
        });
        let decodes = step.iter().take_while(|(_, positions)| positions.len() == 1).count();
        StateSlots { positions, sequence_starts, slots, decodes }
    }

    /// The largest error of any `run` adjacent outputs, as a share of their size plus that of a typical output.
    /// Errors and sizes are root mean squares.
    fn error_of(&mut self, op: Op, output: Tensor, expected: &[f64], run: usize) -> f64 {
        self.device.run(op).unwrap();
        let got = self.device.read_floats(output).unwrap();
        assert!(got.len() == expected.len() && got.iter().all(|value| value.is_finite()), "{op:?}");
        let size = |values: &[f64]| (dot(values, values) / values.len() as f64).sqrt();
        let errors = Vec::from_iter(got.iter().zip(expected).map(|(got, expected)| f64::from(*got) - expected));
        let (typical, runs) = (size(expected), errors.chunks(run).zip(expected.chunks(run)));
        runs.map(|(errors, expected)| size(errors) / (typical + size(expected))).fold(0.0, f64::max)
    }
}

fn tokens_of(step: Step) -> usize {
    step.iter().map(|(_, positions)| positions.len()).sum()
}

/// Calls `advance` with each token of a step, and with its sequence's state of `size` values.
fn for_each_token(
    step: Step,
    states: &mut HashMap<u32, Vec<f64>>,
    size: usize,
    mut advance: impl FnMut(usize, &mut [f64]),
) {
    for (index, (slot, positions)) in step.iter().enumerate() {
        if *slot == NO_SLOT || positions.start == 0 {
            states.insert(*slot, vec![0.0; size]);
        }
        for token in tokens_of(&step[..index])..tokens_of(&step[..=index]) {
            advance(token, states.get_mut(slot).unwrap());
        }
    }
}

/// The slots come after `unused_rows` others, here and in [`scan_error`].
pub fn conv_error(device: &mut dyn Device, heads: RecurrentHeads, steps: &[Step], unused_rows: usize) -> f64 {
    let (channels, width, half) = (heads.channels(), heads.conv_width, Half(device.dtype()));
    let tokens: usize = steps.iter().copied().map(tokens_of).sum();
    let mut arena = Arena::new(device, (unused_rows + SLOTS) * heads.conv_state() + (2 * tokens + 8) * channels);
    let (weights, weight_values) = arena.fill([1, channels * width], half, |_, random| random);
    let (bias, bias_values) = arena.fill([1, channels], half, |_, random| random);
    let (states, mut windows) = (arena.states(unused_rows, heads.conv_state()), HashMap::new());
    let error_of_step = |step: &Step| {
        let (input, inputs) = arena.fill([tokens_of(step), channels + 3], F32, |_, random| 3.0 * random);
        let mut expected = Vec::new();
        for_each_token(step, &mut windows, channels * width, |token, windows| {
            for (channel, window) in windows.chunks_mut(width).enumerate() {
                window.rotate_left(1);
                window[width - 1] = inputs[token * input.columns + channel];
                expected.push(silu(bias_values[channel] + dot(window, &weight_values[channel * width..])));
            }
        });
        let (batch, output) = (arena.batch(step, unused_rows), arena.place(input.rows, channels, F32));
        let op = CausalConv { input, weights, bias: Some(bias), states, batch, output };
        arena.error_of(Op::CausalConv(op), output, &expected, 1)
    };
    steps.iter().map(error_of_step).fold(0.0, f64::max)
}

/// Takes one head's state, `[value_dim, key_dim]`, through one token.
fn advance(
    recurrence: Recurrence,
    state: &mut [f64],
    [q, k, v]: [&[f64]; 3],
    [decay, dt, b, skip]: [f64; 4],
) -> Vec<f64> {
    let is_delta = recurrence == Recurrence::GatedDeltaNet;
    let [q, k] = [(q, q.len() as f64), (k, 1.0)].map(|(vector, divisor)| {
        let length = if is_delta { ((dot(vector, vector) + 1e-6) * divisor).sqrt() } else { 1.0 };
        Vec::from_iter(vector.iter().map(|value| value / length))
    });
    let output = |(column, v): (&mut [f64], &f64)| {
        column.iter_mut().for_each(|value| *value *= decay);
        let update = if is_delta { (v - dot(column, &k)) / (1.0 + (-b).exp()) } else { dt * v };
        column.iter_mut().zip(&k).for_each(|(value, k)| *value += k * update);
        dot(column, &q) + if is_delta { 0.0 } else { skip * v }
    };
    state.chunks_mut(k.len()).zip(v).map(output).collect()
}

pub fn scan_error(
    device: &mut dyn Device,
    heads: RecurrentHeads,
    steps: &[Step],
    inputs: Inputs,
    unused_rows: usize,
) -> f64 {
    let RecurrentHeads { recurrence, key_dim, value_dim, .. } = heads;
    let (value_heads, key_width) = (heads.value_heads(), heads.key_heads * key_dim);
    let tokens: usize = steps.iter().copied().map(tokens_of).sum();
    let scratch_size = steps.iter().map(|step| heads.scan_scratch(tokens_of(step))).max().unwrap();
    let floats = (unused_rows + SLOTS) * heads.scan_state() + 3 * tokens * heads.channels() + scratch_size;
    let mut arena = Arena::new(device, floats);
    let mean_a_log = if matches!(inputs, Inputs::Plain | Inputs::StrongDecays) { -2.0 } else { -9.0 };
    let (a_log, a_logs) = arena.fill([1, value_heads], F32, |head, random| match inputs {
        Inputs::StrongDecays if head % 2 == 0 => 4.0,
        _ => mean_a_log + 2.0 * random,
    });
    let [(dt_bias, dt_biases), (skip, skips)] = [(); 2].map(|_| arena.fill([1, value_heads], F32, |_, random| random));
    let skip = (recurrence == Recurrence::Mamba2).then_some(skip);
    let scratch = Some(arena.fill([1, scratch_size], F32, |_, _| f32::NAN).0);
    let (states, mut expected_states) = (arena.states(unused_rows, heads.scan_state()), HashMap::new());
    let error_of_step = |step: &Step| {
        let (qkv, qkvs) = arena.fill([tokens_of(step), heads.channels()], F32, |column, random| match inputs {
            Inputs::NearlyEqualKeys if column < 2 * key_width => (column as f32).sin() + 0.01 * random,
            Inputs::Large => 300.0 * random,
            _ => random,
        });
        let (rates, rate_values) = arena.fill([qkv.rows, 1 + 2 * value_heads], F32, |column, random| match inputs {
            Inputs::NearlyEqualKeys if column <= value_heads => 6.0 + random,
            Inputs::StrongDecays if column > value_heads => {
                if random > 0.9 {
                    30.0
                } else {
                    3.0 * random - 5.0
                }
            }
            _ => 3.0 * random,
        });
        let mut expected = Vec::new();
        for_each_token(step, &mut expected_states, heads.scan_state(), |token, state| {
            let (row, rates) = (&qkvs[token * qkv.columns..], &rate_values[token * rates.columns + 1..]);
            for (head, state) in state.chunks_mut(key_dim * value_dim).enumerate() {
                let [q, k] = [0, key_width].map(|start| &row[start + head / heads.group * key_dim..][..key_dim]);
                let v = &row[2 * key_width + head * value_dim..][..value_dim];
                let dt = (rates[value_heads + head] + dt_biases[head]).exp().ln_1p();
                let dt = dt.clamp(DT_LIMITS[0].into(), DT_LIMITS[1].into());
                let decay = (-a_logs[head].exp() * dt).exp();
                expected.extend(advance(recurrence, state, [q, k, v], [decay, dt, rates[head], skips[head]]));
            }
        });
        let (batch, output) = (arena.batch(step, unused_rows), arena.place(qkv.rows, value_heads * value_dim, F32));
        let dt_limits = DT_LIMITS;
        let op = RecurrentScan { heads, qkv, rates, a_log, dt_bias, skip, dt_limits, states, batch, scratch, output };
        arena.error_of(Op::RecurrentScan(op), output, &expected, value_dim)
    };
    steps.iter().map(error_of_step).fold(0.0, f64::max)
}

/// Mamba-2 gates first, and has a weight for each column. The heads of gated delta-net share theirs.
pub fn norm_error(device: &mut dyn Device, heads: RecurrentHeads, tokens: usize) -> f64 {
    let (width, gates_first) = (heads.value_heads() * heads.value_dim, heads.recurrence == Recurrence::Mamba2);
    let norm_width = heads.value_dim * if gates_first { heads.group } else { 1 };
    let (half, activation) = (Half(device.dtype()), device.activation_dtype());
    let mut arena = Arena::new(device, 4 * tokens * width);
    let (input, inputs) = arena.fill([tokens, width], F32, |column, random| random * (1 + column / norm_width) as f32);
    let (gates, gate_values) = arena.fill([tokens, width + 7], F32, |_, random| 4.0 * random);
    let (weight, weights) = arena.fill([1, if gates_first { width } else { norm_width }], half, |_, random| random);
    let gate = |at: usize| silu(gate_values[at / width * gates.columns + 5 + at % width]);
    let before = Vec::from_iter((0..inputs.len()).map(|at| inputs[at] * if gates_first { gate(at) } else { 1.0 }));
    let expected = Vec::from_iter((0..inputs.len()).map(|at| {
        let together = &before[at - at % norm_width..][..norm_width];
        let normed = before[at] / (dot(together, together) / norm_width as f64 + 0.01).sqrt();
        0.25 * normed * (0.5 + weights[at % weights.len()]) * if gates_first { 1.0 } else { gate(at) }
    }));
    let (norm, output) = (RmsNorm { weight, offset: 0.5, epsilon: 0.01 }, arena.place(tokens, width, activation));
    let op = GatedRmsNorm { input, gates, gate_column: 5, gates_first, norm, norm_width, output_scale: 0.25, output };
    arena.error_of(Op::GatedRmsNorm(op), output, &expected, 1)
}
