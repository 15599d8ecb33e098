//! The CPU's matrix products at a real model's depth, with every instruction set.

use shardwright_kernels::cpu::Cpu;
use shardwright_kernels::{
    Bytes, Device, Dtype, Element, Encoding, Encodings, MatMul, Op, Packer, Packing, Precision, Region, Tensor,
};

/// Several blocks deep. The panels do not fill their last group, and the rows do not fill the last panel.
const DEPTH: usize = 2432;
const WIDTH: usize = 7 * 16 + 3;
/// More than one chunk of the input.
const ROWS: usize = 270;
const PACKINGS: [Packing; 5] = [
    Packing { encoding: Encoding::Int8, group: 128 },
    Packing { encoding: Encoding::Int4, group: 32 },
    Packing { encoding: Encoding::Int4, group: 128 },
    Packing { encoding: Encoding::Nvfp4, group: 32 },
    Packing { encoding: Encoding::Mxfp4, group: 32 },
];

fn region(index: u64) -> Region {
    Region { offset: index << 22, bytes: 1 << 22 }
}

fn cpus() -> Vec<Cpu> {
    Cpu::of_each_kind(Precision { packed_weights: Encodings::ALL, ..Dtype::Bf16.into() }, 3).unwrap()
}

/// Stores `values` as the weights, and returns them with what they have been rounded to.
fn load(cpu: &mut Cpu, packing: Option<Packing>, values: &[f32]) -> (Tensor, Vec<f32>) {
    cpu.allocate(Bytes::mib(12)).unwrap();
    if let Some(packing) = packing {
        let mut packer = Packer::new(packing);
        values.chunks(DEPTH).for_each(|row| packer.quantize(row));
        cpu.write(0, packer.bytes()).unwrap();
        return (Tensor::packed(region(0), WIDTH, DEPTH, Dtype::Bf16, packing).unwrap(), packer.values(DEPTH));
    }
    let weights = Tensor::new(region(0), WIDTH, DEPTH, Element::Half(Dtype::Bf16)).unwrap();
    let bytes = weights.element.encode(values);
    cpu.write(0, &bytes).unwrap();
    cpu.run(Op::Pack(weights)).unwrap();
    (weights, weights.element.decode(&bytes))
}

fn multiply(cpu: &mut Cpu, weights: Tensor, values: &[f32]) -> Vec<f32> {
    multiply_allowing(cpu, weights, values, false)
}

fn multiply_allowing(cpu: &mut Cpu, weights: Tensor, values: &[f32], allows_int16: bool) -> Vec<f32> {
    let floats = |index, columns| Tensor::new(region(index), values.len() / DEPTH, columns, Element::F32).unwrap();
    let (input, output) = (floats(1, DEPTH), floats(2, WIDTH));
    cpu.write(input.offset, &Element::F32.encode(values)).unwrap();
    cpu.run(Op::MatMul(MatMul { allows_int16, ..MatMul::new(input, weights, output) })).unwrap();
    (cpu as &mut dyn Device).read_floats(output).unwrap()
}

fn formats() -> impl Iterator<Item = Option<Packing>> {
    PACKINGS.map(Some).into_iter().chain([None])
}

fn assert_near_exact(what: &str, output: &[f32], input: &[f32], weights: &[f32], tolerance: f64) {
    for (outputs, row) in output.chunks(WIDTH).zip(input.chunks(DEPTH)) {
        for (got, weights) in outputs.iter().zip(weights.chunks(DEPTH)) {
            let exact: f64 = row.iter().zip(weights).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum();
            assert!((f64::from(*got) - exact).abs() < tolerance, "{what}: {got} for {exact}");
        }
    }
}

#[test]
fn without_int16_a_row_has_the_same_result_in_a_step_of_any_size() {
    let mut random = fastrand::Rng::with_seed(1);
    let [values, input] = [WIDTH, ROWS].map(|rows| Vec::from_iter((0..rows * DEPTH).map(|_| random.f32() - 0.5)));
    for mut cpu in cpus() {
        for packing in formats() {
            let what = format!("{}, {packing:?}", cpu.instructions());
            let (weights, rounded) = load(&mut cpu, packing, &values);
            let all = multiply(&mut cpu, weights, &input);
            // The sums are about 4, and an input of 8 bits moves them by about 0.016.
            assert_near_exact(&what, &all, &input, &rounded, if packing.is_some() { 0.1 } else { 1e-3 });
            for first in (1..=17).chain([40]).map(|rows| ROWS - rows) {
                let some = multiply(&mut cpu, weights, &input[first * DEPTH..]);
                assert!(some == all[first * WIDTH..], "{what}, {} rows", ROWS - first);
            }
        }
    }
}

/// A decoder's first token has a few activations that are thousands of times the rest.
#[test]
fn int16_errs_by_the_lengths_of_the_rows_even_with_an_outlier() {
    let mut random = fastrand::Rng::with_seed(2);
    let [values, mut input] = [WIDTH, ROWS].map(|rows| Vec::from_iter((0..rows * DEPTH).map(|_| random.f32() - 0.5)));
    input[7] = 3000.0;
    for mut cpu in cpus() {
        let (weights, rounded) = load(&mut cpu, None, &values);
        let output = multiply_allowing(&mut cpu, weights, &input, true);
        // A row's length is about 14, and the outlier's 3,000. These bounds are six deviations.
        assert_near_exact(cpu.instructions(), &output[WIDTH..], &input[DEPTH..], &rounded, 0.016);
        assert_near_exact(cpu.instructions(), &output[..WIDTH], &input[..DEPTH], &rounded, 3.3);
        assert_eq!(output == multiply(&mut cpu, weights, &input), cpu.instructions() == "portable");
    }
}

/// AVX2 keeps sums of byte products in 16 bits for as long as they fit.
#[test]
fn the_largest_codes_do_not_overflow_the_sums() {
    for mut cpu in cpus() {
        for packing in formats() {
            let (weights, rounded) = load(&mut cpu, packing, &vec![0.75; WIDTH * DEPTH]);
            for (rows, value) in [(1, 1.0), (5, -1.0), (40, 1.0)] {
                let (what, input) = (format!("{}, {packing:?}", cpu.instructions()), vec![value; rows * DEPTH]);
                assert_near_exact(&what, &multiply(&mut cpu, weights, &input), &input, &rounded, 0.05);
            }
        }
    }
}
