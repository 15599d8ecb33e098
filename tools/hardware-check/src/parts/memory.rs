//! Compares the GPU memory of a running server with its plan.

use anyhow::{Context, Result, ensure};
use nvml_wrapper::Nvml;
use serde_json::Value;
use shardwright_planner::{Bytes, ModelConfig, Request};

use super::harness::Harness;
use crate::figures;

/// The memory that all processes use on the first GPU.
pub fn in_use(harness: Harness) -> Result<Bytes> {
    Ok(Bytes(Nvml::init()?.device_by_uuid(harness.gpu.uuid.as_str())?.memory_info()?.used))
}

/// `idle` is what was [in use](in_use) before the server started.
pub fn compare_with_the_plan(
    subject: &str,
    harness: Harness,
    shards: u32,
    info: &Value,
    idle: Result<Bytes>,
) -> Result<()> {
    let bytes = |at: &str| info.pointer(at).and_then(Value::as_u64).map(Bytes).context(format!("no {at} in /info"));
    let planned = |name: &str| bytes(&format!("/plan/ranks/0/{name}Bytes"));
    let arena = planned("weight")? + planned("kvCache")? + planned("workspace")?;
    let (budget, held) = (planned("budget")?, bytes("/gpus/0/heldBytes")?);
    let (overhead, reserve) = (mib(held - arena), mib(reserve_unmeasured(harness, shards)?));
    let about = if info["gpus"][0]["heldIsEstimate"] == true { "an estimated " } else { "" };
    let fact = format!("{about}{} held when ready, of {} allowed", mib(held), mib(budget));
    let fact = format!("{fact}; {overhead} beyond the arena, where the planner reserves {reserve}");
    figures::note(subject, &fact)?;
    ensure!(arena <= held && held <= budget, "the memory held is not between the arena and what is allowed");

    // Measure again after the load: the server's own figure is from its warmup, and may be an estimate.
    match idle.and_then(|idle| Ok(in_use(harness)? - idle)) {
        Err(error) => println!("held after the loads: not measured, as NVML is absent ({error})"),
        Ok(held) if held < arena => println!("held after the loads: not measured, as NVML does not see the server"),
        Ok(held) => {
            figures::note(subject, &format!("{fact}; {} after the loads, by NVML", mib(held)))?;
            ensure!(held <= budget, "the server has outgrown its share of the GPU");
        }
    }
    Ok(())
}

/// The reserve that the operator would plan with. The one in `/info` has been refitted to measurements.
fn reserve_unmeasured(harness: Harness, shards: u32) -> Result<Bytes> {
    let model = ModelConfig::parse(&harness.workload().shape.config().to_string())?;
    Ok(harness.plan(&model, &Request { shards: Some(shards), ..Request::default() })?.tightest_rank().reserve)
}

fn mib(amount: Bytes) -> String {
    format!("{} MiB", amount.0 >> 20)
}
