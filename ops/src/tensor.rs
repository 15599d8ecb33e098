use std::ops::Range;

use crate::{Dtype, Packing, Region};
use half::{bf16, f16};

use crate::PANEL;
use crate::{Error, Precision, Result, fp8};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    U32,
    F32,
    Half(Dtype),
    Fp8,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::U32 | Self::F32 => 4,
            Self::Half(_) => 2,
            Self::Fp8 => 1,
        }
    }

    /// Little-endian bytes, rounded to nearest.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let values = values.iter().copied();
        match self {
            Self::U32 => values.flat_map(|value| (value as u32).to_le_bytes()).collect(),
            Self::F32 => values.flat_map(f32::to_le_bytes).collect(),
            Self::Half(Dtype::Bf16) => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            Self::Half(Dtype::F16) => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            Self::Fp8 => values.map(fp8::narrow).collect(),
        }
    }

    /// Whether no value in `bytes` is NaN or infinite.
    pub fn all_finite(self, bytes: &[u8]) -> bool {
        let exponent = match self {
            Self::Fp8 => return !bytes.iter().copied().any(fp8::is_nan),
            Self::U32 | Self::F32 => return self.decode(bytes).into_iter().all(f32::is_finite),
            Self::Half(Dtype::Bf16) => bf16::INFINITY.to_bits(),
            Self::Half(Dtype::F16) => f16::INFINITY.to_bits(),
        };
        // Without an early exit this is vectorised, and keeps up with the disk.
        bytes
            .as_chunks()
            .0
            .iter()
            .fold(true, |finite, half| finite & (u16::from_le_bytes(*half) & exponent != exponent))
    }

    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let (words, halves) = (bytes.as_chunks().0.iter().copied(), bytes.as_chunks().0.iter().copied());
        match self {
            Self::U32 => words.map(|word| u32::from_le_bytes(word) as f32).collect(),
            Self::F32 => words.map(f32::from_le_bytes).collect(),
            Self::Half(Dtype::Bf16) => halves.map(|half| bf16::from_le_bytes(half).to_f32()).collect(),
            Self::Half(Dtype::F16) => halves.map(|half| f16::from_le_bytes(half).to_f32()).collect(),
            Self::Fp8 => bytes.iter().copied().map(fp8::widen).collect(),
        }
    }
}

/// A matrix in a device's arena: dense and row-major, unless it has a `packing`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub offset: u64,
    pub rows: usize,
    pub columns: usize,
    pub element: Element,
    /// For quantised weights, whose `element` is what a GPU widens them to.
    pub packing: Option<Packing>,
}

impl Tensor {
    /// A view of the start of `region`, which must be large enough.
    pub fn new(region: Region, rows: usize, columns: usize, element: Element) -> Result<Self> {
        let bytes = rows.checked_mul(columns).and_then(|count| count.checked_mul(element.bytes()));
        let fits = bytes.is_some_and(|bytes| bytes as u64 <= region.bytes) && region.end() < u64::MAX;
        // The CUDA kernels take each dimension as 32 bits, though never their product.
        if fits && region.offset.is_multiple_of(element.bytes() as u64) && rows.max(columns) <= u32::MAX as usize {
            Ok(Self { offset: region.offset, rows, columns, element, packing: None })
        } else {
            Err(Error::InvalidOp(format!("{rows} × {columns} of {element:?} does not fit {region:?}")))
        }
    }

    pub fn packed(region: Region, rows: usize, columns: usize, dtype: Dtype, packing: Packing) -> Result<Self> {
        let tensor =
            Self { offset: region.offset, rows, columns, element: Element::Half(dtype), packing: Some(packing) };
        let is_sound = Packing::GROUPS.contains(&packing.group)
            && columns.is_multiple_of(packing.group as usize)
            && tensor.bytes() as u64 <= region.bytes
            && region.end() < u64::MAX
            && rows.max(columns) <= u32::MAX as usize
            && tensor.is_aligned();
        if is_sound { Ok(tensor) } else { Err(Error::InvalidOp(format!("{tensor:?} does not fit {region:?}"))) }
    }

    /// As many rows of these weights as `region` holds at 16 bits, if they are quantised and it holds a panel.
    pub fn dequantize_buffer(self, region: Region) -> Option<Self> {
        let rows = region.bytes as usize / self.element.bytes() / self.columns;
        Self::new(region, rows, self.columns, self.element).ok().filter(|_| self.packing.is_some() && rows >= PANEL)
    }

    /// `count` values of a record type, as rows of words.
    pub fn records<T: bytemuck::Pod>(region: Region, count: usize) -> Result<Self> {
        Self::new(region, count, size_of::<T>() / 4, Element::U32)
    }

    /// Some of the elements, as one row.
    pub fn slice(self, elements: Range<usize>) -> Result<Self> {
        let skipped = elements.start.saturating_mul(self.element.bytes()).min(self.bytes());
        let rest = Region { offset: self.offset + skipped as u64, bytes: (self.bytes() - skipped) as u64 };
        Self::new(rest, 1, elements.len(), self.element)
    }

    /// One of the equal matrices that are stacked in this one.
    pub fn expert(self, index: usize, experts: usize) -> Self {
        let rows = self.rows / experts;
        self.part(index * rows..(index + 1) * rows)
    }

    pub fn part(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows, "rows {rows:?} are not in {self:?}");
        assert!(self.can_split_at(rows.start), "row {} of {self:?} is within a panel", rows.start);
        Self { offset: self.offset + Self { rows: rows.start, ..self }.bytes() as u64, rows: rows.len(), ..self }
    }

    pub fn can_split_at(self, row: usize) -> bool {
        self.packing.is_none() || row.is_multiple_of(PANEL)
    }

    /// Stands in for an optional tensor that is absent.
    pub fn emptied(self) -> Self {
        self.part(0..0)
    }

    pub fn count(self) -> usize {
        self.rows * self.columns
    }

    pub fn bytes(self) -> usize {
        match self.packing {
            Some(packing) => packing.bytes(self.rows as u64, self.columns as u64).0 as usize,
            None => self.count() * self.element.bytes(),
        }
    }

    /// Whether it can be read 16 bytes at a time.
    pub fn is_aligned(self) -> bool {
        self.offset.is_multiple_of(16)
    }

    pub fn span(self) -> Range<usize> {
        self.offset as usize..self.offset as usize + self.bytes()
    }

    pub fn holds<T>(self, count: usize) -> bool {
        self.is(count, size_of::<T>() / 4, Element::U32) && self.is_aligned()
    }

    pub fn is(self, rows: usize, columns: usize, element: Element) -> bool {
        (self.rows, self.columns, self.element, self.packing) == (rows, columns, element, None)
    }

    pub fn is_f32_or(self, element: Element) -> bool {
        self.packing.is_none() && [Element::F32, element].contains(&self.element)
    }

    pub fn is_weights(self, rows: usize, columns: usize, precision: Precision) -> bool {
        Self { packing: None, ..self }.is(rows, columns, Element::Half(precision.dtype))
            && (self.packing.is_none() || precision.packed_weights)
    }
}

/// The bytes that a copy touches, if they lie in the arena.
pub fn span_within(arena_bytes: usize, offset: u64, bytes: usize) -> Result<Range<usize>> {
    let end = (offset as usize).checked_add(bytes).filter(|end| *end <= arena_bytes);
    end.map(|end| offset as usize..end)
        .ok_or_else(|| Error::InvalidOp(format!("{bytes} bytes at {offset} lie outside an arena of {arena_bytes}")))
}
