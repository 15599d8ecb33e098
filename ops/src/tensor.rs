//! A view of a matrix in a device's memory.

use std::ops::Range;

use crate::bytes::Region;
use crate::dtype::Dtype;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::packing::{PANEL, Packing};
use crate::precision::Precision;

/// A matrix in a device's arena: dense and row-major, unless it has a `packing`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub offset: u64,
    pub rows: usize,
    pub columns: usize,
    pub element: Element,
    /// Given for quantised weights. `element` is then the format to which a GPU dequantises them.
    pub packing: Option<Packing>,
}

impl Tensor {
    /// A view of the start of `region`, which must be large enough.
    pub fn new(region: Region, rows: usize, columns: usize, element: Element) -> Result<Self> {
        let bytes = rows.checked_mul(columns).and_then(|count| count.checked_mul(element.bytes()));
        let fits = bytes.is_some_and(|bytes| bytes as u64 <= region.bytes) && region.end() < u64::MAX;
        // The CUDA kernels take each dimension as a u32, and compute offsets in 64 bits.
        if fits && region.offset.is_multiple_of(element.bytes() as u64) && rows.max(columns) <= u32::MAX as usize {
            Ok(Self { offset: region.offset, rows, columns, element, packing: None })
        } else {
            Err(Error::InvalidOp(format!("{rows} × {columns} of {element:?} does not fit {region:?}")))
        }
    }

    /// A view of quantised weights at the start of `region`.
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

    /// A buffer in `region` for as many 16-bit rows of these weights as fit. None if the weights are not quantised, or
    /// if less than a panel fits.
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

    /// One expert's matrix, out of `experts` that are stacked in this one.
    pub fn expert(self, index: usize, experts: usize) -> Self {
        let rows = self.rows / experts;
        self.part(index * rows..(index + 1) * rows)
    }

    /// Some of the rows.
    pub fn part(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows, "rows {rows:?} are not in {self:?}");
        assert!(self.can_split_at(rows.start), "row {} of {self:?} is within a panel", rows.start);
        Self { offset: self.offset + Self { rows: rows.start, ..self }.bytes() as u64, rows: rows.len(), ..self }
    }

    /// Quantised weights can be split only between panels.
    pub fn can_split_at(self, row: usize) -> bool {
        self.packing.is_none() || row.is_multiple_of(PANEL)
    }

    /// A tensor with no rows, to stand in for an optional one that is absent.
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

    /// Its bytes in the arena.
    pub fn span(self) -> Range<usize> {
        self.offset as usize..self.offset as usize + self.bytes()
    }

    /// Whether it is `count` records of type `T`, as [`records`](Self::records) makes them.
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
            && self.packing.is_none_or(|packing| precision.packed_weights.contains(packing.encoding))
    }
}

/// The range of `bytes` bytes at `offset`, or an error if it is not within the arena.
pub fn span_within(arena_bytes: usize, offset: u64, bytes: usize) -> Result<Range<usize>> {
    let end = (offset as usize).checked_add(bytes).filter(|end| *end <= arena_bytes);
    end.map(|end| offset as usize..end)
        .ok_or_else(|| Error::InvalidOp(format!("{bytes} bytes at {offset} lie outside an arena of {arena_bytes}")))
}
