//! Where one rank's weights lie in its arena, and which part of the checkpoint fills each.

use std::ops::Range;
use std::sync::Arc;

use shardwright_ops::{Bytes, Dtype, Element, Packing, Region, Tensor};

use super::shard::{Shard, width};
use super::workspace::Cursor;
use crate::config::ModelConfig;
use crate::parameter::{Axis, CheckpointTensor, Parameter};
use crate::spec::{Ffn, LayerSpec};

/// One rank's part of a parameter. A vector has one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    pub tensor: Tensor,
    /// The rows are those of so many experts, one after another. A dense matrix counts as one.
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

/// One rank's weights. They start the arena: the embedding, the final norm and the head, and then the layers.
#[derive(Clone, Debug, PartialEq)]
pub struct Weights {
    model: Arc<ModelConfig>,
    shard: Shard,
    /// By the parameter's name.
    outer: Vec<(&'static str, Matrix)>,
    /// The same for each kind of layer, with offsets from the start of the layer.
    kinds: Vec<Vec<(&'static str, Matrix)>>,
    /// Where each layer starts, and then where the last ends.
    layer_starts: Vec<Bytes>,
}

impl Weights {
    pub(crate) fn new(model: &Arc<ModelConfig>, shard: &Shard) -> Self {
        let place_all = |ffn, parameters: &mut dyn Iterator<Item = &Parameter>| {
            let (axes, mut cursor) = (Axes { model, shard, ffn }, Cursor(Bytes(0)));
            (Vec::from_iter(parameters.map(|each| (each.name(), axes.place(&mut cursor, each)))), cursor.0)
        };
        let (outer, outer_bytes) = place_all(None, &mut outer_parameters(model));
        let layers = &model.spec.layers;
        let (kinds, sizes): (Vec<_>, Vec<_>) =
            layers.kinds.iter().map(|layer| place_all(Some(&layer.ffn), &mut layer.parameters())).unzip();
        let mut layer_starts = vec![outer_bytes];
        for (index, kind) in layers.kind_of.iter().enumerate() {
            layer_starts.push(layer_starts[index] + sizes[*kind]);
        }
        Self { model: model.clone(), shard: shard.clone(), outer, kinds, layer_starts }
    }

    pub fn bytes(&self) -> Bytes {
        self.layer_starts[self.layer_starts.len() - 1]
    }

    /// Every matrix and vector, once.
    pub fn matrices(&self) -> impl Iterator<Item = Matrix> {
        self.parameters().map(|(layer, parameter)| self.matrix(layer.map(|(index, _)| index), parameter))
    }

    /// All that this rank reads from the checkpoint. A fused tensor has a slice for each of its parts.
    pub fn slices(&self) -> impl Iterator<Item = TensorSlice> {
        let names = self.model.spec.names;
        self.parameters().flat_map(move |(layer, parameter)| {
            let (index, spec) = layer.unzip();
            let within = index.map(|index| format!("{}.{index}.", names.layers)).unwrap_or_default();
            let axes = Axes { model: &self.model, shard: &self.shard, ffn: spec.map(|layer| &layer.ffn) };
            axes.slices(&format!("{}{within}", names.prefix), parameter, self.matrix(index, parameter))
        })
    }

    /// The names of the embedding and of the head, if they are one tensor.
    pub fn tied_names(&self) -> Option<[String; 2]> {
        let spec = &self.model.spec;
        let name = |parameter: &Parameter| format!("{}{}", spec.names.prefix, parameter.name());
        self.model.tied_embeddings.then(|| [&spec.embedding, &spec.lm_head].map(name))
    }

    /// Whether a checkpoint may hold this tensor although it is not loaded.
    pub fn leaves_out(&self, name: &str) -> bool {
        // Old checkpoints store RoPE's frequencies, which the config determines.
        name.ends_with("rotary_emb.inv_freq")
            || self.model.spec.names.unused.iter().any(|start| name.starts_with(start))
    }

    /// `parameter` must be one of that layer's, or with no layer one of the model's own.
    pub(super) fn matrix(&self, layer: Option<usize>, parameter: &Parameter) -> Matrix {
        let spec = &self.model.spec;
        let (placed, start) = match layer {
            Some(index) => (&self.kinds[spec.layers.kind_of[index]], self.layer_starts[index]),
            None => (&self.outer, Bytes(0)),
        };
        let is_tied_head = self.model.tied_embeddings && parameter.name() == spec.lm_head.name();
        let name = if is_tied_head { spec.embedding.name() } else { parameter.name() };
        let (_, mut matrix) = *placed.iter().find(|(each, _)| *each == name).expect("every parameter has been placed");
        matrix.tensor.offset += start.0;
        matrix
    }

    fn parameters(&self) -> impl Iterator<Item = (Option<(usize, &LayerSpec)>, &Parameter)> {
        let layers = self.model.spec.layers.iter().enumerate();
        let inner = layers.flat_map(|layer| layer.1.parameters().map(move |parameter| (Some(layer), parameter)));
        outer_parameters(&self.model).map(|parameter| (None, parameter)).chain(inner)
    }
}

fn outer_parameters(model: &ModelConfig) -> impl Iterator<Item = &Parameter> {
    let spec = &model.spec;
    [&spec.embedding, &spec.final_norm.weight].into_iter().chain((!model.tied_embeddings).then_some(&spec.lm_head))
}

impl ModelConfig {
    /// Those that are served, which leaves out a vision tower.
    pub fn parameters(&self) -> u64 {
        self.unsplit().matrices().map(|matrix| matrix.tensor.count() as u64).sum()
    }

    /// The size of the weight files, which is what a download needs on disk.
    pub fn checkpoint_bytes(&self) -> Bytes {
        let float = Bytes(if self.stored_as_f32 { 4 } else { Dtype::BYTES });
        let stored = |Matrix { tensor, .. }| match tensor.packing.filter(|_| self.scheme.is_some()) {
            // Our scales and zero points take about as much as the file's. A little is added for its other lists.
            Some(_) => Bytes((tensor.bytes() + tensor.bytes() / 64) as u64),
            None => float * tensor.count() as u64,
        };
        float * self.spec.names.unused_parameters + self.unsplit().matrices().map(stored).sum()
    }

    fn unsplit(&self) -> Weights {
        Weights::new(&Arc::new(self.with_edits()), &Shard::new(self, 0, 1))
    }
}

/// Resolves axes to numbers, for one rank and one layer.
struct Axes<'a> {
    model: &'a ModelConfig,
    shard: &'a Shard,
    /// None outside the layers.
    ffn: Option<&'a Ffn>,
}

impl Axes<'_> {
    /// The axis's whole length, and this rank's part of it.
    fn of(&self, axis: Axis) -> (u64, Range<u64>) {
        let Self { model, shard, ffn } = *self;
        let in_heads =
            |all: u64, own: &Range<u64>| (all * model.head_dim, own.start * model.head_dim..own.end * model.head_dim);
        match axis {
            Axis::Hidden => (model.hidden, 0..model.hidden),
            Axis::Query => in_heads(model.heads, &shard.heads),
            Axis::KeyValue => in_heads(model.kv_heads, &shard.kv_heads),
            Axis::Head => (model.head_dim, 0..model.head_dim),
            Axis::Expert => (self.experts(), 0..self.experts()),
            Axis::Mlp => ffn.map_or((0, 0..0), |ffn| (ffn.mlp().width, shard.mlp(model, ffn))),
            Axis::Vocab => (model.vocab, shard.vocab.clone()),
        }
    }

    fn experts(&self) -> u64 {
        self.ffn.and_then(Ffn::experts).map_or(1, |experts| experts.count)
    }

    fn place(&self, cursor: &mut Cursor, Parameter(tensors): &Parameter) -> Matrix {
        let own = |axis: &Axis| width(&self.of(*axis).1);
        let experts = if tensors[0].name.contains('*') { self.experts() } else { 1 };
        let (rows, columns) = match tensors.iter().flat_map(|tensor| tensor.rows).map(own).sum::<u64>() {
            0 => (1, tensors.iter().map(|vector| own(&vector.columns)).sum()),
            rows => (experts * rows, own(&tensors[0].columns)),
        };
        let (packing, element) = (self.packing(&tensors[0]), Element::Half(self.model.dtype));
        let offset = cursor.take(bytes(rows, columns, packing)).offset;
        let tensor = Tensor { offset, rows: rows as usize, columns: columns as usize, element, packing };
        Matrix { tensor, experts: experts as usize }
    }

    /// Vectors and routers are small, and stay at 16 bits.
    fn packing(&self, tensor: &CheckpointTensor) -> Option<Packing> {
        match (tensor.rows, tensor.columns) {
            ([] | [Axis::Expert], _) => None,
            ([Axis::Vocab], _) => self.model.vocabulary_packing(),
            (_, Axis::Query) => self.model.layer_packing(self.model.head_dim),
            (_, columns) => self.model.layer_packing(self.of(columns).0),
        }
    }

    fn slices(&self, prefix: &str, parameter: &Parameter, matrix: Matrix) -> Vec<TensorSlice> {
        let (mut slices, Tensor { mut offset, packing, .. }) = (Vec::new(), matrix.tensor);
        for expert in 0..matrix.experts {
            for tensor in &parameter.0 {
                let name = format!("{prefix}{}", tensor.name.replace('*', &expert.to_string()));
                let ((all_rows, own_rows), (all_columns, columns)) = (self.rows(tensor), self.of(tensor.columns));
                let shape: Vec<u64> = all_rows.into_iter().chain([all_columns]).collect();
                for rows in own_rows {
                    let (name, shape, columns) = (name.clone(), shape.clone(), columns.clone());
                    let slice = TensorSlice { name, shape, rows, columns, offset, packing };
                    offset += slice.bytes().0;
                    slices.push(slice);
                }
            }
        }
        slices
    }

    /// The tensor's row count unless it is a vector, and this rank's rows in each of its parts.
    fn rows(&self, tensor: &CheckpointTensor) -> (Option<u64>, Vec<Range<u64>>) {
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
