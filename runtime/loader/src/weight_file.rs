//! One file of weights. It uses positioned reads instead of mmap, so that a rank holds only its own slices in memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::Metadata;
use shardwright_download::GrowingFile;

use crate::local_file::{self, ensure_holds};
use crate::tensor_info::TensorInfo;
use crate::torch;

/// The limit that the safetensors format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct WeightFile {
    pub name: String,
    pub size: u64,
    /// For messages.
    path: PathBuf,
    contents: Contents,
    max_header_bytes: u64,
}

enum Contents {
    Whole(File),
    Arriving(Arc<GrowingFile>),
}

impl WeightFile {
    pub fn open(path: &Path) -> Result<Self> {
        let (file, size) = local_file::open(path).with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self::new(path, size, Contents::Whole(file)))
    }

    /// A safetensors file that is being downloaded. A read waits for its bytes.
    pub fn arriving(name: &str, file: Arc<GrowingFile>) -> Self {
        Self::new(name.as_ref(), file.size().unwrap_or_default(), Contents::Arriving(file))
    }

    fn new(path: &Path, size: u64, contents: Contents) -> Self {
        Self {
            name: path.file_name().unwrap_or_default().display().to_string(),
            size,
            path: path.into(),
            contents,
            max_header_bytes: MAX_HEADER_BYTES,
        }
    }

    pub fn with_header_limit(self, max_header_bytes: u64) -> Self {
        Self { max_header_bytes, ..self }
    }

    /// Whether the file is in torch's format, and not safetensors.
    pub fn is_torch(path: &Path) -> bool {
        path.extension().is_some_and(|extension| extension == "bin")
    }

    pub fn tensors(&self) -> Result<Vec<TensorInfo>> {
        let tensors = match &self.contents {
            Contents::Whole(file) if Self::is_torch(&self.path) => torch::tensors(file, self.size),
            contents => safetensors(contents, self.size, self.max_header_bytes),
        };
        tensors.with_context(|| format!("cannot use {}", self.path.display()))
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.contents.read_exact_at(buffer, offset).with_context(|| format!("cannot read {}", self.name))
    }
}

impl Contents {
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match self {
            Self::Whole(file) => file.read_exact_at(buffer, offset),
            Self::Arriving(file) => file.read_exact_at(buffer, offset),
        }
    }
}

fn safetensors(file: &Contents, size: u64, max_header_bytes: u64) -> Result<Vec<TensorInfo>> {
    let mut prefix = [0; 8];
    ensure_holds(size, 8)?;
    file.read_exact_at(&mut prefix, 0)?;
    let header_bytes = u64::from_le_bytes(prefix);
    ensure!(
        header_bytes <= MAX_HEADER_BYTES,
        "it is not a safetensors file: its first 8 bytes give a header of {header_bytes} bytes"
    );
    ensure!(
        header_bytes <= max_header_bytes,
        "its header has {header_bytes} bytes, and the limit is {max_header_bytes}"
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
