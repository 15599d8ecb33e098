//! Where one rank's weights lie in its arena, and which part of the checkpoint fills each.

use std::ops::Range;
use std::sync::Arc;

use shardwright_ops::{Bytes, Dtype, Element, Packing, Region, Tensor};

use super::shard::{Shard, width};
use super::workspace::Cursor;
use crate::config::ModelConfig;
use crate::parameter::{Axis, CheckpointTensor, Parameter};
use crate::spec::{Dimensions, Ffn, ScoreHead, TensorNames};
use crate::task::Task;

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

/// The part of a model that a parameter belongs to. No two parameters of one have the same name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scope {
    Embedding,
    Head,
    Stack(usize),
    Layer { stack: usize, index: usize },
}

/// Some parameters by their names, with offsets from the start of the first.
type Placed = Vec<(&'static str, Matrix)>;

/// One rank's weights. They start the arena: the embedding, the head, and then each stack.
#[derive(Clone, Debug, PartialEq)]
pub struct Weights {
    model: Arc<ModelConfig>,
    shard: Shard,
    embedding: Placed,
    head: (Bytes, Placed),
    stacks: Vec<StackWeights>,
    bytes: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
struct StackWeights {
    outer: (Bytes, Placed),
    /// For each kind of layer.
    kinds: Vec<Placed>,
    layer_starts: Vec<Bytes>,
}

impl Weights {
    pub(crate) fn new(model: &Arc<ModelConfig>, shard: &Shard) -> Self {
        let place_all = |ffn, parameters: &mut dyn Iterator<Item = &Parameter>| {
            let (axes, mut cursor) = (Axes { model, shard, ffn }, Cursor(Bytes(0)));
            (Vec::from_iter(parameters.map(|each| (each.name(), axes.place(&mut cursor, each)))), cursor.0)
        };
        let (embedding, mut bytes) = place_all(None, &mut [&model.spec.embedding].into_iter());
        let mut take = |size: Bytes| {
            let start = bytes;
            bytes = bytes + size;
            start
        };
        let (head, size) = place_all(None, &mut head_parameters(model));
        let head = (take(size), head);
        let mut stacks = Vec::new();
        for stack in &model.spec.stacks {
            let (outer, size) = place_all(None, &mut stack.parameters());
            let (kinds, sizes): (Vec<_>, Vec<_>) =
                stack.layers.kinds.iter().map(|layer| place_all(Some(&layer.ffn), &mut layer.parameters())).unzip();
            let outer = (take(size), outer);
            let layer_starts = stack.layers.kind_of.iter().map(|kind| take(sizes[*kind])).collect();
            stacks.push(StackWeights { outer, kinds, layer_starts });
        }
        Self { model: model.clone(), shard: shard.clone(), embedding, head, stacks, bytes }
    }

    pub fn bytes(&self) -> Bytes {
        self.bytes
    }

    /// Every matrix and vector, once.
    pub fn matrices(&self) -> impl Iterator<Item = Matrix> {
        self.parameters().map(|(scope, _, parameter)| self.matrix(scope, parameter))
    }

    /// All that this rank reads from the checkpoint. A fused tensor has a slice for each of its parts.
    pub fn slices(&self) -> impl Iterator<Item = TensorSlice> {
        self.parameters().flat_map(move |(scope, ffn, parameter)| {
            let axes = Axes { model: &self.model, shard: &self.shard, ffn };
            axes.slices(&self.prefix(scope), parameter, self.matrix(scope, parameter))
        })
    }

    /// What starts the names of all tensors but a head's. A checkpoint without a head may lack it.
    pub fn base_prefix(&self) -> String {
        self.prefix(Scope::Embedding)
    }

    /// The name of the embedding, and then those under which a checkpoint may have the same tensor.
    pub fn embedding_names(&self) -> Vec<String> {
        let spec = &self.model.spec;
        let own = [spec.embedding.name()].into_iter().chain(spec.names.embedding_copies.iter().copied());
        let head = spec.lm_head.iter().filter(|_| self.model.tied_embeddings);
        let head = head.map(|head| self.prefix(Scope::Head) + head.weight.name());
        own.map(|name| self.base_prefix() + name).chain(head).collect()
    }

    /// The head, if its config cannot say whether it is tied. It then is, unless the checkpoint has it.
    pub fn possibly_tied_name(&self) -> Option<String> {
        let head = self.model.spec.lm_head.as_ref().filter(|head| head.is_tied_if_absent)?;
        Some(self.prefix(Scope::Head) + head.weight.name())
    }

    /// The tensor that is all zeros if a checkpoint lacks it.
    pub fn optional_name(&self) -> Option<String> {
        Some(self.prefix(Scope::Head) + self.model.spec.lm_head.as_ref()?.bias.as_ref()?.name())
    }

    /// Whether a checkpoint may hold this tensor although it is not loaded.
    pub fn leaves_out(&self, name: &str) -> bool {
        let is_of_a_head = !name.starts_with(&self.base_prefix()) || name.ends_with("lm_head.weight");
        // Old checkpoints store RoPE's frequencies, which the config determines.
        name.ends_with("rotary_emb.inv_freq")
            || self.model.spec.names.unused.iter().any(|part| name.contains(part))
            || (self.model.task == Task::Embed && is_of_a_head)
    }

    /// `parameter` must be one of `scope`.
    pub(super) fn matrix(&self, scope: Scope, parameter: &Parameter) -> Matrix {
        let (start, placed) = match scope {
            Scope::Embedding => (Bytes(0), &self.embedding),
            Scope::Head => (self.head.0, &self.head.1),
            Scope::Stack(stack) => (self.stacks[stack].outer.0, &self.stacks[stack].outer.1),
            Scope::Layer { stack, index } => {
                let kind = self.model.spec.stacks[stack].layers.kind_of[index];
                (self.stacks[stack].layer_starts[index], &self.stacks[stack].kinds[kind])
            }
        };
        let found = placed.iter().find(|(name, _)| *name == parameter.name());
        let (_, mut matrix) = *found.expect("every parameter has been placed");
        matrix.tensor.offset += start.0;
        matrix
    }

    fn prefix(&self, scope: Scope) -> String {
        let (TensorNames { prefix, base, .. }, stacks) = (self.model.spec.names, &self.model.spec.stacks);
        match scope {
            Scope::Embedding => format!("{prefix}{base}"),
            Scope::Head => prefix.to_owned(),
            Scope::Stack(stack) => format!("{prefix}{base}{}", stacks[stack].prefix),
            Scope::Layer { stack, index } => {
                format!("{}{}.{index}.", self.prefix(Scope::Stack(stack)), stacks[stack].layers_name)
            }
        }
    }

    fn parameters(&self) -> impl Iterator<Item = (Scope, Option<&Ffn>, &Parameter)> {
        let stacks = self.model.spec.stacks.iter().enumerate().flat_map(|(stack, spec)| {
            let layers = spec.layers.iter().enumerate().flat_map(move |(index, layer)| {
                layer.parameters().map(move |parameter| (Scope::Layer { stack, index }, Some(&layer.ffn), parameter))
            });
            spec.parameters().map(move |parameter| (Scope::Stack(stack), None, parameter)).chain(layers)
        });
        let head = head_parameters(&self.model).map(|parameter| (Scope::Head, None, parameter));
        [(Scope::Embedding, None, &self.model.spec.embedding)].into_iter().chain(head).chain(stacks)
    }
}

/// Those of the head that the task needs.
fn head_parameters(model: &ModelConfig) -> impl Iterator<Item = &Parameter> {
    let lm_head = model.spec.lm_head.iter().filter(|_| model.task == Task::Generate);
    let lm_head =
        lm_head.flat_map(|head| (!model.tied_embeddings).then_some(&head.weight).into_iter().chain(&head.bias));
    lm_head.chain(model.spec.score_head.iter().filter(|_| model.task == Task::Rerank).flat_map(ScoreHead::parameters))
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
        // The files have the head even if the task does not load it.
        let task = if self.spec.lm_head.is_some() { Task::Generate } else { Task::Rerank };
        float * self.spec.names.unused_parameters + Self { task, ..self.clone() }.unsplit().matrices().map(stored).sum()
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
        let dimensions @ Dimensions { max_positions, first_position, token_types, buckets, .. } = model.spec.dimensions;
        match axis {
            Axis::Hidden => (model.hidden, 0..model.hidden),
            Axis::Query => in_heads(model.heads, &shard.heads),
            Axis::KeyValue => in_heads(model.kv_heads, &shard.kv_heads),
            Axis::Head => (model.head_dim, 0..model.head_dim),
            Axis::Expert => (self.experts(), 0..self.experts()),
            Axis::Mlp => ffn.map_or((0, 0..0), |ffn| (ffn.mlp().width, shard.mlp(model, ffn))),
            Axis::Vocab => (model.vocab, shard.vocab.clone()),
            Axis::Heads => (model.heads, shard.heads.clone()),
            Axis::Position => (first_position + max_positions, dimensions.position_rows(max_positions)),
            Axis::TokenType => (token_types, 0..token_types),
            Axis::Bucket => (buckets, 0..buckets),
            Axis::One => (1, 0..1),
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
            // As one row, so that no device reorders it for a product.
            rows if tensors[0].rows == [Axis::Bucket] => (1, rows * own(&tensors[0].columns)),
            rows => (experts * rows, own(&tensors[0].columns)),
        };
        let (packing, element) = (self.packing(&tensors[0]), Element::Half(self.model.dtype));
        let offset = cursor.take(bytes(rows, columns, packing)).offset;
        let tensor = Tensor { offset, rows: rows as usize, columns: columns as usize, element, packing };
        Matrix { tensor, experts: experts as usize }
    }

    /// Vectors, routers, tables of positions and the head of a reranker are small, and stay at 16 bits.
    fn packing(&self, tensor: &CheckpointTensor) -> Option<Packing> {
        match (tensor.rows, tensor.columns) {
            ([] | [Axis::Expert | Axis::Position | Axis::TokenType | Axis::Bucket | Axis::One], _)
            | ([Axis::Hidden], Axis::Hidden) => None,
            ([Axis::Vocab], _) => self.model.vocabulary_packing(),
            (_, Axis::Query) => self.model.layer_packing(self.model.least_kv_heads() * self.model.head_dim),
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
