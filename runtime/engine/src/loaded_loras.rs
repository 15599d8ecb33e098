//! What the ranks have in their LoRA slots. It follows [`LoraSlots`] just before a step is launched.

use std::sync::Arc;

use anyhow::Result;
use shardwright_loader::LoraAdapter;
use shardwright_planner::Plan;
use shardwright_worker::{LoraLoader, Replica};

use crate::lora_slots::{LoraId, LoraSlots};
use crate::metrics::Metrics;

/// An adapter, and the slot that it must be copied to.
pub type Load = (u32, Arc<LoraAdapter>);

pub struct LoadedLoras {
    loader: LoraLoader,
    slots: Vec<Option<LoraId>>,
    metrics: Arc<Metrics>,
}

impl LoadedLoras {
    pub fn new(plan: &Plan, metrics: Arc<Metrics>) -> Self {
        let slots = vec![None; plan.ranks()[0].max_loras()];
        Self { loader: LoraLoader::new(plan), slots, metrics }
    }

    /// Where the ranks differ from `wanted`. `find` gives an adapter, unless no request has it any more.
    pub fn missing(&self, wanted: &LoraSlots, find: impl Fn(LoraId) -> Option<Arc<LoraAdapter>>) -> Vec<Load> {
        let differing = (0..).zip(wanted.adapters().zip(&self.slots)).filter(|(_, (wanted, held))| wanted != *held);
        differing.filter_map(|(slot, (wanted, _))| Some((slot, find(wanted?)?))).collect()
    }

    pub fn load(&mut self, replica: &Replica, loads: Vec<Load>) -> Result<()> {
        for (slot, adapter) in loads {
            let _timer = self.metrics.lora_load_time.start_timer();
            self.loader.load(replica, slot, &adapter)?;
            self.slots[slot as usize] = Some(adapter.id());
        }
        Ok(())
    }
}
