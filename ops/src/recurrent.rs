//! The ops of a layer that keeps a recurrent state for each sequence, in place of keys and values: gated delta-net and
//! Mamba-2.
//!
//! Both run a short convolution over the tokens, then a scan over them, and then a gated norm. They are named here as
//! linear attention is: Mamba-2's C, B and x are the query, the key and the value.

use crate::element::Element::{F32, U32};
use crate::norm::RmsNorm;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// The slot of a sequence that only pads a batch. It starts from zeros, and its state is not kept.
pub const NO_SLOT: u32 = u32::MAX;
/// Added to the slot of a draft token. It goes on from the state that the token before it leaves, and so each token of
/// a speculative step can have a slot of its own, to roll back to.
pub const CONTINUES: u32 = 1 << 31;
/// A state's two dimensions are multiples of this, as tensor cores need.
pub const STATE_RUN: usize = 16;
pub const MAX_STATE_DIM: usize = 256;
pub const MAX_CONV_WIDTH: usize = 4;
/// The tokens of a prompt that a GPU's scan takes at a time.
pub const SCAN_CHUNK: usize = 32;

/// How a token changes the state `S`, which is `[key_dim, value_dim]` for each head. The output is `Sᵀ q`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recurrence {
    /// `S = decay × S`, and then `S += k ⊗ sigmoid(b) × (v - Sᵀ k)`. `q` and `k` are first scaled to length one, and
    /// `q` by `1 / sqrt(key_dim)`.
    GatedDeltaNet,
    /// `S = decay × S + k ⊗ dt × v`. The output gains `skip × v`.
    Mamba2,
}

/// The shape of a recurrent layer on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrentHeads {
    pub recurrence: Recurrence,
    /// The heads of queries and keys: Mamba-2's groups.
    pub key_heads: usize,
    /// The value heads for each of those.
    pub group: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The tokens that the convolution sees, the present one included.
    pub conv_width: usize,
}

impl RecurrentHeads {
    pub fn value_heads(self) -> usize {
        self.key_heads * self.group
    }

    /// A token's queries, keys and values together.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads() * self.value_dim
    }

    /// The floats that the convolution keeps of one sequence.
    pub fn conv_state(self) -> usize {
        (self.conv_width - 1) * self.channels()
    }

    /// The floats that the scan keeps of one sequence.
    pub fn scan_state(self) -> usize {
        self.value_heads() * self.key_dim * self.value_dim
    }

    /// The floats that a GPU prepares for each token and value head: a 16-bit row of each of its chunk's matrices, and
    /// its decays.
    pub fn chunk_row(self) -> usize {
        let matrices = if self.recurrence == Recurrence::GatedDeltaNet { 2 } else { 1 };
        matrices * SCAN_CHUNK / 2 + 4
    }

    /// The floats of [`RecurrentScan::scratch`] that a GPU needs, for a step of this size: each token's queries and
    /// keys at 16 bits, and its [`chunk_row`](Self::chunk_row)s.
    pub fn scan_scratch(self, tokens: usize) -> usize {
        tokens * (self.key_heads * self.key_dim + self.value_heads() * self.chunk_row())
    }
}

/// A step's sequences, and where their states are. A state is updated in place, and counts as zeros at position 0.
#[derive(Clone, Copy, Debug)]
pub struct StateSlots {
    /// `[1, tokens]`, u32: each token's position in its sequence.
    pub positions: Tensor,
    /// `[1, sequences + 1]`, u32: each sequence's first token, and then the number of tokens.
    pub sequence_starts: Tensor,
    /// `[1, sequences]`, u32: each sequence's row of the states, or [`NO_SLOT`]. Among the decodes, a row may come with
    /// [`CONTINUES`]. Only sequences that continue each other may have the same row.
    pub slots: Tensor,
    /// How many sequences at the start have one token each. The others may have any number.
    pub decodes: usize,
}

impl StateSlots {
    pub fn tensors(&self) -> [Tensor; 3] {
        [self.positions, self.sequence_starts, self.slots]
    }

    /// The sequences after the decodes.
    pub fn prompts(&self) -> usize {
        self.slots.columns - self.decodes
    }

    fn suits(&self, tokens: usize) -> bool {
        let sequences = self.slots.columns;
        self.positions.is(1, tokens, U32)
            && self.sequence_starts.is(1, sequences + 1, U32)
            && self.slots.is(1, sequences, U32)
            && (self.decodes..=tokens).contains(&sequences)
            && (self.prompts() > 0 || sequences == tokens)
    }
}

/// A depthwise convolution over each sequence's latest tokens:
/// `output[t][c] = silu(bias[c] + Σᵢ weights[c][i] × input[t - width + 1 + i][c])`.
#[derive(Clone, Copy, Debug)]
pub struct CausalConv {
    /// `[tokens, channels or more]`, f32. Each row starts with its channels.
    pub input: Tensor,
    /// `[1, channels × width]`, 16-bit.
    pub weights: Tensor,
    /// `[1, channels]`, 16-bit.
    pub bias: Option<Tensor>,
    /// `[slots, (width - 1) × channels]`, f32: the inputs of the latest tokens, in an order that the back end chooses.
    pub states: Tensor,
    pub batch: StateSlots,
    /// `[tokens, channels]`, f32.
    pub output: Tensor,
}

impl CausalConv {
    pub fn width(&self) -> usize {
        self.weights.columns / self.output.columns
    }
}

impl Validate for CausalConv {
    fn tensors(&self) -> Vec<Tensor> {
        let always = [self.input, self.weights, self.states, self.output];
        always.into_iter().chain(self.bias).chain(self.batch.tensors()).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { input, weights, bias, states, batch, output } = *self;
        let channels = output.columns;
        (2..=MAX_CONV_WIDTH).contains(&self.width())
            && input.is(output.rows, input.columns.max(channels), F32)
            && weights.is(1, channels * self.width(), formats.half())
            && bias.is_none_or(|bias| bias.is(1, channels, formats.half()))
            && states.is(states.rows, (self.width() - 1) * channels, F32)
            && batch.suits(output.rows)
            && output.element == F32
    }
}

/// Takes each sequence's tokens through its [`Recurrence`], with `dt = softplus(a + dt_bias)` and
/// `decay = exp(-exp(a_log) × dt)` for each value head.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentScan {
    pub heads: RecurrentHeads,
    /// `[tokens, channels]`, f32: each token's query heads, then key heads, then value heads.
    pub qkv: Tensor,
    /// `[tokens, any]`, f32. Each row ends with `a` for each value head. Gated delta-net has `b` before that.
    pub rates: Tensor,
    /// `[1, value_heads]`, f32, as are the next two.
    pub a_log: Tensor,
    pub dt_bias: Tensor,
    /// Mamba-2's `D`.
    pub skip: Option<Tensor>,
    /// `dt` is clamped to these bounds.
    pub dt_limits: [f32; 2],
    /// `[slots, value_heads × key_dim × value_dim]`, f32, in an order that the back end chooses.
    pub states: Tensor,
    pub batch: StateSlots,
    /// `[1, scan_scratch or more]`, f32. Only a GPU needs it, and only for a step that has prompts.
    pub scratch: Option<Tensor>,
    /// `[tokens, value_heads × value_dim]`, f32.
    pub output: Tensor,
}

impl Validate for RecurrentScan {
    fn tensors(&self) -> Vec<Tensor> {
        let always = [self.qkv, self.rates, self.a_log, self.dt_bias, self.states, self.output];
        always.into_iter().chain(self.skip).chain(self.scratch).chain(self.batch.tensors()).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { heads, qkv, rates, a_log, dt_bias, skip, states, batch, scratch, output, .. } = *self;
        let (tokens, is_mamba) = (output.rows, heads.recurrence == Recurrence::Mamba2);
        let is_dim = |dim: usize| dim.is_multiple_of(STATE_RUN) && dim <= MAX_STATE_DIM;
        let scratch_size = heads.scan_scratch(tokens);
        let is_scratch = |scratch: Tensor| scratch.is(1, scratch.columns.max(scratch_size), F32);
        is_dim(heads.key_dim)
            && is_dim(heads.value_dim)
            && qkv.is(tokens, heads.channels(), F32)
            && rates.is(tokens, rates.columns.max(heads.value_heads() << usize::from(!is_mamba)), F32)
            && [a_log, dt_bias].into_iter().chain(skip).all(|each| each.is(1, heads.value_heads(), F32))
            && skip.is_some() == is_mamba
            && self.dt_limits[0] <= self.dt_limits[1]
            && states.is(states.rows, heads.scan_state(), F32)
            && batch.suits(tokens)
            && (formats.activation == F32 || batch.prompts() == 0 || scratch.is_some_and(is_scratch))
            && output.is(tokens, heads.value_heads() * heads.value_dim, F32)
            && [qkv, states, output].into_iter().chain(scratch).all(Tensor::is_aligned)
    }
}

/// `output = output_scale × norm(input) × silu(gate)`, or with `gates_first` `output_scale × norm(input × silu(gate))`.
/// Each `norm_width` columns are normalised by themselves.
#[derive(Clone, Copy, Debug)]
pub struct GatedRmsNorm {
    /// `[tokens, width]`, f32.
    pub input: Tensor,
    /// `[tokens, any]`, f32. Each row has its `width` gates from `gate_column` on.
    pub gates: Tensor,
    pub gate_column: usize,
    pub gates_first: bool,
    /// Its weight is `[1, width]`, or `[1, norm_width]` if the heads share it.
    pub norm: RmsNorm,
    pub norm_width: usize,
    pub output_scale: f32,
    /// `[tokens, width]`, in the activation dtype.
    pub output: Tensor,
}

impl Validate for GatedRmsNorm {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.input, self.gates, self.norm.weight, self.output]
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { input, gates, gate_column, norm, norm_width, output, .. } = *self;
        let (tokens, width) = (input.rows, input.columns);
        input.element == F32
            && width.is_multiple_of(norm_width)
            && gates.is(tokens, gates.columns.max(gate_column + width), F32)
            && [width, norm_width].into_iter().any(|columns| norm.weight.is(1, columns, formats.half()))
            && output.is(tokens, width, formats.activation)
    }
}
