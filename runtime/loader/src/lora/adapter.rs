//! An adapter that has passed its checks, and is ready for a slot.
//!
//! Its matrices wait in a temporary file, in the model's 16-bit format. So any number of adapters takes no memory that
//! the kernel cannot reclaim, and nothing that happens to the original files can change one that is being served.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use shardwright_kernels::{Dtype, Element};

use super::base::StoredModule;
use crate::stored_tensor::StoredTensor;

/// The number of weights that are converted at a time.
const CHUNK_WEIGHTS: u64 = 512 << 10;

#[derive(Debug)]
pub struct LoraAdapter {
    id: u64,
    modules: Vec<LoraModule>,
    file: File,
}

#[derive(Debug)]
pub struct LoraModule {
    /// As the base's checkpoint has it.
    pub name: String,
    pub rank: usize,
    pub scaling: f32,
    offset: u64,
    bytes: usize,
}

/// The fault of this machine, and not of the adapter.
#[derive(Debug, thiserror::Error)]
#[error("cannot write a temporary file in {folder}: {0}; TMPDIR chooses another folder", folder = std::env::temp_dir().display())]
pub(super) struct TemporaryFileError(io::Error);

impl LoraModule {
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl LoraAdapter {
    pub(super) fn convert(stored: Vec<StoredModule>, dtype: Dtype) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (file, mut end, mut modules) = (tempfile::tempfile().map_err(TemporaryFileError)?, 0, Vec::new());
        for StoredModule { name, scaling, matrices } in stored {
            let (offset, rank) = (end, matrices[0].shape[0] as usize);
            for matrix in &matrices {
                end = append(&file, end, matrix, dtype)?;
            }
            modules.push(LoraModule { name, rank, scaling, offset, bytes: (end - offset) as usize });
        }
        Ok(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), modules, file })
    }

    /// No other adapter of this process has had it, not even one from the same files.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn modules(&self) -> &[LoraModule] {
        &self.modules
    }

    /// `A` as `[rank, inputs]`, and then `B` as `[outputs, rank]`.
    pub fn read(&self, module: &LoraModule) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; module.bytes];
        self.file.read_exact_at(&mut bytes, module.offset).map(|()| bytes)
    }
}

/// Returns the file's new end.
fn append(file: &File, mut end: u64, matrix: &StoredTensor, dtype: Dtype) -> Result<u64> {
    let (rows, columns, element, target) = (matrix.shape[0], matrix.shape[1], matrix.element()?, Element::Half(dtype));
    let step = CHUNK_WEIGHTS.div_ceil(columns);
    for first in (0..rows).step_by(step as usize) {
        let stored = matrix.read(first..rows.min(first + step), 0..columns)?;
        let halves = if element == target { stored } else { target.encode(&element.decode(&stored)) };
        ensure!(
            target.all_finite(&halves),
            "{} has values that are NaN or infinite as {}",
            matrix.location(),
            dtype.name()
        );
        file.write_all_at(&halves, end).map_err(TemporaryFileError)?;
        end += halves.len() as u64;
    }
    Ok(end)
}
