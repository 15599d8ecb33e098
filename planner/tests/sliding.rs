//! The KV cache of models whose layers have a sliding window.

use shardwright_planner::layout::KvCacheGroup;
use shardwright_planner::{Bytes, Gpu, GpuNode, Hardware, ModelConfig, Plan, Request, plan};

fn gemma_27b() -> ModelConfig {
    ModelConfig::parse(include_str!("configs/gemma-3-27b.json")).unwrap()
}

fn on_one_h100(context: u64) -> Plan {
    let request = Request { max_context_tokens: Some(context), ..Request::default() };
    plan(&gemma_27b(), &request, &Hardware::Gpus(GpuNode { gpu: Gpu::known("H100").unwrap(), count: 1 })).unwrap()
}

fn full_and_sliding_groups(plan: &Plan) -> (usize, usize) {
    let groups = plan.ranks()[0].kv_cache_groups();
    let full = groups.iter().filter(|group| **group == KvCacheGroup::Full).count();
    (full, groups.len() - full)
}

/// It has 10 full layers and 52 sliding ones, and a layer keeps 8 KiB a token.
#[test]
fn gemma_3_27b_fits_one_h100_at_its_whole_context() {
    let plan = on_one_h100(131_072);
    assert_eq!((plan.full_sequences(), full_and_sliding_groups(&plan)), (1, (2, 11)));
    // In groups of 5 layers. A sliding one holds a window that straddles a block, and a step.
    let tokens = 10 * 131_072 + 55 * (1024 + 16 + 2048);
    assert_eq!(plan.with_least_cache().tightest_rank().kv_cache, Bytes(8192 * tokens));
}

#[test]
fn a_window_that_covers_the_context_needs_no_groups() {
    let plan = on_one_h100(1024);
    assert_eq!((full_and_sliding_groups(&plan), plan.kv_cache_tokens()), ((1, 0), 16 * plan.kv_blocks()));
}

#[test]
fn groups_are_given_up_where_their_padding_is_all_that_does_not_fit() {
    let plan = on_one_h100(2048);
    let least = plan.with_least_cache().tightest_rank();
    let tight = plan.refit(|_| (least.total() - Bytes::mib(20), least.reserve)).unwrap();
    assert_eq!([&plan, &tight].map(full_and_sliding_groups), [(2, 11), (1, 0)]);
    assert_eq!(tight.full_sequences(), 1);
}
