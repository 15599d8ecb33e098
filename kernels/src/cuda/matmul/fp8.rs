//! W8A8 products through cuBLASLt: FP8 weights, by an input that is quantised to FP8 too.
//!
//! cuBLASLt takes row-major matrices. So the codes and scales of the input and of the weights are first written to
//! [`MatMul::dequantized`], the scratch space that otherwise holds dequantised weights.

use std::ops::Range;

use cudarc::driver::sys::CUdeviceptr;

use crate::cuda::blas::{BlasLt, Fp8Matrix, Fp8Product, ScaleMode};
use crate::cuda::launch::{THREADS, VEC, launch};
use crate::cuda::matmul_choices::{Fp8Scales, InputScale, SmallProducts, WeightScales, shape};
use crate::cuda::module::Grid;
use crate::cuda::product::{equal_parts, from_column};
use crate::cuda::state::Cuda;
use crate::cuda::variant::{STRIP, WARP};
use crate::{Encoding, Error, MatMul, PANEL, Result, Tensor};

/// `auto`, `always` or `never`.
const SETTING: &str = "SHARDWRIGHT_FP8_PRODUCTS";
/// A smaller product is bound by reading the weights, which our kernel does once and this path twice.
pub const LEAST_FP8_TOKENS: usize = 33;
const FIRST_COMPUTE: u32 = 89;
/// Only on this architecture does cuBLASLt take f32 scales at a finer grain than one for each matrix.
const HOPPER: u32 = 90;
/// The side of a block of weights, and the length of a group, that cuBLASLt can scale.
pub const FP8_BLOCK: usize = 128;
/// With groups or blocks, cuBLASLt takes tokens in multiples of this.
const TOKEN_MULTIPLE: usize = 4;
const ALIGNMENT: usize = 256;

/// `matmul.cu` has the same values.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Quantize {
    Static,
    Tensor,
    Token,
    Group,
    /// Only finds each token's largest value, for `Tensor`.
    Measure,
}

/// `matmul.cu` has the same layout.
#[repr(C)]
struct QuantizeArgument {
    input: CUdeviceptr,
    codes: CUdeviceptr,
    scales: CUdeviceptr,
    depth: u32,
    mode: Quantize,
    static_scale: f32,
    by_group: u32,
}

/// How cuBLASLt is given the scales.
#[derive(Clone, Copy, PartialEq)]
enum Scaling {
    /// A product for each of the stacked tensors.
    Scalars,
    OuterVectors,
    /// It is given none, and our kernel scales the output.
    Afterwards,
    Groups,
    Blocks,
}

impl Scaling {
    fn is_by_group(self) -> bool {
        matches!(self, Self::Groups | Self::Blocks)
    }
}

/// How one product runs in FP8.
pub(super) struct Fp8Plan<'a> {
    library: &'a BlasLt,
    pub scales: &'a Fp8Scales,
    scaling: Scaling,
    room: Tensor,
    /// The scratch space for one row of the input or the weights: its codes, a scale for each group, and its maximum.
    row_bytes: usize,
    /// The weights are cut at multiples of so many rows.
    row_multiple: usize,
}

impl Cuda {
    /// Lists the weights that may be multiplied in FP8, replacing any earlier list. FP8 is used for a shape only after
    /// [`tune_fp8`](Self::tune_fp8) has chosen it.
    pub fn offer_fp8(&mut self, matrices: Vec<(Tensor, Fp8Scales)>) -> Result<()> {
        let setting = std::env::var_os(SETTING).unwrap_or_default();
        let (compute, fp8) = (self.module.variant.compute, &mut self.products.fp8);
        fp8.scales = matrices.into_iter().map(|(weights, scales)| (weights.offset, scales)).collect();
        fp8.chosen.clear();
        (fp8.is_forced, fp8.is_assumed) = (setting == "always", false);
        let refusal = match setting.to_str() {
            Some("never") => format!("{SETTING} is never"),
            Some("" | "auto" | "always") if compute < FIRST_COMPUTE => {
                format!("sm_{compute} has no FP8 tensor cores, which start at sm_{FIRST_COMPUTE}")
            }
            Some("" | "auto") if self.products.small != SmallProducts::Fastest => "--matmul is pinned".to_owned(),
            Some("" | "auto" | "always") => {
                if fp8.library.is_none() && fp8.refusal.get().is_none() {
                    self.context.enter()?;
                    match BlasLt::new() {
                        Ok(library) => fp8.library = Some(library),
                        Err(error) => self.give_up_fp8(&error),
                    }
                }
                return Ok(());
            }
            _ => {
                let problem = format!("{setting:?} is none of auto, always and never");
                return Err(Error::Setting { variable: SETTING, problem });
            }
        };
        self.refuse_fp8(refusal);
        Ok(())
    }

    /// Uses FP8 without a trial, until the next [`offer_fp8`](Self::offer_fp8). FP8 usually takes more launches, so
    /// this is how the memory of graphs is measured.
    pub fn assume_fp8(&mut self) {
        self.products.fp8.is_assumed = true;
    }

    /// Turns FP8 products off for good. The first reason given is the one reported.
    pub fn refuse_fp8(&self, reason: String) {
        self.products.fp8.refusal.get_or_init(|| reason);
    }

    /// Why `op` does not run in FP8. None if it does.
    pub fn why_not_fp8(&self, op: MatMul) -> Option<&str> {
        match (self.fp8_plan(op), self.products.fp8.chosen.get(&shape(op))) {
            (Err(reason), _) => Some(reason),
            (Ok(_), None) if !self.products.fp8.is_assumed => Some("it has not been tried at this size"),
            (Ok(_), Some(false)) => Some("it is slower"),
            (Ok(_), _) => None,
        }
    }

    pub(super) fn give_up_fp8(&self, fault: &dyn std::fmt::Display) {
        tracing::warn!("FP8 products have failed, so activations keep 16 bits on this GPU: {fault}");
        self.refuse_fp8(fault.to_string());
    }

    pub(super) fn fp8_plan(&self, op: MatMul) -> Result<Fp8Plan<'_>, &str> {
        let (fp8, is_hopper) = (&self.products.fp8, self.module.variant.compute == HOPPER);
        if let Some(reason) = fp8.refusal.get() {
            return Err(reason);
        }
        let packing = op.weights.packing.filter(|packing| packing.encoding == Encoding::Fp8);
        let (Some(library), Some(scales), Some(packing)) = (&fp8.library, fp8.scales.get(&op.weights.offset), packing)
        else {
            return Err("the weights are not FP8");
        };
        let scaling = match (&scales.weights, scales.input) {
            (WeightScales::Blocks, _) => Scaling::Blocks,
            (WeightScales::Groups, _) | (_, InputScale::Group) => Scaling::Groups,
            (WeightScales::Tensors(_), InputScale::Static(_) | InputScale::Tensor) => Scaling::Scalars,
            _ if is_hopper && fp8.takes_outer_vectors.get() != Some(false) => Scaling::OuterVectors,
            _ => Scaling::Afterwards,
        };
        let depth = op.weights.columns;
        let (row_bytes, row_multiple) =
            (depth + 4 * ((depth / FP8_BLOCK).max(1) + 1), if scaling == Scaling::Blocks { FP8_BLOCK } else { PANEL });
        let starts_panels = match &scales.weights {
            WeightScales::Tensors(parts) => parts.iter().all(|rows| rows.start.is_multiple_of(PANEL)),
            _ => true,
        };
        match op.dequantized.filter(|room| room.bytes() / 2 >= row_multiple * row_bytes + 2 * ALIGNMENT) {
            _ if op.input.rows < LEAST_FP8_TOKENS => Err("the batch is small"),
            _ if scaling.is_by_group() && !is_hopper => Err("cuBLASLt scales groups and blocks only on sm_90"),
            _ if scaling.is_by_group() && packing.group != FP8_BLOCK as u64 => {
                Err("cuBLASLt scales groups of 128 columns, and this matrix has smaller ones")
            }
            _ if !(starts_panels && op.weights.rows.is_multiple_of(PANEL) && op.output.is_aligned()) => {
                Err("cuBLASLt needs rows that are aligned to 16 bytes")
            }
            None => Err("the workspace is too small"),
            Some(room) => Ok(Fp8Plan { library, scales, scaling, room, row_bytes, row_multiple }),
        }
    }

    pub(super) fn multiply_in_fp8(&self, op: MatMul) -> Result<()> {
        let plan = self.fp8_plan(op).map_err(|reason| Error::InvalidOp(format!("{op:?} in FP8: {reason}")))?;
        let (outcome, known) = (self.multiply_in_chunks(&plan, op), &self.products.fp8.takes_outer_vectors);
        if plan.scaling == Scaling::OuterVectors && known.get().is_none() {
            known.set(Some(outcome.is_ok()));
            if let Err(error) = outcome {
                tracing::warn!("cuBLASLt takes no scale for each row ({error}), so FP8 products are scaled afterwards");
                return self.multiply_in_fp8(op);
            }
        }
        outcome
    }

    /// Takes as many tokens at a time as fill half of the scratch space, and as many rows of the weights as fill the
    /// rest.
    fn multiply_in_chunks(&self, plan: &Fp8Plan, op: MatMul) -> Result<()> {
        let (all, depth) = (op.input.rows, op.input.columns);
        let whole = if plan.scaling.is_by_group() { all / TOKEN_MULTIPLE * TOKEN_MULTIPLE } else { all };
        let (start, bytes) = (self.arena.address(plan.room), plan.room.bytes());
        // Lays out the codes and then the scales of `rows` rows, from byte `at`. Also returns where they end.
        let place = |at: usize, rows: usize| {
            let codes = at.next_multiple_of(ALIGNMENT);
            let scales = (codes + rows * depth).next_multiple_of(ALIGNMENT);
            let matrix =
                Fp8Matrix { codes: start + codes as u64, rows, scales: start + scales as u64, mode: ScaleMode::Scalar };
            (matrix, scales + rows * (plan.row_bytes - depth))
        };
        let rows_within = |bytes: usize| (bytes - 2 * ALIGNMENT) / plan.row_bytes;
        for tokens in equal_parts(whole, rows_within(bytes / 2), TOKEN_MULTIPLE) {
            let (input, used) = place(0, tokens.len());
            self.quantize(plan, op.input.part(tokens.clone()), input)?;
            for rows in equal_parts(op.weights.rows, rows_within(bytes - used), plan.row_multiple) {
                let (weights, _) = place(used, rows.len());
                self.unpack(plan.scaling, op.weights.part(rows.clone()), weights)?;
                self.multiply_codes(plan, [input, weights], depth, rows, op.output.part(tokens.clone()))?;
            }
        }
        if whole < all {
            let (input, output) = (op.input.part(whole..all), op.output.part(whole..all));
            self.multiply_by_own_kernel(MatMul { input, output, ..op })?;
        }
        Ok(())
    }

    fn quantize(&self, plan: &Fp8Plan, input: Tensor, into: Fp8Matrix) -> Result<()> {
        let (modes, static_scale): (&[Quantize], f32) = match plan.scales.input {
            InputScale::Static(scale) => (&[Quantize::Static], scale),
            InputScale::Tensor => (&[Quantize::Measure, Quantize::Tensor], 0.0),
            InputScale::Token => (&[Quantize::Token], 0.0),
            InputScale::Group => (&[Quantize::Group], 0.0),
        };
        let threads = input.columns.div_ceil(8).next_multiple_of(WARP).min(THREADS);
        modes.iter().try_for_each(|&mode| {
            let argument = QuantizeArgument {
                input: self.arena.address(input),
                codes: into.codes,
                scales: into.scales,
                depth: input.columns as u32,
                mode,
                static_scale,
                by_group: plan.scaling.is_by_group().into(),
            };
            // SAFETY: the list follows the kernel's signature, and the caller has placed `into` in the scratch space.
            unsafe { launch!(self, c"quantize_fp8", Grid::new(input.rows, 1, threads); argument) }
        })
    }

    fn unpack(&self, scaling: Scaling, weights: Tensor, into: Fp8Matrix) -> Result<()> {
        // How many rows share a scale, and the strides of the scales by row and by group.
        let [shared, row_stride, group_stride] = match scaling {
            Scaling::Blocks => [FP8_BLOCK, (weights.columns / FP8_BLOCK).next_multiple_of(4), 1],
            Scaling::Groups => [1, 1, weights.rows],
            _ => [1, 1, 0],
        }
        .map(|count| count as u32);
        let grid = Grid::new(weights.rows.div_ceil(STRIP), weights.columns.div_ceil(THREADS / WARP * 64), THREADS);
        // SAFETY: the list follows the kernel's signature, and the caller has placed `into` in the scratch space.
        unsafe {
            launch!(self, c"unpack_fp8", grid;
                self.weights_argument(weights), into.codes, into.scales, shared, row_stride, group_stride)
        }
    }

    /// Fills these `columns` of `output`, one for each row of the weights.
    fn multiply_codes(
        &self,
        plan: &Fp8Plan,
        [input, weights]: [Fp8Matrix; 2],
        depth: usize,
        columns: Range<usize>,
        output: Tensor,
    ) -> Result<()> {
        let multiply = |part: Range<usize>, [input_mode, mode]: [ScaleMode; 2], factor: f32| {
            let skipped = (part.start - columns.start) as u64;
            let (codes, scales) = (weights.codes + skipped * depth as u64, weights.scales + skipped * 4);
            let product = Fp8Product {
                input: Fp8Matrix { mode: input_mode, ..input },
                weights: Fp8Matrix { codes, rows: part.len(), scales, mode },
                depth,
                factor,
                output: self.arena.address(from_column(output, part.start)),
                output_stride: output.columns,
                element: output.element,
            };
            // SAFETY: the operands are in the scratch space, and the output is part of a validated op's.
            unsafe { plan.library.multiply(&self.context, &self.blas, product) }
        };
        match (plan.scaling, &plan.scales.weights) {
            (Scaling::Scalars, WeightScales::Tensors(parts)) => parts
                .iter()
                .map(|part| part.start.max(columns.start)..part.end.min(columns.end))
                .filter(|part| !part.is_empty())
                .try_for_each(|part| multiply(part, [ScaleMode::Scalar; 2], 1.0)),
            (Scaling::OuterVectors, _) => multiply(columns.clone(), [ScaleMode::OuterVector; 2], 1.0),
            (Scaling::Groups, _) => multiply(columns.clone(), [ScaleMode::Groups; 2], 1.0),
            (Scaling::Blocks, _) => multiply(columns.clone(), [ScaleMode::Groups, ScaleMode::Blocks], 1.0),
            (Scaling::Afterwards | Scaling::Scalars, _) => {
                // cuBLASLt divides its sums by this, so that they cannot overflow an f16 output before they are scaled.
                let overflow_scale = (4 * depth.next_power_of_two()) as f32;
                multiply(columns.clone(), [ScaleMode::Unscaled; 2], overflow_scale.recip())?;
                let grid = Grid::new(input.rows, columns.len().div_ceil(VEC * THREADS), THREADS);
                let sums = self.f32_or_half_argument(from_column(output, columns.start));
                // SAFETY: the list follows the kernel's signature, and it touches only what the product just did.
                unsafe {
                    launch!(self, c"rescale_fp8", grid; sums, output.columns as u32,
                        columns.len() as u32, input.scales, weights.scales, overflow_scale)
                }
            }
        }
    }
}
