//! Reads one 4-bit matrix that has a small scale for each block of a row: NVFP4, MXFP4 or symmetric int4.

use std::ops::Range;

use anyhow::{Result, ensure};
use safetensors::Dtype as Type;
use shardwright_kernels::{Dtype, Element, Encoding, Packer, Packing, ScaleAndZero, block_scale};

use crate::stored_tensor::{MISMATCH, RemainingTensors, StoredTensor};

/// With a larger scale, a weight may not fit an f16.
const LARGEST_SCALE: f32 = 8000.0;

pub struct BlockScaled {
    encoding: Encoding,
    /// `[rows, columns / codes_in_element]`. The first column is in the lowest bits.
    codes: StoredTensor,
    codes_in_element: u64,
    /// `[rows, columns / block]`
    scales: StoredTensor,
    block: u64,
    global_scale: f32,
}

impl BlockScaled {
    /// Removes the tensors whose names start with `module` from `tensors`.
    pub fn take(
        tensors: &mut RemainingTensors,
        module: &str,
        [rows, columns]: [u64; 2],
        encoding: Encoding,
    ) -> Result<Self> {
        let block = encoding.blocks().expect("the caller has chosen an encoding with blocks").columns as u64;
        // ModelOpt keeps the name `weight`.
        let is_modelopt = encoding == Encoding::Nvfp4 && tensors.0.contains_key(&format!("{module}weight"));
        let mut take = |part: &str| tensors.take(&format!("{module}{part}"));
        let (kind, codes_in_element) = if encoding == Encoding::SymmetricInt4 { (Type::I32, 8) } else { (Type::U8, 2) };
        let codes = take(if is_modelopt { "weight" } else { "weight_packed" })?.with_type(kind)?;
        let is_whole = columns.is_multiple_of(Packing::LEAST_GROUP);
        ensure!(is_whole, "tensor {} has {columns} columns, and only multiples of 32 are supported", codes.name);
        let codes = codes.with_shape(&[rows, columns / codes_in_element])?;

        let scales = take("weight_scale")?.with_shape(&[rows, columns / block])?;
        let scales = match encoding {
            Encoding::Nvfp4 => scales.with_type(Type::F8_E4M3)?,
            Encoding::Mxfp4 if scales.is(Type::F8_E8M0) => scales,
            Encoding::Mxfp4 => scales.with_type(Type::U8)?,
            _ => scales.element().map(|_| scales)?,
        };
        let global_scale = match encoding {
            Encoding::Nvfp4 if is_modelopt => global_scale(take("weight_scale_2")?, |stored| stored)?,
            // Compressed-tensors divides by it.
            Encoding::Nvfp4 => global_scale(take("weight_global_scale")?, f32::recip)?,
            _ => 1.0,
        };
        if let Ok(order) = take("weight_g_idx") {
            anyhow::bail!("{MISMATCH}: tensor {} reorders the groups, which is not supported", order.name);
        }
        Ok(Self { encoding, codes, codes_in_element, scales, block, global_scale })
    }

    pub fn codes(&self) -> &StoredTensor {
        &self.codes
    }

    /// `columns` must start and end at multiples of 32.
    pub fn read(&self, (rows, columns): (Range<u64>, Range<u64>)) -> Result<Packer> {
        let is_whole = [columns.start, columns.end].iter().all(|end| end.is_multiple_of(Packing::LEAST_GROUP));
        ensure!(is_whole, "{} cannot be split within a block, at columns {columns:?}", self.codes.location());
        let read = |tensor: &StoredTensor, span| tensor.read(rows.clone(), columns.start / span..columns.end / span);
        let (codes, mut scales) = (read(&self.codes, self.codes_in_element)?, read(&self.scales, self.block)?);
        if let Ok(element) = self.scales.element() {
            scales = Element::Half(Dtype::Bf16).encode(&element.decode(&scales));
        }
        let (height, width) = ((rows.end - rows.start) as usize, (columns.end - columns.start) as usize);
        self.check(&scales, scales.len() / (height * width / self.block as usize))?;

        let mut packer = Packer::new(Packing { encoding: self.encoding, group: Packing::LEAST_GROUP });
        for (codes, scales) in codes.chunks_exact(width / 2).zip(scales.chunks_exact(scales.len() / height)) {
            packer.push_blocks(codes, scales, self.global_scale);
        }
        Ok(packer)
    }

    /// Each scale has `size` bytes.
    fn check(&self, scales: &[u8], size: usize) -> Result<()> {
        let is_usable = |bytes: &[u8]| block_scale(self.encoding, bytes).abs() * self.global_scale <= LARGEST_SCALE;
        // The scales of one byte sort as their bytes do. In E4M3, 0x7f is NaN and what follows is negative.
        let largest = scales.iter().copied().max().unwrap_or(0);
        let is_valid = match self.encoding {
            Encoding::Nvfp4 => largest < 0x7f && is_usable(&[largest]),
            Encoding::Mxfp4 => is_usable(&[largest]),
            _ => scales.chunks_exact(size).all(is_usable),
        };
        ensure!(is_valid, "{} has scales that are NaN, out of range or above {LARGEST_SCALE}", self.scales.location());
        Ok(())
    }
}

fn global_scale(tensor: StoredTensor, convert: fn(f32) -> f32) -> Result<f32> {
    let stored = tensor.number()?;
    let is_usable = (0.0..=ScaleAndZero::LARGEST_SCALE).contains(&convert(stored));
    ensure!(is_usable, "{} is {stored}, which is no usable scale", tensor.location());
    Ok(convert(stored))
}
