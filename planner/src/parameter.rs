//! A model's weights, by their names in the checkpoint and by how tensor parallelism splits them.

/// What a tensor's dimension counts, which decides how it is split.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Axis {
    /// Not split.
    Hidden,
    /// Split by query head.
    Query,
    /// Split by KV head.
    KeyValue,
    /// The dimensions of one head. Not split.
    Head,
    /// The width of an MLP, or of one expert.
    Mlp,
    /// Not split.
    Expert,
    Vocab,
    /// One entry for each query head, and split like those.
    Heads,
    /// These four are not split.
    Position,
    TokenType,
    Bucket,
    One,
}

/// One tensor of a checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct CheckpointTensor {
    /// A `*` stands for each expert's number.
    pub name: &'static str,
    /// Empty for a vector. A fused projection, such as Phi's QKV, has several.
    pub rows: &'static [Axis],
    pub columns: Axis,
}

/// One matrix or vector on the device. Its tensors are stacked, so that one product serves them all.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameter(pub Vec<CheckpointTensor>);

impl Parameter {
    /// Megatron's `ColumnParallelLinear`: each rank computes some of the outputs, from the whole hidden state.
    pub fn column_parallel(tensors: &[(&'static str, &'static [Axis])]) -> Self {
        Self(tensors.iter().map(|&(name, rows)| CheckpointTensor { name, rows, columns: Axis::Hidden }).collect())
    }

    /// Megatron's `RowParallelLinear`: each rank multiplies its own part of `input`, and an all-reduce sums them.
    pub fn row_parallel(name: &'static str, input: Axis) -> Self {
        Self(vec![CheckpointTensor { name, rows: &[Axis::Hidden], columns: input }])
    }

    /// An embedding or an LM head: each rank has the rows of some tokens.
    pub fn vocab_parallel(name: &'static str) -> Self {
        Self::column_parallel(&[(name, &[Axis::Vocab])])
    }

    /// Scores the experts.
    pub fn router(name: &'static str) -> Self {
        Self::matrix(name, &[Axis::Expert], Axis::Hidden)
    }

    /// For what is none of the above: a small table, or a matrix that every rank has whole.
    pub fn matrix(name: &'static str, rows: &'static [Axis], columns: Axis) -> Self {
        Self(vec![CheckpointTensor { name, rows, columns }])
    }

    /// A vector of the hidden size: a norm's weight, or the bias of a row-parallel product.
    pub fn hidden(name: &'static str) -> Self {
        Self::vector(&[(name, Axis::Hidden)])
    }

    /// Vectors, end to end.
    pub fn vector(tensors: &[(&'static str, Axis)]) -> Self {
        Self(tensors.iter().map(|&(name, columns)| CheckpointTensor { name, rows: &[], columns }).collect())
    }

    /// That of its first tensor. No two parameters of a layer have the same.
    pub fn name(&self) -> &'static str {
        self.0[0].name
    }
}
