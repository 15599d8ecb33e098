//! On a shared GPU, the server fills its own budget, and takes no other process's memory for its own.

use serde_json::{Value, json};
use shardwright_hub_standin::StandIn;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{Launch, serve};
use tempfile::TempDir;

use crate::assert_mentions;

const MPS_LIMIT: &str = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";
/// Half of an A10G leaves room for a neighbour of 8000 MiB.
const HALF: &str = "--memory-fraction 0.5";
/// These sequences take 17.6 GiB of the 19.9 that an A10G allows.
const NEARLY_FULL: &str = "--min-concurrent-sequences 4500 --max-context 4096";
/// With so much held, the libraries are being loaded. With the second, the arena is being taken.
const IN_THE_REHEARSAL: u64 = 350;
const AT_THE_ARENA: u64 = 5000;

fn model() -> TempDir {
    TinyModel::default().with("max_position_embeddings", 4096).in_folder()
}

fn launch(model: &TempDir, flags: &str, faults: &str) -> Launch {
    let flags = format!("--device cuda --max-batch-tokens 16 --max-batch-sequences 2 {flags}");
    serve(model.path(), &flags).on("2xA10G").env("GPUSIM_FAULT", faults)
}

fn mib(bytes: &Value) -> u64 {
    bytes.as_u64().unwrap() >> 20
}

/// What a server that becomes ready says of its first GPU, with the driver's own `peakBytes` added.
fn first_gpu(launch: Launch) -> Value {
    let mut server = launch.ready();
    let mut info = server.get("/info").1;
    server.terminate();
    assert_eq!(server.wait(), 0);
    let mut gpu = info["gpus"][0].take();
    gpu["peakBytes"] = server.gpu_report()[0]["peakBytes"].take();
    gpu["reserveBytes"] = info["plan"]["ranks"][0]["reserveBytes"].take();
    gpu
}

#[track_caller]
fn assert_fills(gpu: &Value, allowed_mib: u64, case: &str) {
    for figure in ["peakBytes", "heldBytes"] {
        assert!((allowed_mib * 9 / 10..=allowed_mib).contains(&mib(&gpu[figure])), "{case}: {figure} of {gpu}");
    }
}

fn shortfall(cause: &str) -> Value {
    cause.rsplit_once("shortfall=").map_or(Value::Null, |(_, code)| serde_json::from_str(code).unwrap())
}

#[test]
fn the_process_list_gives_what_is_held_exactly_whatever_its_ids() {
    let model = model();
    for (faults, others) in [
        ("neighbour:0:0:8000".to_owned(), 8000),
        ("neighbour:0:8000:0".to_owned(), 0),
        (format!("host-pids:0,neighbour:0:500:1000:{IN_THE_REHEARSAL}"), 1000),
        (format!("host-pids:0,neighbour:0:8000:100:{AT_THE_ARENA}"), 100),
    ] {
        let gpu = first_gpu(launch(&model, HALF, &faults));
        assert_fills(&gpu, 11294, &faults);
        assert_eq!((&gpu["heldIsEstimate"], mib(&gpu["otherProcessBytes"])), (&json!(false), others), "{faults}");
    }
}

#[test]
fn without_a_process_list_the_budget_is_still_filled_and_kept() {
    let model = model();
    for (flags, faults) in [
        ("", "no-process-list:0,neighbour:0:0:8000".to_owned()),
        ("", "empty-process-list:0,neighbour:0:8000:0".to_owned()),
        ("--shards 2", format!("no-process-list:0,neighbour:0:0:8000:{IN_THE_REHEARSAL}")),
        ("", format!("no-process-list:0,neighbour:0:8000:0:{IN_THE_REHEARSAL}")),
        // This neighbour's leaving hides most of what NCCL takes.
        ("--shards 2", format!("no-process-list:0,neighbour:0:600:0:{IN_THE_REHEARSAL}")),
        ("", format!("no-process-list:0,neighbour:0:0:8000:{AT_THE_ARENA}")),
        ("", format!("no-process-list:0,neighbour:0:2000:2300:{AT_THE_ARENA}")),
        // A neighbour's bare context is no larger than what the libraries could take.
        ("", format!("no-process-list:0,neighbour:0:0:400:{AT_THE_ARENA}")),
        ("", "no-nvml:0,neighbour:0:0:8000".to_owned()),
    ] {
        let gpu = first_gpu(launch(&model, &format!("{HALF} {flags}"), &faults));
        assert_fills(&gpu, 11294, &faults);
        assert_eq!(gpu["heldIsEstimate"], true, "{faults}");
    }
}

#[test]
fn a_neighbour_that_takes_the_arena_s_room_at_the_last_moment_only_shrinks_the_cache() {
    let gpu = first_gpu(launch(&model(), "", &format!("neighbour:0:0:8000:{AT_THE_ARENA}")));
    assert_fills(&gpu, 22589 - 8000, "what the neighbour leaves");
}

#[test]
fn memory_that_the_warmup_takes_beyond_the_budget_fails_it() {
    let model = model();
    for list in ["host-pids:0", "no-process-list:0", "no-nvml:0"] {
        let cause = launch(&model, HALF, &format!("{list},leak:0:300")).refusal();
        assert_mentions(&cause, &["memory check", "above the", "a memory fraction of 0.5"]);
        assert_eq!(shortfall(&cause), Value::Null, "{list}");
    }
}

#[test]
fn only_an_overhead_that_is_surely_ours_is_reported_as_one() {
    let model = model();
    let refusal = |flags: &str, faults: &str| launch(&model, &format!("{NEARLY_FULL} {flags}"), faults).refusal();
    for list in ["host-pids:0", "no-process-list:0"] {
        let crowded = shortfall(&refusal("", &format!("{list},neighbour:0:0:8000:{IN_THE_REHEARSAL}")));
        assert_eq!(crowded["cause"], "otherProcess", "{list}");
        let costly = shortfall(&refusal("", &format!("{list},overhead:0:3000,neighbour:0:0:500")));
        assert_eq!(costly["cause"], "overhead", "{list}");
        assert!((2700..=2800).contains(&mib(&costly["extraBytes"])), "{list}: {costly}");
    }
    // The libraries could have taken this much.
    for context in [0, 230] {
        let faults =
            format!("no-process-list:0,overhead:0:{context},neighbour:0:0:1100:{}", IN_THE_REHEARSAL + context);
        let unclear = refusal("--memory-fraction 0.84", &faults);
        assert_mentions(&unclear, &["whether to this process or another"]);
        assert_eq!(shortfall(&unclear), Value::Null);
    }
}

#[test]
fn the_fraction_is_of_an_mps_share() {
    let model = model();
    let by_the_daemon = launch(&model, "", "mps:0:6000,occupied:0:5000");
    let by_the_variable = launch(&model, "", "").env(MPS_LIMIT, "1=2G,0=6000M");
    // The server is first listed when this process starts, and then stands for the other clients too.
    let [first, overtaken] =
        ["8000", "3000:2000"].map(|other| launch(&model, "", &format!("mps:0:6000,neighbour:0:0:{other}")));
    for (launch, case) in [
        (by_the_daemon, "the daemon"),
        (by_the_variable, "the variable"),
        (first, "the first client"),
        (overtaken, "a later client"),
    ] {
        let gpu = first_gpu(launch);
        assert_eq!(mib(&gpu["totalBytes"]), 6000, "{case}");
        assert_fills(&gpu, 5400, case);
    }
    let flags = format!("{NEARLY_FULL} --shards 1");
    for launch in [launch(&model, &flags, "mps:0:6000"), launch(&model, &flags, "").env(MPS_LIMIT, "0=6000MB")] {
        let cause = launch.refusal();
        assert_mentions(&cause, &["MPS allows this process"]);
        assert_eq!(shortfall(&cause), json!({"cause": "gpuSize", "gpuBytes": 6000u64 << 20}));
    }
}

#[test]
fn the_reserve_holds_just_what_the_graphs_take() {
    let model = model();
    let [graphs, eager] = ["", "--enforce-eager"].map(|flags| first_gpu(launch(&model, flags, "")));
    let bytes = |gpu: &Value, name: &str| gpu[name].as_u64().unwrap();
    let taken = bytes(&graphs, "graphBytes");
    // The driver charges 4 KiB a node, and the planner allows 192 KiB for each of two graphs' three layers.
    assert!(taken > 0 && taken % 4096 == 0 && taken < (6 * 192) << 10, "{graphs}");
    assert_eq!(bytes(&graphs, "reserveBytes") - bytes(&eager, "reserveBytes"), taken);
    assert_eq!(bytes(&eager, "graphBytes"), 0);
}

/// Operators of other versions read this code, so it is spelt out here.
#[test]
fn a_server_with_too_little_memory_says_why_in_a_code() {
    let folder = TinyModel::default().with("max_position_embeddings", 4096).in_folder();
    let shortfall = |fault| {
        let flags = "--device cuda --max-batch-tokens 16 --min-concurrent-sequences 4500 --max-context 4096";
        let cause = serve(folder.path(), flags).on("1xA10G").env("GPUSIM_FAULT", fault).refusal();
        serde_json::from_str::<Value>(cause.rsplit_once("shortfall=").unwrap().1).unwrap()
    };
    assert_eq!(shortfall("occupied:0:8000"), json!({"cause": "otherProcess", "heldBytes": 8000u64 << 20}));
    let (smaller, larger) = (shortfall("smaller:0:4000"), shortfall("overhead:0:3000"));
    assert_eq!([&smaller["cause"], &larger["cause"]], ["gpuSize", "overhead"]);
    let mib = |bytes: &Value| bytes.as_u64().unwrap() >> 20;
    assert_eq!(mib(&larger["gpuBytes"]) - mib(&smaller["gpuBytes"]), 4000);
    assert!((2000..=3000).contains(&mib(&larger["extraBytes"])), "{larger}");
}

#[test]
fn a_server_with_a_plan_document_reports_a_shortfall_as_data() {
    let folder = TinyModel::default().with("max_position_embeddings", 4096).in_folder();
    let plan = json!({
        "version": 2, "shards": 1, "maxContextTokens": 4096, "minConcurrentSequences": 4500,
        "maxBatchTokens": 16, "maxBatchSequences": 4,
    });
    for (fault, shortfall) in [("occupied:0:8000", "otherProcess"), ("smaller:0:4000", "gpuSize")] {
        let server =
            serve(folder.path(), &format!("--device cuda --plan {plan}")).on("1xA10G").env("GPUSIM_FAULT", fault);
        let mut server = server.start();
        assert_ne!(server.wait(), 0);
        let report: Value = serde_json::from_str(&server.termination_message()).unwrap();
        assert_eq!([&report["cause"], &report["shortfall"]["cause"]], ["doesNotFit", shortfall]);
        assert!(!report["message"].as_str().unwrap().contains("shortfall="), "{report}");
    }
}

#[test]
fn a_model_that_cannot_run_is_refused_before_its_weights_are_downloaded() {
    let (hub, folder) = (StandIn::start().unwrap(), TinyModel::default().in_folder());
    hub.publish("test/tiny", folder.path()).unwrap();
    let launch = serve("test/tiny", "--memory-fraction 0.01").on("1xA10G").env("HF_ENDPOINT", hub.endpoint());
    assert_mentions(&launch.refusal(), &["does not fit", "memoryFraction 0.04"]);
    assert!(!format!("{:?}", hub.requests()).contains("safetensors"));
}
