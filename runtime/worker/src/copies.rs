//! The copies that come before a forward pass: of KV cache blocks, and of recurrent states.

use std::collections::HashMap;

use anyhow::Result;
use shardwright_kernels::Element::U32;
use shardwright_kernels::{CopyBlocks, Device, Op, Region, Tensor};
use shardwright_planner::layout::{Buffer, RankLayout};

use crate::batch::Batch;
use crate::model_runner::ModelRunner;

impl ModelRunner {
    pub fn copy_blocks_and_states(&mut self, batch: &Batch) -> Result<()> {
        let (model, device) = self.layout_and_device();
        let layout = batch.layout(model)?;
        let scratch = layout.workspace.region(Buffer::Partial);
        if !batch.blocks_to_copy.is_empty() {
            let tensors = Vec::from_iter(layout.with_draft().flat_map(RankLayout::kv_cache_tensors));
            copy_rows(device, &tensors, &batch.blocks_to_copy, scratch)?;
        }
        for round in in_rounds(&batch.states_to_copy) {
            let states = layout.state_tensors();
            let layers = (0..states[0].rows as u32).step_by(layout.state_slots as usize);
            let copies = layers.flat_map(|first| round.iter().map(move |slots| slots.map(|slot| first + slot)));
            copy_rows(device, &states, &Vec::from_iter(copies), scratch)?;
        }
        Ok(())
    }
}

fn copy_rows(device: &mut dyn Device, tensors: &[Tensor], copies: &[[u32; 2]], scratch: Region) -> Result<()> {
    for some in copies.chunks(scratch.bytes as usize / size_of::<[u32; 2]>()) {
        let pairs = Tensor::new(scratch, some.len(), 2, U32)?;
        device.write(pairs.offset, bytemuck::cast_slice(some))?;
        tensors.iter().try_for_each(|&blocks| device.run(Op::CopyBlocks(CopyBlocks { blocks, pairs })))?;
    }
    Ok(())
}

/// Divides copies that are meant to run one after another into the fewest rounds whose copies can run at once.
fn in_rounds(copies: &[[u32; 2]]) -> Vec<Vec<[u32; 2]>> {
    // For each slot, the first round in which it may be read, and that in which it may be written.
    let (mut readable, mut writable) = (HashMap::new(), HashMap::new());
    let mut rounds: Vec<Vec<[u32; 2]>> = Vec::new();
    for &[from, to] in copies {
        let round = *readable.get(&from).max(writable.get(&to)).unwrap_or(&0);
        rounds.resize(rounds.len().max(round + 1), Vec::new());
        rounds[round].push([from, to]);
        readable.insert(to, round + 1);
        for slot in [from, to] {
            writable.insert(slot, writable.get(&slot).map_or(0, |first| *first).max(round + 1));
        }
    }
    rounds
}

#[cfg(test)]
mod tests {
    use super::in_rounds;

    #[test]
    fn rounds_give_the_result_of_copying_in_order_and_no_copy_touches_another_one_s_destination() {
        assert_eq!(in_rounds(&[[0, 1], [1, 2], [1, 3], [4, 5]]), [[[0, 1], [4, 5]], [[1, 2], [1, 3]]]);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let copies = (0..10).map(|_| [random.u32(..6), random.u32(..6)]).filter(|[from, to]| from != to);
            let (copies, mut expected) = (Vec::from_iter(copies), [0, 1, 2, 3, 4, 5]);
            let mut slots = expected;
            copies.iter().for_each(|&[from, to]| expected[to as usize] = expected[from as usize]);
            for round in in_rounds(&copies) {
                for &[from, to] in &round {
                    assert_eq!(round.as_flattened().iter().filter(|slot| **slot == to).count(), 1);
                    slots[to as usize] = slots[from as usize];
                }
            }
            assert_eq!(slots, expected);
        }
    }
}
