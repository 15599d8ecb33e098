//! LoRA: what adapters add to a linear layer's output, for a batch in which each row may have another adapter.

use bytemuck::{Pod, Zeroable};

use crate::element::Element::F32;
use crate::packing::PANEL;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// The most modules whose outputs one product gives: queries, keys, values and gates.
pub const MAX_LORA_SLICES: usize = 4;
/// The most rows in a [`LoraTile`].
pub const LORA_TILE: usize = 16;
/// A slot starts with a [`LoraHeader`] for each slice, padded to a cache line.
const HEADER_ELEMENTS: usize = 32;

/// The sizes of a linear layer on one rank. Its outputs are slices, each with an `A` and a `B` of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoraShape {
    /// A multiple of [`PANEL`].
    pub max_rank: usize,
    pub in_features: usize,
    /// The outputs of each slice, and then zeros.
    pub widths: [usize; MAX_LORA_SLICES],
}

impl LoraShape {
    pub fn slices(&self) -> usize {
        self.widths.iter().take_while(|width| **width > 0).count()
    }

    /// The first output of a slice.
    pub fn first_column(&self, slice: usize) -> usize {
        self.widths[..slice].iter().sum()
    }

    /// Where a slice's `A` and `B` start in a slot, in elements.
    pub fn starts(&self, slice: usize) -> [usize; 2] {
        let room = |width: &usize| self.max_rank * (self.in_features + width.next_multiple_of(PANEL));
        let a = HEADER_ELEMENTS + self.widths[..slice].iter().map(room).sum::<usize>();
        [a, a + self.max_rank * self.in_features]
    }

    pub fn slot_elements(&self) -> usize {
        self.starts(self.slices())[0].next_multiple_of(HEADER_ELEMENTS)
    }
}

/// What a slot holds for one slice. All zeros mean that its adapter leaves the slice alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct LoraHeader {
    /// A multiple of [`PANEL`], up to the shape's. The adapter's matrices are padded to it with zeros.
    pub rank: u32,
    pub scaling: f32,
}

/// One linear layer's LoRA weights, for every slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoraWeights {
    /// `[slots, shape.slot_elements()]`, 16-bit.
    pub slots: Tensor,
    pub shape: LoraShape,
}

impl LoraWeights {
    /// The arena offset of a slice's [`LoraHeader`].
    pub fn header(&self, slot: usize, slice: usize) -> u64 {
        self.slots.part(slot..slot + 1).offset + (slice * size_of::<LoraHeader>()) as u64
    }

    /// `A` as `[rank, in_features]` and `B` as `[width, rank]`, with the width padded to whole panels. They are dense
    /// whatever the rank, so a small adapter is as fast in a large slot. Each needs a [`Pack`](crate::Op::Pack).
    pub fn matrices(&self, slot: usize, slice: usize, rank: usize) -> [Tensor; 2] {
        let (own, [a, b]) = (self.slots.part(slot..slot + 1), self.shape.starts(slice));
        let width = self.shape.widths[slice].next_multiple_of(PANEL);
        [(a, rank, self.shape.in_features), (b, width, rank)].map(|(start, rows, columns)| Tensor {
            offset: own.offset + (start * own.element.bytes()) as u64,
            rows,
            columns,
            ..own
        })
    }
}

/// Some rows of a batch that have the same adapter: a part of a segment, in Punica's SGMV.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct LoraTile {
    pub slot: u32,
    /// How many of `rows` count. A tile with none fills up the list.
    pub count: u32,
    pub rows: [u32; LORA_TILE],
}

impl LoraTile {
    /// The most tiles that so many rows can need. It does not depend on their adapters, so a CUDA graph can be replayed.
    pub fn most(rows: usize, slots: usize) -> usize {
        rows.min((rows + slots * (LORA_TILE - 1)) / LORA_TILE)
    }

    /// Groups rows by their slots. The list is filled up to `length`.
    pub fn list(slots: impl Iterator<Item = Option<u32>>, length: usize) -> Vec<Self> {
        let mut rows = Vec::from_iter(slots.zip(0..).filter_map(|(slot, row)| Some((slot?, row))));
        rows.sort_unstable();
        let tile = |some: &[(u32, u32)]| Self {
            slot: some[0].0,
            count: some.len() as u32,
            rows: std::array::from_fn(|index| some.get(index).map_or(0, |(_, row)| *row)),
        };
        let segments = rows.chunk_by(|a, b| a.0 == b.0);
        let mut tiles = Vec::from_iter(segments.flat_map(|segment| segment.chunks(LORA_TILE)).map(tile));
        tiles.resize(length.max(tiles.len()), Self::default());
        tiles
    }
}

/// `output[t] += scaling × B · (A · input[t])` in each slice, with the matrices in the slot of row `t`. Punica calls the
/// two products shrink and expand.
///
/// A column-parallel layer has all of `A` and this rank's rows of `B`. A row-parallel one has this rank's columns of `A`
/// and all of `B`, so the all-reduce after it sums the adapter's part too.
#[derive(Clone, Copy, Debug)]
pub struct AddLora {
    /// `[rows, in_features]`, in the activation dtype.
    pub input: Tensor,
    pub weights: LoraWeights,
    /// [`LoraTile`]s. No row is in two, and one that is in none is left as it is.
    pub tiles: Tensor,
    /// `[rows or more, slices × max_rank]`, f32: scratch space for the result of shrink. With room for several, a GPU
    /// splits the depth between its blocks.
    pub shrunk: Tensor,
    /// `[rows, out_features]`, f32 or the activation dtype.
    pub output: Tensor,
}

impl Validate for AddLora {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.input, self.weights.slots, self.tiles, self.shrunk, self.output]
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { input, weights: LoraWeights { slots, shape }, tiles, shrunk, output } = *self;
        input.is(output.rows, shape.in_features, formats.activation)
            && shape.max_rank.is_multiple_of(PANEL)
            && shape.first_column(shape.slices()) == output.columns
            && slots.is(slots.rows, shape.slot_elements(), formats.half())
            && tiles.holds::<LoraTile>(tiles.rows)
            && shrunk.is(shrunk.rows.max(output.rows), shape.slices() * shape.max_rank, F32)
            && slots.is_aligned()
            && shrunk.is_aligned()
            && output.is_f32_or(formats.activation)
    }
}
