//! A column-major matrix in device memory, as cuBLAS describes it.

use std::ffi::{c_int, c_uint};

use crate::format::Format;
use crate::heap::Heap;
use crate::status::{Error, Result, require};

/// Values of `cublasOperation_t`.
pub const OP_N: c_uint = 0;
pub const OP_T: c_uint = 1;
const OP_C: c_uint = 2;

/// A matrix as the product sees it, after any transposition.
pub struct Matrix {
    name: &'static str,
    address: u64,
    element_size: usize,
    pub rows: usize,
    pub columns: usize,
    /// Elements from one row to the next, and from one column to the next.
    pub strides: (usize, usize),
}

impl Matrix {
    pub fn new(
        name: &'static str,
        address: u64,
        element_size: usize,
        operation: c_uint,
        (rows, columns): (c_int, c_int),
        leading: c_int,
    ) -> Result<Self> {
        require!(operation <= OP_C, InvalidValue, "unknown operation {operation} on {name}");
        let least = if operation == OP_N { rows } else { columns }.max(1);
        require!(leading >= least, InvalidValue, "the leading dimension of {name} is {leading}, less than {least}");
        require!(address.is_multiple_of(element_size as u64), InvalidValue, "{name} is misaligned at {address:#x}");
        let strides = if operation == OP_N { (1, leading as usize) } else { (leading as usize, 1) };
        Ok(Self { name, address, element_size, rows: rows as usize, columns: columns as usize, strides })
    }

    /// Bytes from the first element to the end of the last.
    fn extent(&self) -> usize {
        match (self.rows.checked_sub(1), self.columns.checked_sub(1)) {
            (Some(row), Some(column)) => (row * self.strides.0 + column * self.strides.1 + 1) * self.element_size,
            _ => 0,
        }
    }

    pub fn size(&self) -> usize {
        self.rows * self.columns * self.element_size
    }

    /// The address and the size of each stretch that is contiguous in memory.
    fn stretches(&self) -> impl Iterator<Item = (u64, usize)> {
        let (count, length, stride) = match self.strides {
            (1, stride) if stride >= self.rows => (self.columns, self.rows, stride),
            (stride, _) => (self.rows, self.columns, stride),
        };
        let (address, size) = (self.address, self.element_size);
        (0..count).map(move |index| (address + (index * stride * size) as u64, length * size))
    }

    /// What lies between the stretches need not have been written.
    pub fn elements<'a, T: bytemuck::Pod>(&self, heap: &'a Heap) -> Result<&'a [T]> {
        if self.extent() == 0 {
            return Ok(&[]);
        }
        let span = heap.span(self.address, self.extent()).map_err(|error| self.blame(error))?;
        for (address, size) in self.stretches() {
            heap.read(address, size).map_err(|error| self.blame(error))?;
        }
        Ok(bytemuck::cast_slice(span))
    }

    /// The values of a matrix that is not transposed, column after column.
    fn load(&self, heap: &Heap, format: Format) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(self.rows * self.columns);
        for (address, size) in self.stretches() {
            values.extend(format.decode(heap.read(address, size).map_err(|error| self.blame(error))?));
        }
        Ok(values)
    }

    /// Turns `sums` into `alpha sums + beta self`, and gives the bytes that it read.
    pub fn blend(&self, heap: &Heap, format: Format, sums: &mut [f32], alpha: f32, beta: f32) -> Result<usize> {
        sums.iter_mut().for_each(|sum| *sum *= alpha);
        // With a beta of 0, the matrix is not read, and may hold NaN.
        if beta == 0.0 {
            return Ok(0);
        }
        sums.iter_mut().zip(self.load(heap, format)?).for_each(|(sum, old)| *sum += beta * old);
        Ok(self.size())
    }

    /// The reverse of [`Self::load`].
    pub fn store(&self, heap: &mut Heap, format: Format, values: &[f32]) -> Result {
        heap.check(self.address, self.extent()).map_err(|error| self.blame(error))?;
        for ((address, size), column) in self.stretches().zip(values.chunks(self.rows)) {
            format.encode(column.iter().copied(), heap.write(address, size)?);
        }
        Ok(())
    }

    fn blame(&self, error: Error) -> Error {
        error.illegal_in(format_args!("cuBLAS, matrix {}", self.name))
    }
}
