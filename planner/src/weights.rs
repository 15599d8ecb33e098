//! Where one rank's weights lie in its arena, and which part of the checkpoint fills each.

use std::ops::Range;

use crate::layout::Cursor;
use crate::shard::width;
use crate::{Bytes, Dtype, ModelConfig, Region, Shard, llama};

/// What a tensor's dimension counts, which decides how it is split.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Axis {
    Hidden,
    Query,
    KeyValue,
    Mlp,
    Vocab,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Tensor {
    name: &'static str,
    rows: Option<Axis>,
    columns: Axis,
}

impl Tensor {
    pub const fn matrix(name: &'static str, rows: Axis, columns: Axis) -> Self {
        Self { name, rows: Some(rows), columns }
    }

    pub const fn vector(name: &'static str, length: Axis) -> Self {
        Self { name, rows: None, columns: length }
    }
}

/// A row-major 16-bit matrix in the arena. A vector has one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    pub region: Region,
    pub rows: u64,
    pub columns: u64,
    tensors: &'static [Tensor],
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerWeights {
    pub attention_norm: Matrix,
    pub qkv: Matrix,
    pub attention_output: Matrix,
    pub mlp_norm: Matrix,
    pub gate_up: Matrix,
    pub down: Matrix,
}

/// A rectangle of a checkpoint tensor, and the arena offset at which its rows are packed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorSlice {
    pub name: String,
    /// The whole tensor's shape in the checkpoint.
    pub shape: Vec<u64>,
    pub rows: Range<u64>,
    pub columns: Range<u64>,
    pub offset: u64,
}

/// One rank's weights. They start the arena.
#[derive(Clone, Debug, PartialEq)]
pub struct Weights {
    pub embedding: Matrix,
    pub final_norm: Matrix,
    /// The same matrix as `embedding` when the two are tied.
    pub head: Matrix,
    extents: Extents,
    layers: u64,
    layers_start: Bytes,
    layer_bytes: Bytes,
}

impl Weights {
    pub(crate) fn new(model: &ModelConfig, shard: &Shard) -> Self {
        let extents = Extents { model: model.clone(), shard: shard.clone() };
        let mut cursor = Cursor::at(Bytes(0));
        let embedding = extents.place(&mut cursor, llama::EMBEDDING);
        let final_norm = extents.place(&mut cursor, llama::FINAL_NORM);
        let head = if model.tied_embeddings { embedding } else { extents.place(&mut cursor, llama::HEAD) };
        let layers_start = cursor.position();
        extents.place_layer(&mut cursor);
        let layer_bytes = cursor.position() - layers_start;
        Self { embedding, final_norm, head, extents, layers: model.layers, layers_start, layer_bytes }
    }

    pub fn bytes(&self) -> Bytes {
        self.layer_start(self.layers)
    }

    pub fn layer(&self, index: u64) -> LayerWeights {
        self.extents.place_layer(&mut Cursor::at(self.layer_start(index)))
    }

    /// Every matrix and vector, once.
    pub fn matrices(&self) -> impl Iterator<Item = Matrix> + '_ {
        self.by_layer().map(|(_, matrix)| matrix)
    }

    /// All that this rank reads from the checkpoint, each tensor once.
    pub fn slices(&self) -> impl Iterator<Item = TensorSlice> + '_ {
        self.by_layer().flat_map(|(layer, matrix)| {
            let prefix = layer.map(|index| format!("{}.{index}.", llama::LAYER_PREFIX));
            self.extents.slices(&prefix.unwrap_or_default(), matrix)
        })
    }

    fn by_layer(&self) -> impl Iterator<Item = (Option<u64>, Matrix)> + '_ {
        let untied_head = (self.head != self.embedding).then_some(self.head);
        let outer = [self.embedding, self.final_norm].into_iter().chain(untied_head).map(|matrix| (None, matrix));
        outer.chain((0..self.layers).flat_map(|index| {
            let LayerWeights { attention_norm, qkv, attention_output, mlp_norm, gate_up, down } = self.layer(index);
            [attention_norm, qkv, attention_output, mlp_norm, gate_up, down].map(|matrix| (Some(index), matrix))
        }))
    }

    fn layer_start(&self, index: u64) -> Bytes {
        self.layers_start + self.layer_bytes * index
    }
}

/// Resolves axes to numbers for one rank.
#[derive(Clone, Debug, PartialEq)]
struct Extents {
    model: ModelConfig,
    shard: Shard,
}

impl Extents {
    /// The axis's whole length, and this rank's part of it.
    fn of(&self, axis: Axis) -> (u64, Range<u64>) {
        let Self { model, shard } = self;
        let in_heads =
            |all: u64, own: &Range<u64>| (all * model.head_dim, own.start * model.head_dim..own.end * model.head_dim);
        match axis {
            Axis::Hidden => (model.hidden, 0..model.hidden),
            Axis::Query => in_heads(model.heads, &shard.heads),
            Axis::KeyValue => in_heads(model.kv_heads, &shard.kv_heads),
            Axis::Mlp => (model.intermediate, shard.mlp.clone()),
            Axis::Vocab => (model.vocab, shard.vocab.clone()),
        }
    }

    fn rows(&self, tensor: &Tensor) -> Range<u64> {
        tensor.rows.map_or(0..1, |axis| self.of(axis).1)
    }

    fn place(&self, cursor: &mut Cursor, tensors: &'static [Tensor]) -> Matrix {
        let rows = tensors.iter().map(|tensor| width(&self.rows(tensor))).sum();
        let columns = width(&self.of(tensors[0].columns).1);
        Matrix { region: cursor.take(Bytes(Dtype::BYTES) * rows * columns), rows, columns, tensors }
    }

    fn place_layer(&self, cursor: &mut Cursor) -> LayerWeights {
        LayerWeights {
            attention_norm: self.place(cursor, llama::ATTENTION_NORM),
            qkv: self.place(cursor, llama::QKV),
            attention_output: self.place(cursor, llama::ATTENTION_OUTPUT),
            mlp_norm: self.place(cursor, llama::MLP_NORM),
            gate_up: self.place(cursor, llama::GATE_UP),
            down: self.place(cursor, llama::DOWN),
        }
    }

    fn slices(&self, prefix: &str, matrix: Matrix) -> Vec<TensorSlice> {
        let mut next = matrix.region.offset;
        let slice = |tensor: &Tensor| {
            let (rows, offset) = (self.rows(tensor), next);
            next += width(&rows) * matrix.columns * Dtype::BYTES;
            let shape = tensor.rows.into_iter().chain([tensor.columns]).map(|axis| self.of(axis).0).collect();
            TensorSlice {
                name: format!("{prefix}{}", tensor.name),
                shape,
                rows,
                columns: self.of(tensor.columns).1,
                offset,
            }
        };
        matrix.tensors.iter().map(slice).collect()
    }
}
