//! Turns a parameter into one rank's matrix, and into the rectangles of the checkpoint that fill it.

use std::ops::Range;

use shardwright_ops::{Bytes, Element, Packing, Region, Tensor};

use super::shard::{Shard, width};
use super::workspace::Cursor;
use crate::config::ModelConfig;
use crate::format::{Format, Formats};
use crate::parameter::{Axis, CheckpointTensor, Parameter, Part, Storage};
use crate::spec::{Dimensions, HeadShape, LayerSpec, Mixer, Mlp};

/// One rank's part of a parameter. A vector has one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    pub tensor: Tensor,
    /// The rows are those of so many experts or heads, one after another. A dense matrix counts as one.
    pub experts: usize,
}

impl Matrix {
    pub fn region(self) -> Region {
        Region { offset: self.tensor.offset, bytes: self.tensor.bytes() as u64 }
    }
}

/// A rectangle of a checkpoint tensor, and the arena offset at which its rows go.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorSlice {
    pub name: String,
    /// The whole tensor's shape in the checkpoint.
    pub shape: Vec<u64>,
    pub rows: Range<u64>,
    pub columns: Range<u64>,
    pub offset: u64,
    /// 16 bits, or f32 for a vector that must not be rounded.
    pub element: Element,
    pub packing: Option<Packing>,
    /// The arena has the rectangle's columns as rows. Not with a `packing`.
    pub is_transposed: bool,
    /// Set if the checkpoint has it quantised, and it stays so.
    pub format: Option<Format>,
}

impl TensorSlice {
    /// In the arena.
    pub fn bytes(&self) -> Bytes {
        bytes(width(&self.rows), width(&self.columns), self.element, self.packing)
    }
}

fn bytes(rows: u64, columns: u64, element: Element, packing: Option<Packing>) -> Bytes {
    packing.map_or(Bytes(element.bytes() as u64) * rows * columns, |packing| packing.bytes(rows, columns))
}

/// Resolves axes to numbers, for one rank and one layer.
pub(super) struct Axes<'a> {
    pub model: &'a ModelConfig,
    pub shard: &'a Shard,
    /// None outside the layers.
    pub layer: Option<&'a LayerSpec>,
    pub formats: &'a Formats,
}

/// What a rank takes of a tensor's rows, or of its columns.
struct Runs {
    /// The length in the checkpoint.
    all: u64,
    own: Vec<Range<u64>>,
}

impl Runs {
    fn length(&self) -> u64 {
        self.own.iter().map(width).sum()
    }
}

impl Axes<'_> {
    pub fn place(&self, cursor: &mut Cursor, parameter @ Parameter(tensors, storage): &Parameter) -> Matrix {
        let sizes =
            tensors.iter().map(|tensor| self.runs(tensor)).map(|[rows, columns]| (rows.length(), columns.length()));
        let (rows, count) = sizes.fold((0, 0), |(all, count), (rows, columns)| (all + rows, count + rows * columns));
        let (experts, heads) = (width(&self.experts_of(parameter)), width(&self.shard.heads));
        let (matrices, rows, columns) = match storage {
            Storage::Matrix | Storage::Small => (experts, experts * rows, count / rows),
            Storage::Flat | Storage::Exact => (1, 1, experts * count),
            Storage::PerHead { is_transposed: false } => (heads, rows, count / rows),
            Storage::PerHead { is_transposed: true } => (heads, heads * count / rows, rows / heads),
        };
        let element = if *storage == Storage::Exact { Element::F32 } else { Element::Half(self.model.dtype) };
        let packing = self.packing(parameter);
        let offset = cursor.take(bytes(rows, columns, element, packing)).offset;
        let tensor = Tensor { offset, rows: rows as usize, columns: columns as usize, element, packing };
        Matrix { tensor, experts: matrices as usize }
    }

    pub fn slices(&self, prefix: &str, parameter: &Parameter, matrix: Matrix) -> Vec<TensorSlice> {
        let (mut slices, Tensor { mut offset, element, packing, .. }) = (Vec::new(), matrix.tensor);
        let format = packing.and(self.model.format(self.formats, parameter));
        let is_transposed = parameter.1 == Storage::PerHead { is_transposed: true };
        let tensors = Vec::from_iter(parameter.0.iter().map(|tensor| (tensor, self.runs(tensor))));
        for expert in self.experts_of(parameter) {
            for (tensor, [rows, columns]) in &tensors {
                let name = format!("{prefix}{}", tensor.name.replace('*', &expert.to_string()));
                let shape = if tensor.rows.is_empty() { vec![columns.all] } else { vec![rows.all, columns.all] };
                for rows in rows.own.iter().cloned() {
                    let (name, shape, columns) = (name.clone(), shape.clone(), columns.own[0].clone());
                    let slice =
                        TensorSlice { name, shape, rows, columns, offset, element, packing, is_transposed, format };
                    offset += slice.bytes().0;
                    slices.push(slice);
                }
            }
        }
        slices
    }

    /// Those of the rows and of the columns. A vector has one row.
    fn runs(&self, tensor: &CheckpointTensor) -> [Runs; 2] {
        let columns = std::slice::from_ref(&tensor.columns);
        if tensor.rows.is_empty() {
            return [self.along(tensor, &[Axis::Whole(1)], Part::All), self.along(tensor, columns, tensor.part)];
        }
        [self.along(tensor, &tensor.rows, tensor.part), self.along(tensor, columns, Part::All)]
    }

    fn along(&self, tensor: &CheckpointTensor, axes: &[Axis], part: Part) -> Runs {
        let mut runs = Runs { all: if let Part::Run { start, .. } = part { start } else { 0 }, own: Vec::new() };
        for axis in axes {
            let (all, own) = self.of(tensor, *axis);
            match (part, *axis) {
                (Part::OfEachHead { start, length }, Axis::PerHead(each) | Axis::PerKeyHead(each)) => {
                    runs.own.extend(own.step_by(each as usize).map(|head| head + start..head + start + length));
                }
                _ => runs.own.push(runs.all + own.start..runs.all + own.end),
            }
            runs.all += all;
        }
        if let Part::Run { all, .. } = part { Runs { all, ..runs } } else { runs }
    }

    /// The axis's whole length, and this rank's part of it.
    fn of(&self, tensor: &CheckpointTensor, axis: Axis) -> (u64, Range<u64>) {
        let Self { model, shard, layer, .. } = *self;
        let dimensions @ Dimensions { max_positions, first_position, token_types, buckets, .. } = model.spec.dimensions;
        let (whole, shape) = (|all| (all, 0..all), self.shape());
        let times = |each: u64, all: u64, own: Range<u64>| (all * each, own.start * each..own.end * each);
        match axis {
            Axis::Query => times(shape.head_dim, model.heads, shard.attention(model, shape).queries),
            Axis::KeyValue => times(shape.head_dim, shape.kv_heads, shard.attention(model, shape).kv),
            Axis::PerHead(each) => times(each, model.heads, shard.attention(model, shape).queries),
            Axis::PerKeyHead(each) => {
                let heads = model.recurrent_heads().map_or(0, |heads| heads.key_heads as u64);
                times(each, heads, shard.part_of(heads))
            }
            Axis::Mlp => self.mlp_of(tensor).map_or(whole(0), |mlp| (mlp.width, shard.mlp(model, mlp))),
            Axis::Vocab => (model.vocab, shard.vocab.clone()),
            Axis::DraftVocab => (model.scored_vocab(), shard.part_of(model.scored_vocab())),
            Axis::Hidden => whole(model.hidden),
            Axis::Head => whole(shape.head_dim),
            Axis::Expert => whole(layer.and_then(|layer| layer.ffn.experts()).map_or(1, |experts| experts.count)),
            Axis::Position => (first_position + max_positions, dimensions.position_rows(max_positions)),
            Axis::TokenType => whole(token_types),
            Axis::Bucket => whole(buckets),
            Axis::Whole(all) => whole(all),
        }
    }

    /// The experts', or else the dense one.
    fn mlp_of(&self, tensor: &CheckpointTensor) -> Option<&Mlp> {
        let ffn = &self.layer?.ffn;
        ffn.dense().filter(|_| !tensor.name.contains('*')).or(ffn.mlp())
    }

    fn shape(&self) -> HeadShape {
        self.model.shape_of(self.layer.map_or(&Mixer::None, |layer| &layer.mixer))
    }

    /// This rank's. Any other parameter counts as one expert's.
    fn experts_of(&self, parameter: &Parameter) -> Range<u64> {
        let experts = self.layer.and_then(|layer| layer.ffn.experts()).filter(|_| parameter.is_of_experts());
        experts.map_or(0..1, |experts| self.shard.experts(experts.count))
    }

    fn packing(&self, parameter: &Parameter) -> Option<Packing> {
        let unit = match parameter.0[0].columns {
            Axis::Query => self.model.least_kv_heads(self.shape()) * self.shape().head_dim,
            Axis::PerHead(each) | Axis::PerKeyHead(each) => each,
            Axis::Mlp => self.model.mlp_unit(self.mlp_of(&parameter.0[0])?),
            columns => self.of(&parameter.0[0], columns).0,
        };
        self.model.packing(self.formats, parameter, unit)
    }
}
