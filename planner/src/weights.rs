//! Where one rank's weights lie in its arena, and which part of the checkpoint fills each.

use std::ops::Range;

use crate::layout::Cursor;
use crate::shard::width;
use crate::tensors::{Axis, Stack, Tensor};
use crate::{Bytes, Dtype, ModelConfig, Packing, Region, Shard};

/// A matrix in the arena: row-major and 16-bit, unless it has a `packing`. A vector has one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    pub region: Region,
    pub rows: u64,
    pub columns: u64,
    /// The rows are those of so many experts, one after another. A dense matrix counts as one.
    pub experts: u64,
    pub packing: Option<Packing>,
    tensors: Stack,
}

impl Matrix {
    pub fn tensor(self, dtype: Dtype) -> shardwright_ops::Result<shardwright_ops::Tensor> {
        let (region, rows, columns) = (self.region, self.rows as usize, self.columns as usize);
        match self.packing {
            Some(packing) => shardwright_ops::Tensor::packed(region, rows, columns, dtype, packing),
            None => shardwright_ops::Tensor::new(region, rows, columns, shardwright_ops::Element::Half(dtype)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerWeights {
    pub attention_norm: Matrix,
    pub qkv: Matrix,
    pub qkv_bias: Option<Matrix>,
    /// The norm of each query head, and then that of each key head.
    pub head_norms: Option<Matrix>,
    pub attention_output: Matrix,
    /// Normalises the output of attention before it is added to the residual.
    pub attention_update_norm: Option<Matrix>,
    pub mlp_norm: Matrix,
    /// Scores the experts. Every rank has all of it.
    pub router: Option<Matrix>,
    pub gate_up: Matrix,
    pub down: Matrix,
    pub mlp_update_norm: Option<Matrix>,
}

impl LayerWeights {
    fn matrices(self) -> impl Iterator<Item = Matrix> {
        [
            Some(self.attention_norm),
            Some(self.qkv),
            self.qkv_bias,
            self.head_norms,
            Some(self.attention_output),
            self.attention_update_norm,
            Some(self.mlp_norm),
            self.router,
            Some(self.gate_up),
            Some(self.down),
            self.mlp_update_norm,
        ]
        .into_iter()
        .flatten()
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
    pub packing: Option<Packing>,
}

impl TensorSlice {
    /// In the arena.
    pub fn bytes(&self) -> Bytes {
        bytes(width(&self.rows), width(&self.columns), self.packing)
    }
}

fn bytes(rows: u64, columns: u64, packing: Option<Packing>) -> Bytes {
    packing.map_or(Bytes(Dtype::BYTES) * rows * columns, |packing| packing.bytes(rows, columns))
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
        let embedding = extents.place(&mut cursor, model.tensors.embedding);
        let final_norm = extents.place(&mut cursor, model.tensors.final_norm);
        let head = if model.tied_embeddings { embedding } else { extents.place(&mut cursor, model.tensors.head) };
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

    /// All that this rank reads from the checkpoint. A fused tensor has a slice for each of its parts.
    pub fn slices(&self) -> impl Iterator<Item = TensorSlice> + '_ {
        let tensors = self.extents.model.tensors;
        self.by_layer().flat_map(move |(layer, matrix)| {
            let layer = layer.map(|index| format!("{}.{index}.", tensors.layers)).unwrap_or_default();
            self.extents.slices(&format!("{}{layer}", tensors.prefix), matrix)
        })
    }

    /// The names of the embedding and of the head, if they are one tensor.
    pub fn tied_names(&self) -> Option<[String; 2]> {
        let ModelConfig { tensors, tied_embeddings, .. } = self.extents.model;
        let name = |stack: Stack| format!("{}{}", tensors.prefix, stack[0].name);
        tied_embeddings.then(|| [tensors.embedding, tensors.head].map(name))
    }

    /// Whether a checkpoint may hold this tensor although it is not loaded.
    pub fn leaves_out(&self, name: &str) -> bool {
        // Old checkpoints store RoPE's frequencies, which the config determines.
        name.ends_with("rotary_emb.inv_freq")
            || self.extents.model.tensors.unused.iter().any(|start| name.starts_with(start))
    }

    fn by_layer(&self) -> impl Iterator<Item = (Option<u64>, Matrix)> + '_ {
        let untied_head = (self.head != self.embedding).then_some(self.head);
        let outer = [self.embedding, self.final_norm].into_iter().chain(untied_head).map(|matrix| (None, matrix));
        let of_layer = |index| self.layer(index).matrices().map(move |matrix| (Some(index), matrix));
        outer.chain((0..self.layers).flat_map(of_layer))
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
            Axis::Head => (model.head_dim, 0..model.head_dim),
            Axis::Expert => (self.experts(), 0..self.experts()),
            Axis::Mlp => (model.intermediate, shard.mlp.clone()),
            Axis::Vocab => (model.vocab, shard.vocab.clone()),
        }
    }

    fn experts(&self) -> u64 {
        self.model.experts.map_or(1, |experts| experts.count)
    }

    fn place(&self, cursor: &mut Cursor, tensors: Stack) -> Matrix {
        let own = |axis: &Axis| width(&self.of(*axis).1);
        let experts = if tensors[0].name.contains('*') { self.experts() } else { 1 };
        let (rows, columns) = match tensors.iter().flat_map(|tensor| tensor.rows).map(own).sum::<u64>() {
            0 => (1, tensors.iter().map(|vector| own(&vector.columns)).sum()),
            rows => (experts * rows, own(&tensors[0].columns)),
        };
        let packing = self.packing(&tensors[0]);
        Matrix { region: cursor.take(bytes(rows, columns, packing)), rows, columns, experts, packing, tensors }
    }

    /// Vectors and routers are small, and stay at 16 bits.
    fn packing(&self, tensor: &Tensor) -> Option<Packing> {
        match (tensor.rows, tensor.columns) {
            ([] | [Axis::Expert], _) => None,
            ([Axis::Vocab], _) => self.model.vocabulary_packing(),
            (_, Axis::Query) => self.model.layer_packing(self.model.head_dim),
            (_, columns) => self.model.layer_packing(self.of(columns).0),
        }
    }

    fn place_layer(&self, cursor: &mut Cursor) -> LayerWeights {
        let (tensors, mut place) = (self.model.tensors, |stack| self.place(cursor, stack));
        LayerWeights {
            attention_norm: place(tensors.attention_norm),
            qkv: place(tensors.qkv),
            qkv_bias: tensors.qkv_bias.map(&mut place),
            head_norms: tensors.head_norms.map(&mut place),
            attention_output: place(tensors.attention_output),
            attention_update_norm: tensors.attention_update_norm.map(&mut place),
            mlp_norm: place(tensors.mlp_norm),
            router: tensors.router.map(&mut place),
            gate_up: place(tensors.gate_up),
            down: place(tensors.down),
            mlp_update_norm: tensors.mlp_update_norm.map(&mut place),
        }
    }

    fn slices(&self, prefix: &str, matrix: Matrix) -> Vec<TensorSlice> {
        let (mut slices, mut offset) = (Vec::new(), matrix.region.offset);
        for expert in 0..matrix.experts {
            for tensor in matrix.tensors {
                let name = format!("{prefix}{}", tensor.name.replace('*', &expert.to_string()));
                let ((all_rows, own_rows), (all_columns, columns)) = (self.rows(tensor), self.of(tensor.columns));
                let shape: Vec<u64> = all_rows.into_iter().chain([all_columns]).collect();
                for rows in own_rows {
                    let (name, shape, columns) = (name.clone(), shape.clone(), columns.clone());
                    let slice = TensorSlice { name, shape, rows, columns, offset, packing: matrix.packing };
                    offset += slice.bytes().0;
                    slices.push(slice);
                }
            }
        }
        slices
    }

    /// The tensor's row count unless it is a vector, and this rank's rows in each of its parts.
    fn rows(&self, tensor: &Tensor) -> (Option<u64>, Vec<Range<u64>>) {
        if tensor.rows.is_empty() {
            return (None, std::iter::once(0..1).collect());
        }
        let (mut start, mut parts) = (0, Vec::new());
        for (all, own) in tensor.rows.iter().map(|axis| self.of(*axis)) {
            parts.push(start + own.start..start + own.end);
            start += all;
        }
        (Some(start), parts)
    }
}
