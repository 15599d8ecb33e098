//! Fills a rank's LoRA slots, each with its own part of an adapter.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use shardwright_kernels::{Device, Dtype, LoraHeader, Op, PANEL, Tensor};
use shardwright_planner::layout::LoraSlice;

use crate::model_runner::ModelRunner;

const ELEMENT: usize = Dtype::BYTES as usize;

/// Some modules of an adapter, on their way to a slot.
#[derive(Serialize, Deserialize)]
pub struct LoraLoad {
    pub slot: u32,
    /// The first of an adapter's loads empties the slot.
    pub is_first: bool,
    pub modules: Vec<ModuleWeights>,
}

/// A whole module, in the model's 16-bit format.
#[derive(Serialize, Deserialize)]
pub struct ModuleWeights {
    pub name: String,
    pub rank: usize,
    pub scaling: f32,
    /// `A` as `[rank, inputs]`, and then `B` as `[outputs, rank]`.
    pub matrices: ByteBuf,
}

impl ModelRunner {
    pub fn load_lora(&mut self, LoraLoad { slot, is_first, modules }: &LoraLoad) -> Result<()> {
        ensure!(self.plan.lora().is_some_and(|lora| *slot < lora.max_loras), "the plan has no LoRA slot {slot}");
        let by_name = HashMap::<&str, _>::from_iter(modules.iter().map(|module| (&*module.name, module)));
        for slice in self.lora_slices.get_or_init(|| self.plan.ranks()[self.rank].lora_slices().collect()) {
            let device = self.backend.device();
            let header = match by_name.get(&*slice.module) {
                Some(module) => write_matrices(device, slice, *slot as usize, module)?,
                None if *is_first => LoraHeader::default(),
                None => continue,
            };
            device.write(slice.weights.header(*slot as usize, slice.index), bytemuck::bytes_of(&header))?;
        }
        self.progress.heartbeat();
        Ok(())
    }
}

fn write_matrices(
    device: &mut dyn Device,
    slice: &LoraSlice,
    slot: usize,
    module: &ModuleWeights,
) -> Result<LoraHeader> {
    let (ModuleWeights { name, rank, scaling, matrices }, [outputs, inputs]) =
        (module, slice.shape.map(|n| n as usize));
    ensure!(
        (1..=slice.weights.shape.max_rank).contains(rank) && matrices.len() == ELEMENT * rank * (inputs + outputs),
        "the LoRA weights of {name} do not fit the plan"
    );
    let (padded_rank, (a, b)) = (rank.next_multiple_of(PANEL), matrices.split_at(ELEMENT * rank * inputs));
    let [own_a, own_b] = slice.weights.matrices(slot, slice.index, padded_rank);
    let columns = ELEMENT * slice.columns.start as usize..ELEMENT * slice.columns.end as usize;
    write_padded(device, own_a, a.chunks_exact(ELEMENT * inputs).map(|row| &row[columns.clone()]))?;
    let rows = slice.rows.iter().cloned().flatten();
    write_padded(device, own_b, rows.map(|row| &b[ELEMENT * rank * row as usize..][..ELEMENT * rank]))?;
    Ok(LoraHeader { rank: padded_rank as u32, scaling: *scaling })
}

/// Zeros fill up both the rows and the columns.
fn write_padded<'a>(device: &mut dyn Device, matrix: Tensor, rows: impl Iterator<Item = &'a [u8]>) -> Result<()> {
    let mut bytes = vec![0; matrix.bytes()];
    for (target, row) in bytes.chunks_exact_mut(ELEMENT * matrix.columns).zip(rows) {
        target[..row.len()].copy_from_slice(row);
    }
    device.write(matrix.offset, &bytes)?;
    Ok(device.run(Op::Pack(matrix))?)
}
