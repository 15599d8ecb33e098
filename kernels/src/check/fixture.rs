//! Random inputs for the cases.

use std::iter::repeat_with;

use bytemuck::Pod;
use shardwright_ops::Region;

use crate::Element::{Half, U32};
use crate::Heads;
use crate::{Device, Element, Op, RecurrentHeads, Result, RmsNorm, Tensor};

/// Builds a case's tensors on one device.
pub struct Fixture<'a> {
    pub device: &'a mut dyn Device,
    pub heads: Heads,
    /// Given for the cases of recurrent layers.
    pub recurrent: Option<RecurrentHeads>,
    pub random: fastrand::Rng,
    pub used: u64,
}

impl Fixture<'_> {
    /// A random size from 1 to `most`.
    pub fn size(&mut self, most: usize) -> usize {
        self.random.usize(1..=most)
    }

    /// Runs a case at a width that allows vector loads, and at an odd one that does not.
    pub fn both_widths(&mut self, most: usize, case: fn(&mut Fixture, usize) -> Result<Vec<f32>>) -> Result<Vec<f32>> {
        let (even, ragged) = (8 * self.size(most / 8), self.size(most) | 1);
        Ok([case(self, even)?, case(self, ragged)?].concat())
    }

    /// Allocates a tensor, and leaves its contents as they are.
    pub fn place(&mut self, rows: usize, columns: usize, element: Element) -> Result<Tensor> {
        let bytes = (rows * columns * element.bytes()) as u64;
        let region = Region { offset: self.used, bytes };
        self.used = region.end().next_multiple_of(256);
        Tensor::new(region, rows, columns, element)
    }

    /// Random values within `±scale`. Every format holds them exactly, so both devices get the same.
    pub fn scaled(&mut self, rows: usize, columns: usize, element: Element, scale: f32) -> Result<Tensor> {
        let tensor = self.place(rows, columns, element)?;
        self.fill(tensor, scale).map(|()| tensor)
    }

    /// The same for a tensor that has its place.
    pub fn fill(&mut self, tensor: Tensor, scale: f32) -> Result<()> {
        let value = || f32::from(self.random.i8(..)) / 128.0 * scale;
        let values = Vec::from_iter(repeat_with(value).take(tensor.count()));
        self.device.write(tensor.offset, &tensor.element.encode(&values))
    }

    pub fn tensor(&mut self, rows: usize, columns: usize, element: Element) -> Result<Tensor> {
        self.scaled(rows, columns, element, 1.0)
    }

    pub fn activations(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        self.tensor(rows, columns, self.device.activation_dtype())
    }

    /// A norm's weights, or a bias.
    pub fn vector(&mut self, width: usize) -> Result<Tensor> {
        self.tensor(1, width, Half(self.device.dtype()))
    }

    /// Random 16-bit weights, after [`Op::Pack`].
    pub fn packed(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        let weights = self.tensor(rows, columns, Half(self.device.dtype()))?;
        self.device.run(Op::Pack(weights))?;
        Ok(weights)
    }

    pub fn indices(&mut self, values: &[u32]) -> Result<Tensor> {
        self.records(values)?.slice(0..values.len())
    }

    pub fn records<T: Pod>(&mut self, values: &[T]) -> Result<Tensor> {
        let tensor = self.place(values.len(), size_of::<T>() / 4, U32)?;
        self.device.write(tensor.offset, bytemuck::cast_slice(values))?;
        Ok(tensor)
    }

    pub fn read_records<T: Pod>(&mut self, tensor: Tensor) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); tensor.bytes() / size_of::<T>()];
        self.device.read(tensor.offset, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    pub fn rms(&mut self, width: usize, offset: f32) -> Result<RmsNorm> {
        Ok(RmsNorm { weight: self.vector(width)?, offset, epsilon: 0.01 })
    }

    /// Runs `op`, and reads all of `outputs`.
    pub fn result(&mut self, op: Op, outputs: &[Tensor]) -> Result<Vec<f32>> {
        self.device.run(op)?;
        Ok(outputs.iter().map(|output| self.device.read_floats(*output)).collect::<Result<Vec<_>>>()?.concat())
    }
}
