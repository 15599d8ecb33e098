//! The state of a lowering, and the ops that every part of a model is made of: norms, products and all-reduces.

use std::ops::Range;

use shardwright_ops::Element::F32;
use shardwright_ops::{
    AddBias, AddLora, Bytes, Dtype, Element, Embedding, FusedAddLayerNorm, FusedAddRmsNorm, MatMul, Op, Tensor,
};

use super::instruction::{Action, Instruction, Pass, Role};
use crate::layout::rank::{BatchShape, Inputs, RankLayout};
use crate::layout::weights::Scope;
use crate::layout::workspace::{Buffer, Views};
use crate::parameter::Parameter;
use crate::spec::{LayerNorm, LayerSpec, Layers, Norm, RmsNorm, SublayerNorm};

/// NVIDIA's recommendation for Hopper, the largest of any architecture.
const CUBLAS_WORKSPACE: Bytes = Bytes::mib(32);
/// A larger matrix is dequantised a part at a time, each still large enough to fill a GPU.
const MOST_DEQUANTIZED: Bytes = Bytes::mib(128);
/// A narrower decoder's prompt is quick anyway, so it keeps results that do not depend on the size of a step.
const LEAST_INT16_HIDDEN: u64 = 512;
/// On a GPU, LoRA's shrink has room for so many rows at least, which lets a small step split its depth.
const LEAST_SHRUNK_ROWS: usize = 512;

#[derive(Clone, Copy)]
pub(super) enum LayerChoice {
    All,
    OneOfEachKind,
}

impl LayerChoice {
    pub fn of(self, layers: &Layers, own: Range<usize>) -> Vec<(usize, &LayerSpec)> {
        match self {
            Self::All => layers.within(own).collect(),
            Self::OneOfEachKind => layers.first_of_each_kind(own).collect(),
        }
    }
}

pub(super) fn stack_of(layout: &RankLayout, shape: BatchShape) -> usize {
    if shape.is_encoder { 0 } else { layout.model.spec.stacks.len() - 1 }
}

pub(super) struct Lowering<'a> {
    pub layout: &'a RankLayout,
    pub views: &'a Views<'a>,
    pub pass: Pass<'a>,
    pub layers: LayerChoice,
    pub inputs: Inputs,
    /// The one that this step runs.
    pub stack: usize,
    /// Where parameters are looked up.
    pub scope: Scope,
    /// `[tokens, hidden]`: this rank's share of a sublayer's output.
    pub partial: Tensor,
    pub instructions: Vec<Instruction>,
}

/// A sublayer's output, which the next norm adds to the residual.
#[derive(Clone, Copy, Default)]
pub(super) struct Update {
    /// `[tokens, hidden]`, summed over the ranks; or each rank's share, stacked.
    pub values: Option<Tensor>,
    /// Undoes the [overflow scale](shardwright_ops::Precision::overflow_scale).
    pub scale: f32,
    pub bias: Option<Tensor>,
    /// Applies to the update, before it is added.
    pub own_norm: Option<shardwright_ops::RmsNorm>,
    /// Applies to the residual, after the update is added.
    pub post_norm: Option<PlacedLayerNorm>,
    /// Embeddings of the positions, to be added after `post_norm`.
    pub positions: Option<Tensor>,
    pub starts_residual: bool,
    /// Multiplies the residual, after the update is added.
    pub residual_scale: Option<Tensor>,
}

impl Update {
    fn added_to(self, residual: Tensor, output: Option<Tensor>) -> FusedAddRmsNorm {
        FusedAddRmsNorm {
            residual,
            update: self.values,
            update_scale: self.scale,
            update_bias: self.bias,
            update_norm: self.own_norm,
            starts_residual: self.starts_residual,
            residual_scale: self.residual_scale,
            rows: None,
            norm: None,
            output_scale: 1.0,
            output,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct PlacedLayerNorm {
    weight: Option<Tensor>,
    bias: Option<Tensor>,
    epsilon: f32,
}

/// Which rows a norm gives, and what multiplies them.
#[derive(Clone, Copy)]
pub(super) struct NormOutput {
    pub rows: Option<Tensor>,
    /// Only with RMSNorm.
    pub scale: f32,
}

impl NormOutput {
    pub const ALL: Self = Self { rows: None, scale: 1.0 };
}

impl<'a> Lowering<'a> {
    pub fn new(
        layout: &'a RankLayout,
        views: &'a Views,
        pass: Pass<'a>,
        layers: LayerChoice,
        summed_as: Element,
    ) -> Self {
        Self {
            layout,
            views,
            pass,
            layers,
            inputs: layout.inputs_in(views, pass.shape),
            stack: stack_of(layout, pass.shape),
            scope: Scope::Embedding,
            partial: views.tensor(Buffer::Partial, pass.shape.tokens, layout.model.hidden as usize, summed_as),
            instructions: Vec::new(),
        }
    }

    /// Adds `update` to the residual, and returns that in the activation dtype, through `norm` if there is one.
    pub fn add_and_norm(&mut self, role: Role, mut update: Update, norm: Option<&Norm>, wanted: NormOutput) -> Tensor {
        let (residual, rows) = (self.residual(self.partial.rows), wanted.rows);
        let output = self.activations(Buffer::Normed, rows.map_or(residual.rows, Tensor::count), residual.columns);
        let is_done = update.post_norm.is_some();
        if let Some(post_norm) = update.post_norm {
            self.layer_norm(role, residual, update, post_norm, rows, output);
            for (table, output) in update.positions.into_iter().flat_map(|table| [(table, residual), (table, output)]) {
                self.look_up(self.inputs.positions, table, true, output);
            }
            update = Update::default();
        }
        let rms_norm = match norm {
            Some(Norm::Layer(norm)) => {
                self.layer_norm(role, residual, update, self.place(norm), rows, output);
                return output;
            }
            None if is_done => return output,
            Some(Norm::Rms(norm)) => Some(self.rms_norm(norm)),
            None => None,
        };
        let op = FusedAddRmsNorm {
            rows,
            norm: rms_norm,
            output_scale: wanted.scale,
            ..update.added_to(residual, Some(output))
        };
        self.run(role, Op::FusedAddRmsNorm(op));
        output
    }

    /// Adds `update` to the f32 `sum`, and copies that to `output` if there is one.
    pub fn add(&mut self, role: Role, sum: Tensor, update: Update, output: Option<Tensor>) {
        self.run(role, Op::FusedAddRmsNorm(update.added_to(sum, output)));
    }

    /// `scale × norm(values)`, from f32 to the activation dtype.
    pub fn normalize(&mut self, role: Role, values: Tensor, norm: &RmsNorm, scale: f32, buffer: Buffer) -> Tensor {
        let output = self.activations(buffer, values.rows, values.columns);
        let plain = FusedAddRmsNorm::plain(values, self.rms_norm(norm), output);
        self.run(role, Op::FusedAddRmsNorm(FusedAddRmsNorm { output_scale: scale, ..plain }));
        output
    }

    pub fn layer_norm(
        &mut self,
        role: Role,
        residual: Tensor,
        update: Update,
        norm: PlacedLayerNorm,
        rows: Option<Tensor>,
        output: Tensor,
    ) {
        let op = FusedAddLayerNorm {
            residual,
            update: update.values,
            update_scale: update.scale,
            update_bias: update.bias,
            weight: norm.weight,
            bias: norm.bias,
            epsilon: norm.epsilon,
            starts_residual: update.starts_residual,
            normalizes_residual: update.post_norm.is_some(),
            rows,
            output,
        };
        self.run(role, Op::FusedAddLayerNorm(op));
    }

    /// For a table that every rank has whole.
    pub fn look_up(&mut self, indices: Tensor, table: Tensor, accumulates: bool, output: Tensor) {
        let op = Embedding { tokens: indices, table, first_token: 0, scale: 1.0, accumulates, output };
        self.run(Role::EmbedTokens, Op::Embedding(op));
    }

    /// The column-parallel product: `[rows, hidden]` to `[rows, this rank's outputs]`.
    pub fn column_parallel(&mut self, role: Role, input: Tensor, parameter: &Parameter) -> Tensor {
        self.product(role, input, parameter, Buffer::Projected)
    }

    /// The same, with its f32 output in `buffer`.
    pub fn product(&mut self, role: Role, input: Tensor, parameter: &Parameter, buffer: Buffer) -> Tensor {
        let output = self.views.tensor(buffer, input.rows, self.weights(parameter).rows, F32);
        self.linear(role, input, parameter, output);
        output
    }

    /// The row-parallel product: `[tokens, this rank's inputs]` to `partial`, which still needs its all-reduce.
    pub fn row_parallel(&mut self, role: Role, input: Tensor, parameter: &Parameter) {
        self.linear(role, input, parameter, self.partial);
    }

    /// Ends a sublayer that has this norm, and this bias in its row-parallel product.
    pub fn all_reduce(&mut self, norm: &SublayerNorm, bias: Option<&Parameter>) -> Update {
        let values = self.sum_over_ranks(self.partial);
        Update { bias: self.optional(bias), ..self.update(values, norm) }
    }

    /// The output of a sublayer that has this norm.
    pub fn update(&self, values: Tensor, norm: &SublayerNorm) -> Update {
        let multiplier = self.layout.model.spec.stacks[self.stack].residual_multiplier.unwrap_or(1.0);
        Update {
            values: Some(values),
            scale: self.layout.precision().overflow_scale() * multiplier,
            own_norm: norm.of_output().map(|norm| self.rms_norm(norm)),
            post_norm: if let SublayerNorm::Post(norm) = norm { Some(self.place(norm)) } else { None },
            ..Update::default()
        }
    }

    /// Returns the sum; or each rank's share, stacked.
    pub fn sum_over_ranks(&mut self, values: Tensor) -> Tensor {
        let world_size = self.layout.shard.world_size;
        // Each rank's segment is rounded up to a whole element.
        let room = if world_size > 1 { (values.count() + world_size) * values.element.bytes() } else { 0 };
        let exchange = self.views.scratch(Buffer::Exchange, Bytes(room as u64));
        self.push(Role::AllReduce, Action::AllReduce { values, exchange });
        (self.pass.all_reduce_output)(values, exchange)
    }

    pub fn add_bias(&mut self, role: Role, values: Tensor, bias: Option<&Parameter>) {
        if let Some(bias) = self.optional(bias) {
            self.run(role, Op::AddBias(AddBias { values, bias }));
        }
    }

    /// A linear layer without its bias, and with what the step's adapters add to it.
    pub fn linear(&mut self, role: Role, input: Tensor, parameter: &Parameter, output: Tensor) {
        self.matmul(role, input, self.weights(parameter), output);
        self.add_lora(input, parameter, output);
    }

    pub fn add_lora(&mut self, input: Tensor, parameter: &Parameter, output: Tensor) {
        if !self.pass.shape.has_lora {
            return;
        }
        let weights = self.layout.lora.weights(self.scope, parameter);
        let tiles = self.layout.lora_tiles_in(self.views, self.pass.shape)[usize::from(self.scope == Scope::Head)];
        let rows = input.rows.max(if self.layout.limits.on_gpu { LEAST_SHRUNK_ROWS } else { 0 });
        let shrunk = self.views.tensor(Buffer::Shrunk, rows, weights.shape.slices() * weights.shape.max_rank, F32);
        self.run(Role::Lora, Op::AddLora(AddLora { input, weights, tiles, shrunk, output }));
    }

    pub fn matmul(&mut self, role: Role, input: Tensor, weights: Tensor, output: Tensor) {
        let mut dequantized = None;
        if self.layout.limits.on_gpu {
            self.views.scratch(Buffer::Cublas, CUBLAS_WORKSPACE);
            let at_16_bits = Bytes(Dtype::BYTES) * weights.packing.map_or(0, |_| weights.count() as u64);
            dequantized =
                weights.dequantize_buffer(self.views.scratch(Buffer::Dequantized, at_16_bits.min(MOST_DEQUANTIZED)));
        }
        let allows_int16 = self.allows_int16(role, weights);
        self.run(role, Op::MatMul(MatMul { input, weights, dequantized, allows_int16, output }));
    }

    /// With quantised weights, 16 bits are more precise than the usual 8. With others, they are faster than f32.
    fn allows_int16(&self, role: Role, weights: Tensor) -> bool {
        let (model, shape) = (&self.layout.model, self.pass.shape);
        match weights.packing {
            _ if self.layout.encodes(shape) => true,
            // An input of 8 bits would triple the error of Flan-T5's decoder, and make most of an LM head's.
            Some(_) => model.is_encoder_decoder() || role == Role::LmHead,
            // A step that only decodes stays in f32, so that drafts change no result. A router's rounding could change an expert.
            None => !shape.is_decode() && model.hidden >= LEAST_INT16_HIDDEN && role != Role::Router,
        }
    }

    pub fn rms_norm(&self, &RmsNorm { ref weight, offset, epsilon }: &RmsNorm) -> shardwright_ops::RmsNorm {
        shardwright_ops::RmsNorm { weight: self.weights(weight), offset, epsilon }
    }

    pub fn place(&self, LayerNorm { weight, bias, epsilon }: &LayerNorm) -> PlacedLayerNorm {
        PlacedLayerNorm { weight: Some(self.weights(weight)), bias: self.optional(bias.as_ref()), epsilon: *epsilon }
    }

    pub fn weights(&self, parameter: &Parameter) -> Tensor {
        self.layout.weights.matrix(self.scope, parameter).tensor
    }

    pub fn optional(&self, parameter: Option<&Parameter>) -> Option<Tensor> {
        parameter.map(|parameter| self.weights(parameter))
    }

    pub fn residual(&self, rows: usize) -> Tensor {
        self.views.tensor(Buffer::Residual, rows, self.partial.columns, F32)
    }

    pub fn activations(&self, buffer: Buffer, rows: usize, columns: usize) -> Tensor {
        self.views.tensor(buffer, rows, columns, self.layout.activations())
    }

    pub fn run(&mut self, role: Role, op: Op) {
        self.push(role, Action::Run(op));
    }

    pub fn push(&mut self, role: Role, action: Action) {
        self.instructions.push(Instruction { role, action });
    }
}
