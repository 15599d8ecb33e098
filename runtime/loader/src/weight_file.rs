//! One safetensors file. It uses positioned reads instead of mmap, so that a rank holds only its own slices in memory.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::Metadata;

use crate::local_file;

/// The limit that the safetensors format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct WeightFile {
    pub name: String,
    pub header: Metadata,
    file: File,
    data_start: u64,
}

impl WeightFile {
    pub fn open(path: &Path) -> Result<Self> {
        Self::parse(path).with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(path: &Path) -> Result<Self> {
        let (file, size) = local_file::open(path)?;
        let holds = |needed: u64| {
            ensure!(size >= needed, "it is truncated: it has {size} bytes, and needs {needed}");
            Ok(())
        };
        let mut prefix = [0; 8];
        holds(8)?;
        file.read_exact_at(&mut prefix, 0)?;
        let header_bytes = u64::from_le_bytes(prefix);
        ensure!(
            header_bytes <= MAX_HEADER_BYTES,
            "it is not a safetensors file: its first 8 bytes give a header of {header_bytes} bytes"
        );

        let data_start = 8 + header_bytes;
        holds(data_start)?;
        let mut header = vec![0; header_bytes as usize];
        file.read_exact_at(&mut header, 8)?;
        let header: Metadata = serde_json::from_slice(&header).context("its safetensors header is damaged")?;
        let end = data_start.saturating_add(header.data_len() as u64);
        holds(end)?;
        ensure!(size == end, "it has {} bytes more than its header describes", size - end);
        Ok(Self { name: path.file_name().unwrap_or_default().display().to_string(), header, file, data_start })
    }

    /// `offset` counts from the start of the tensors' data.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(buffer, self.data_start + offset).with_context(|| format!("cannot read {}", self.name))
    }
}
