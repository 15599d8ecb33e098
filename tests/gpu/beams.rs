//! Beam search on GPUs gives what transformers gives.

use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::reference::{Agreement, Search, cases, searches};
use shardwright_tests::server::{eventually, serve};

use crate::TOLERANCE;

/// The simulated driver refuses a kernel any pointer to another GPU's memory.
fn searches_and_plain_requests_match_together_on(gpus: usize) {
    let folder = TinyModel::default().with("torch_dtype", "float16").in_folder();
    let flags = format!("--device cuda --shards {gpus} --max-batch-tokens 48 --max-batch-sequences 16");
    let server = serve(folder.path(), &flags).on("8xA10G").ready();
    std::thread::scope(|scope| {
        scope.spawn(|| Agreement::batched(&server, &cases("tiny")).assert_within(TOLERANCE, 50));
        Search::assert_all(&server, &searches("tiny"));
    });
    let copies = || server.gpu_report()[gpus - 1]["kernels"]["copy_blocks"]["launches"].as_u64();
    eventually("blocks to be copied on the last GPU", || copies().filter(|launches| *launches > 20));
}

#[test]
fn searches_match_on_one_and_three_gpus() {
    [1, 3].into_iter().for_each(searches_and_plain_requests_match_together_on);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn searches_match_on_every_other_number_of_gpus() {
    [2, 4, 5, 6, 7, 8].into_iter().for_each(searches_and_plain_requests_match_together_on);
}
