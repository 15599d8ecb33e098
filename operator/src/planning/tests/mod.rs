mod choice;
mod clouds;
mod descriptions;
mod history;
mod resources;
mod sharing;
mod spanning;
mod speculation;
mod tasks;
mod versions;

use serde_json::{Value, json};

use super::*;
use crate::fixtures::*;

fn a100(count: u32) -> Value {
    gpu_node(count, "NVIDIA-A100-SXM4-80GB", 81920)
}

fn cordoned(mut node: Value) -> Value {
    node["spec"]["unschedulable"] = true.into();
    node
}

fn admits(plan: &Plan, manifest: &Value) -> bool {
    node(manifest).matches_any(&plan.node_selector_terms)
}

fn placed(plan: Result<Plan, Cause>) -> String {
    let plan = plan.unwrap();
    format!("{} x {}", plan.shards, plan.gpu_product.unwrap())
}

#[track_caller]
fn assert_rejected(plan: Result<Plan, Cause>, reason: Reason, words: &str) {
    let cause = plan.unwrap_err();
    assert_eq!(cause.reason, reason, "{}", cause.message);
    assert!(cause.message.contains(words), "{}", cause.message);
}
