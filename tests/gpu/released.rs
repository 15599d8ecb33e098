//! What a released runtime reports only on GPUs. `tests/released/README.md` describes the fixtures.

#[path = "../released/fixtures/mod.rs"]
mod fixtures;

use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{eventually, serve};

use fixtures::{Facts, path, recording};

#[test]
fn released_flags_give_the_released_reports_on_gpus() {
    let mut facts = Facts::default();
    let folder = TinyModel::default().with("max_position_embeddings", 4096).in_folder();
    let flags = "--plan-version 1 --device cuda --memory-fraction 0.9 --max-batch-tokens 16 --max-batch-sequences 4";

    let server = serve(folder.path(), &format!("{flags} --shards 2 --max-context 64")).on("2xA10G").ready();
    for route in ["/info", "/readyz"] {
        facts.add_json(&format!("GET {route} "), &server.get(route).1);
    }
    let has_gpus = |metrics: &String| metrics.contains("shardwright_gpu_memory_used_bytes{");
    facts.add_metrics(&eventually("the GPUs' metrics", || Some(server.metrics()).filter(has_gpus)));

    // A released operator reads the end of the termination message.
    for fault in ["occupied:0:8000", "smaller:0:4000", "overhead:0:3000"] {
        let launch = serve(folder.path(), &format!("{flags} --max-context 4096 --min-concurrent-sequences 4500"));
        let message = launch.on("1xA10G").env("GPUSIM_FAULT", fault).refusal();
        if let Some(release) = recording().filter(|_| fault.starts_with("smaller")) {
            std::fs::write(path(&format!("{release}/termination.txt")), &message).unwrap();
        }
        let (_, shortfall) = message.rsplit_once("shortfall=").expect(&message);
        facts.add_json(&format!("shortfall= after {fault} "), &serde_json::from_str(shortfall).unwrap());
    }
    facts.assert_keeps("gpu.txt");
}
