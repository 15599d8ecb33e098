//! Each fault keeps the server from being ready, or stops it, with the cause.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{Server, eventually, serve};

use crate::{TEXT, assert_mentions};

const TWO_GPUS: &str = "--device cuda --shards 2 --max-batch-tokens 16";

fn refusal(model: &TinyModel, flags: &str, fault: &str) -> String {
    let folder = model.in_folder();
    serve(folder.path(), &format!("{TWO_GPUS} {flags}")).on("2xA10G").env("GPUSIM_FAULT", fault).refusal()
}

#[test]
fn a_nan_weight_is_named_even_where_the_warmup_would_not_use_it() {
    let mut model = TinyModel::default();
    *model.values("model.embed_tokens.weight").last_mut().unwrap() = f32::NAN;
    assert_mentions(&refusal(&model, "", ""), &["rank 1", "model.embed_tokens.weight", "NaN"]);
}

#[test]
fn weights_that_overflow_fail_the_warmup() {
    let mut model = TinyModel::default();
    model.values("model.norm.weight").fill(3e38);
    assert_mentions(&refusal(&model, "", ""), &["warmup", "outputs are NaN or infinite"]);
}

#[test]
fn a_rank_that_computes_wrongly_is_named() {
    let model = TinyModel::default();
    assert_mentions(
        &refusal(&model, "", "wrong-result:1"),
        &["kernels check", "rank 1 (GPU-", "where the CPU op gives"],
    );
    assert_mentions(&refusal(&model, "", "wrong-gemm:0"), &["rank 0", "matrix product"]);
}

#[test]
fn a_hung_rank_is_named() {
    let cause = refusal(&TinyModel::default(), "--stall-timeout 20", "hang:1");
    assert_mentions(&cause, &["kernels check", "rank 1", "hung"]);
}

fn long_stream(server: &Server) -> impl Iterator<Item = Value> + use<> {
    server.stream(TEXT, json!({"prompt": "go", "max_tokens": 20_000, "ignore_eos": true}))
}

fn on_two_gpus(fault: &str) -> Server {
    let folder = TinyModel::default().with("max_position_embeddings", 20_480).in_folder();
    serve(folder.path(), &format!("{TWO_GPUS} --stall-timeout 600")).on("2xA10G").env("GPUSIM_FAULT", fault).ready()
}

#[test]
fn a_rank_that_dies_fails_the_requests_and_is_named_without_waiting_for_its_peer() {
    let mut server = on_two_gpus("fail-collective:1:2000");
    assert_mentions(&long_stream(&server).last().unwrap()["error"].to_string(), &["server stopped"]);
    assert_eq!(server.wait(), 1);
    assert_mentions(&server.termination_message(), &["rank 1 (GPU-a1", "LAUNCH_FAILED"]);
}

#[test]
fn a_fatal_xid_ends_an_idle_server_or_a_hung_one_and_another_program_s_does_not() {
    for is_hung in [false, true] {
        let mut server = on_two_gpus("hang:0:2000");
        server.raise_xid(1, 31);
        eventually("a warning", || server.log().contains("XID 31").then_some(()));
        server.complete(json!({"prompt": "go", "max_tokens": 1}));

        let stream = is_hung.then(|| long_stream(&server));
        eventually("the hang", || {
            (!is_hung || server.gpu_report()[0]["launches"].as_u64() >= Some(1999)).then_some(())
        });
        server.raise_xid(1, 79);
        assert!(stream.is_none_or(|stream| stream.last().unwrap()["error"].is_object()));
        assert_eq!(server.wait(), 1);
        assert_mentions(&server.termination_message(), &["rank 1 (GPU-a1", "fatal XID 79"]);
    }
}

#[test]
fn a_mig_instance_is_measured_as_itself_and_ends_only_by_its_own_xids_or_its_gpu_s() {
    let folder = TinyModel::default().in_folder();
    for is_whole_gpu in [false, true] {
        let launch = serve(folder.path(), "--device cuda --max-batch-tokens 16").on("A100-3g.20gb");
        let mut server = launch.env("GPUSIM_FAULT", "occupied:0:1000").ready();
        let gpu = server.get("/info").1["gpus"][0].take();
        assert_eq!((&gpu["otherProcessBytes"], &gpu["heldIsEstimate"]), (&json!(1000u64 << 20), &json!(false)));
        let size = format!("total_bytes{{gpu={},rank=\"0\"}} {}\n", gpu["uuid"], 19968u64 << 20);
        eventually(&size, || server.metrics().contains(&size).then_some(()));

        server.raise_xid_in_instance(0, 94, 2);
        if is_whole_gpu {
            server.raise_xid(0, 48)
        } else {
            server.raise_xid_in_instance(0, 48, 1)
        }
        assert_eq!(server.wait(), 1);
        assert_mentions(&server.termination_message(), &["rank 0 (MIG-a0", "fatal XID 48"]);
    }
}

#[test]
fn each_gpu_s_memory_is_a_metric() {
    let server = on_two_gpus("occupied:1:1000");
    for (rank, gpu) in server.get("/info").1["gpus"].as_array().unwrap().iter().enumerate() {
        let used = gpu["heldBytes"].as_f64().unwrap() + gpu["otherProcessBytes"].as_f64().unwrap();
        let name = format!("gpu_memory_used_bytes{{gpu={},rank=\"{rank}\"}}", gpu["uuid"]);
        eventually(&name, || server.metrics().contains(&format!("{name} {used}\n")).then_some(()));
    }
}

#[test]
fn a_rank_that_hangs_while_serving_fails_its_requests_and_ends_the_process() {
    let folder = TinyModel::default().in_folder();
    let launch = serve(folder.path(), &format!("{TWO_GPUS} --stall-timeout 20")).on("2xA10G");
    let mut server = launch.env("GPUSIM_FAULT", "hang:1:1000").ready();
    let (status, reply) =
        server.post("/v1/completions", json!({"prompt": "go", "max_tokens": 200, "ignore_eos": true}));
    assert_eq!((status, server.wait()), (503, 1), "{reply}");
    assert_mentions(&server.termination_message(), &["rank 1 (GPU-a1", "hung"]);
}

#[test]
fn too_little_memory_is_put_down_to_its_cause() {
    // These sequences take 17.2 GiB of the 19.9 that each GPU allows.
    let (model, flags) = (TinyModel::default(), "--min-concurrent-sequences 8800 --max-context 4096");
    let model = model.with("max_position_embeddings", 4096);
    assert_mentions(&refusal(&model, flags, "occupied:1:8000"), &["rank 1", "another process holds 7.8 GiB"]);
    assert_mentions(&refusal(&model, flags, "occupied:1:4500"), &["rank 1", "another process holds 4.4 GiB"]);
    assert_mentions(&refusal(&model, flags, "overhead:0:2000"), &["rank 0", "overhead of"]);
    assert_mentions(&refusal(&model, flags, "smaller:1:4000"), &["the GPU is smaller than planned", "Needs"]);
}

#[test]
fn memory_that_others_hold_only_shrinks_a_cache_that_is_still_large_enough() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), TWO_GPUS).on("2xA10G").env("GPUSIM_FAULT", "occupied:0:12000").ready();
    let gpu = server.get("/info").1["gpus"][0].take();
    assert_eq!(gpu["otherProcessBytes"], 12000u64 << 20);
    assert!(gpu["heldBytes"].as_u64() < Some(11 << 30), "{gpu}");
}

#[test]
fn a_server_that_asked_for_gpus_never_serves_from_the_cpu() {
    let folder = TinyModel::default().in_folder();
    assert_mentions(&serve(folder.path(), "--device cuda").with_driver().refusal(), &["sees no GPU"]);
    assert_mentions(&serve(folder.path(), "--shards 4").on("2xA10G").refusal(), &["Needs 4 GPUs", "has 2"]);
    assert_mentions(&serve(folder.path(), "").on("1xT4").refusal(), &["T4", "sm_75"]);
}
