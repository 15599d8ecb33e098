//! One file of weights. It uses positioned reads instead of mmap, so that a rank holds only its own slices in memory.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::Metadata;

use crate::local_file::{self, ensure_holds};
use crate::tensor_info::TensorInfo;
use crate::torch;

/// The limit that the safetensors format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct WeightFile {
    pub name: String,
    file: File,
}

impl WeightFile {
    /// The file and its tensors. It is in torch's format if its name ends in `.bin`, and else safetensors.
    pub fn open(path: &Path) -> Result<(Self, Vec<TensorInfo>)> {
        let open = || {
            let (file, size) = local_file::open(path)?;
            let is_torch = path.extension().is_some_and(|extension| extension == "bin");
            let tensors = if is_torch { torch::tensors(&file, size)? } else { safetensors(&file, size)? };
            anyhow::Ok((Self { name: path.file_name().unwrap_or_default().display().to_string(), file }, tensors))
        };
        open().with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(buffer, offset).with_context(|| format!("cannot read {}", self.name))
    }
}

fn safetensors(file: &File, size: u64) -> Result<Vec<TensorInfo>> {
    let mut prefix = [0; 8];
    ensure_holds(size, 8)?;
    file.read_exact_at(&mut prefix, 0)?;
    let header_bytes = u64::from_le_bytes(prefix);
    ensure!(
        header_bytes <= MAX_HEADER_BYTES,
        "it is not a safetensors file: its first 8 bytes give a header of {header_bytes} bytes"
    );

    let data_start = 8 + header_bytes;
    ensure_holds(size, data_start)?;
    let mut header = vec![0; header_bytes as usize];
    file.read_exact_at(&mut header, 8)?;
    let header: Metadata = serde_json::from_slice(&header).context("its safetensors header is damaged")?;
    let end = data_start.saturating_add(header.data_len() as u64);
    ensure_holds(size, end)?;
    ensure!(size == end, "it has {} bytes more than its header describes", size - end);

    let tensors = header.tensors().into_iter().map(|(name, info)| TensorInfo {
        name,
        kind: info.dtype,
        shape: info.shape.iter().map(|length| *length as u64).collect(),
        strides: None,
        offset: data_start + info.data_offsets.0 as u64,
    });
    Ok(tensors.collect())
}
