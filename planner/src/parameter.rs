//! A model's weights, by their names in the checkpoint and by how tensor parallelism splits them.

/// What a tensor's dimension counts, which decides how it is split.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Axis {
    /// Split by query head.
    Query,
    /// Split by KV head.
    KeyValue,
    /// So many for each query head, and split like those.
    PerHead(u64),
    /// So many for each key head of a recurrent layer, and split by those.
    PerKeyHead(u64),
    /// The width of an MLP, or of one expert.
    Mlp,
    Vocab,
    /// The tokens that an EAGLE-3 head scores.
    DraftVocab,

    /// None of the rest is split.
    Hidden,
    /// The dimensions of one head.
    Head,
    Expert,
    Position,
    TokenType,
    Bucket,
    Whole(u64),
}

/// One tensor of a checkpoint, or some of it.
#[derive(Clone, Debug, PartialEq)]
pub struct CheckpointTensor {
    /// A `*` stands for each expert's number.
    pub name: &'static str,
    /// Empty for a vector. A fused projection, such as Phi's QKV, has several.
    pub rows: Vec<Axis>,
    pub columns: Axis,
    pub part: Part,
}

/// Which rows of a matrix, or which values of a vector, a parameter takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    All,
    /// The tensor is `all` long, and its axis covers only the run from `start` on.
    Run {
        start: u64,
        all: u64,
    },
    /// Of each head's rows, so many from `start` on.
    OfEachHead {
        start: u64,
        length: u64,
    },
}

/// How a parameter lies on the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    /// A matrix that may be quantised.
    Matrix,
    /// A small matrix, at 16 bits whatever the checkpoint has.
    Small,
    /// One row at 16 bits, so that no device reorders it for a product.
    Flat,
    /// One row of f32, for values that must not be rounded.
    Exact,
    /// A 16-bit matrix for each head.
    PerHead { is_transposed: bool },
}

/// One matrix or vector on the device. Its tensors are stacked, so that one product serves them all.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameter(pub Vec<CheckpointTensor>, pub Storage);

impl CheckpointTensor {
    pub fn new(name: &'static str, rows: &[Axis], columns: Axis) -> Self {
        Self { name, rows: rows.to_vec(), columns, part: Part::All }
    }

    /// For a tensor whose rows are grouped by `head`, and within that are runs of these lengths. Gives each run.
    pub fn interleaved<const N: usize>(
        name: &'static str,
        head: fn(u64) -> Axis,
        lengths: [u64; N],
        columns: Axis,
    ) -> [Self; N] {
        std::array::from_fn(|run| Self {
            part: Part::OfEachHead { start: lengths[..run].iter().sum(), length: lengths[run] },
            ..Self::new(name, &[head(lengths.iter().sum())], columns)
        })
    }
}

impl Parameter {
    /// Megatron's `ColumnParallelLinear`: each rank computes some of the outputs, from the whole hidden state.
    pub fn column_parallel(tensors: &[(&'static str, &[Axis])]) -> Self {
        let tensors = tensors.iter().map(|&(name, rows)| CheckpointTensor::new(name, rows, Axis::Hidden));
        Self(tensors.collect(), Storage::Matrix)
    }

    /// Megatron's `RowParallelLinear`: each rank multiplies its own part of `input`, and an all-reduce sums them.
    pub fn row_parallel(name: &'static str, input: Axis) -> Self {
        Self::linear(name, Axis::Hidden, input)
    }

    /// Any other linear layer.
    pub fn linear(name: &'static str, output: Axis, input: Axis) -> Self {
        Self(vec![CheckpointTensor::new(name, &[output], input)], Storage::Matrix)
    }

    /// An embedding or an LM head: each rank has the rows of some tokens.
    pub fn vocab_parallel(name: &'static str) -> Self {
        Self::linear(name, Axis::Vocab, Axis::Hidden)
    }

    /// Scores the experts.
    pub fn router(name: &'static str) -> Self {
        Self::matrix(name, &[Axis::Expert], Axis::Hidden)
    }

    /// A small table, or a small matrix.
    pub fn matrix(name: &'static str, rows: &[Axis], columns: Axis) -> Self {
        Self(vec![CheckpointTensor::new(name, rows, columns)], Storage::Small)
    }

    /// A vector of the hidden size: a norm's weight, or the bias of a row-parallel product.
    pub fn hidden(name: &'static str) -> Self {
        Self::vector(&[(name, Axis::Hidden)])
    }

    /// Vectors, end to end.
    pub fn vector(tensors: &[(&'static str, Axis)]) -> Self {
        Self(tensors.iter().map(|&(name, columns)| CheckpointTensor::new(name, &[], columns)).collect(), Storage::Flat)
    }

    pub fn stored_as(self, storage: Storage) -> Self {
        Self(self.0, storage)
    }

    /// That of its first tensor.
    pub fn name(&self) -> &'static str {
        self.0[0].name
    }

    /// Tells it from the other parameters of its layer.
    pub fn key(&self) -> (&'static str, Part) {
        (self.name(), self.0[0].part)
    }

    pub fn is_of_experts(&self) -> bool {
        self.name().contains('*')
    }

    /// Whether it is loaded as floats, whatever the checkpoint has.
    pub fn stays_at_16_bits(&self) -> bool {
        self.1 != Storage::Matrix
    }
}
