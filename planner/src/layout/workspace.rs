//! The buffers that a step's ops read and write, each as large as the largest tensor that the pass puts in it.
//!
//! A model and its draft take turns, and so share them.

use std::cell::Cell;

use shardwright_ops::{Bytes, Element, Error, Region, Result, Tensor};

/// What cuBLAS asks of its operands and its workspace.
const ALIGNMENT: u64 = 256;

/// Hands out consecutive, aligned regions, from the given position on.
pub(super) struct Cursor(pub Bytes);

impl Cursor {
    pub fn take(&mut self, bytes: Bytes) -> Region {
        let region = Region { offset: self.0.0, bytes: bytes.0 };
        self.0 = Bytes(region.end().div_ceil(ALIGNMENT)) * ALIGNMENT;
        region
    }
}

/// In the order in which they lie. Activations are 16-bit on a GPU and f32 on the CPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Buffer {
    /// RoPE's radians per position, with a row for each kind of layer; f32.
    Frequencies,
    DraftFrequencies,
    /// Sinusoidal embeddings of the positions; 16-bit.
    Sinusoids,
    /// The bucket of each distance, with a row for each stack; u32.
    Buckets,
    /// The step's token ids, positions and block tables; u32.
    Inputs,
    /// The residual stream; f32.
    Residual,
    /// This rank's share of a row-parallel product, which the ranks sum; f32, or activations in a large step.
    /// It is scratch space for attention, and between passes for the ops on logits.
    Partial,
    /// The normalised residual, which is the input of every column-parallel product, or latent attention's output;
    /// activations.
    Normed,
    /// The output of every column-parallel product, the logits among them, and of the experts; f32.
    Projected,
    /// The input of every row-parallel product; activations.
    RowParallelInput,
    /// A small result that must outlast the next product: the latents, the rates of a delta-net, the router's logits, or
    /// the mean squares of the queries and keys; f32.
    Aside,
    /// The output of a recurrent layer's convolution, or the absorbed queries of latent attention; f32. Or the input
    /// and the sum of experts that work in a latent space; activations.
    MixerInput,
    /// The output of a recurrent layer's scan; f32.
    ScanOutput,
    ScanScratch,
    /// The shared expert's output, until that of the routed experts joins it; f32.
    SharedOutput,
    /// Each layer's own input; f32.
    PerLayerInputs,
    /// What a draft head goes on from: a row for each token of the model's last step, or for each of the head's own
    /// last logits; f32. It outlasts the pass.
    HiddenStates,
    /// A draft head's two inputs side by side, or the three of the model's that EAGLE-3 reads; activations.
    Concatenated,
    /// The keys and values of one layer, for a model that has no KV cache; 16-bit.
    EncoderKv,
    /// Split-KV attention's work lists, and its partial results unless `Partial` has more room.
    SplitKv,
    /// The routing weight of each chosen expert; f32.
    TopkWeights,
    /// The choices of experts, sorted; u32.
    Routing,
    /// The step's rows by their adapters: those of its tokens, and then those of its logits; u32.
    LoraTiles,
    /// The result of LoRA's shrink; f32.
    Shrunk,
    SampleRequests,
    SampleResults,
    /// Where an all-reduce through host memory receives the other ranks' data.
    Exchange,
    Cublas,
    /// Quantised weights at 16 bits, while cuBLAS multiplies a large batch by them.
    Dequantized,
}

const BUFFERS: usize = Buffer::Dequantized as usize + 1;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Workspace([Region; BUFFERS]);

impl Workspace {
    pub fn region(&self, buffer: Buffer) -> Region {
        self.0[buffer as usize]
    }

    pub fn regions(&self) -> impl Iterator<Item = Region> {
        self.0.into_iter()
    }

    pub(super) fn views(&self) -> Views<'_> {
        Views { workspace: self, needs: Default::default() }
    }
}

/// Makes tensors in a workspace, and notes how much of each buffer they need.
pub(super) struct Views<'a> {
    workspace: &'a Workspace,
    needs: [Cell<Bytes>; BUFFERS],
}

impl Views<'_> {
    /// At the start of `buffer`.
    pub fn tensor(&self, buffer: Buffer, rows: usize, columns: usize, element: Element) -> Tensor {
        let region = self.scratch(buffer, Bytes(element.bytes() as u64) * rows as u64 * columns as u64);
        Tensor { offset: region.offset, rows, columns, element, packing: None }
    }

    /// All of `buffer`, for an op that can use any amount from `least` up.
    pub fn scratch(&self, buffer: Buffer, least: Bytes) -> Region {
        self.needs[buffer as usize].update(|need| need.max(least));
        self.workspace.region(buffer)
    }

    /// Fails if a tensor has reached beyond its buffer.
    pub fn check(self) -> Result<()> {
        match self.workspace.regions().zip(self.needs).find(|(region, need)| need.get().0 > region.bytes) {
            Some((region, need)) => Err(Error::InvalidOp(format!("{} bytes do not fit {region:?}", need.get().0))),
            None => Ok(()),
        }
    }

    /// A workspace that has just enough room for these tensors.
    pub fn allocate(self, cursor: &mut Cursor) -> Workspace {
        Workspace(self.needs.map(|need| cursor.take(need.get())))
    }
}
