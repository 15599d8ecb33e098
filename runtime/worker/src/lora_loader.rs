//! Sends an adapter to a slot on all ranks: each pipeline stage gets its own modules, a few at a time.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use shardwright_loader::LoraAdapter;
use shardwright_planner::Plan;

use crate::command::Command;
use crate::lora::{LoraLoad, ModuleWeights};
use crate::replica::Replica;

/// A command ends with the module that takes it past this. That bounds the host memory of a load.
const BYTES_PER_COMMAND: usize = 4 << 20;

pub struct LoraLoader {
    /// The modules of each stage.
    stages: Vec<HashSet<String>>,
}

impl LoraLoader {
    pub fn new(plan: &Plan) -> Self {
        let first_ranks = plan.ranks().iter().step_by(plan.shards() as usize);
        Self { stages: first_ranks.map(|rank| rank.lora_slices().map(|slice| slice.module).collect()).collect() }
    }

    /// A batch that uses the slot's last adapter must have been given to every stage already.
    pub fn load(&self, replica: &Replica, slot: u32, adapter: &LoraAdapter) -> Result<()> {
        for (stage, names) in self.stages.iter().enumerate() {
            let mut own = adapter.modules().iter().filter(|module| names.contains(&module.name)).peekable();
            let mut is_first = true;
            while is_first || own.peek().is_some() {
                let (mut modules, mut bytes) = (Vec::new(), 0);
                while let Some(module) = own.next_if(|_| bytes < BYTES_PER_COMMAND) {
                    let matrices = adapter.read(module).context("cannot read an adapter's temporary file")?.into();
                    let (name, rank, scaling) = (module.name.clone(), module.rank, module.scaling);
                    modules.push(ModuleWeights { name, rank, scaling, matrices });
                    bytes += module.bytes();
                }
                let command = Command::LoadLora(LoraLoad { slot, is_first: std::mem::take(&mut is_first), modules });
                replica.send_to(stage..stage + 1, Arc::new(command))?.wait::<()>(|_| ())?;
            }
        }
        Ok(())
    }
}
