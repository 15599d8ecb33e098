//! The tiling of our own product kernels.

use shardwright_tests::checks::quantized::TOLERANCE;
use shardwright_tests::quantized::quantized;
use shardwright_tests::reference::{Agreement, cases};
use shardwright_tests::server::serve;

use super::ON_GPUS;
use crate::assert_mentions;

const SETTING: &str = "SHARDWRIGHT_TILE_SIZES";

/// The warmup's check runs dense and 16-bit weights through these kernels.
#[test]
fn other_tile_sizes_give_the_same_output_and_none_has_bank_conflicts() {
    let folder = quantized("awq-experts").in_folder();
    let others = "FEW_TILE=24,FEW_WARPS=3,FEW_DEPTH=64,MANY_TILE=32,MANY_WARPS=2,MANY_STAGES=7,MANY_HALF_STAGES=2";
    let reads = ["", others].map(|sizes| {
        let launch = serve(folder.path(), &format!("{ON_GPUS} --matmul own")).on("1xA10G");
        let mut server = launch.env(SETTING, sizes).ready();
        let found = Agreement::alone(&server, &cases("quantized/awq-experts")[5..]);
        assert!(found.wrong_tokens == 0 && found.mean_error() < TOLERANCE, "{found:?}");
        server.terminate();
        assert_eq!(server.wait(), 0);
        let kernels = server.gpu_report()[0]["kernels"].take();
        for kernel in ["experts_many_half", "experts_many_int4", "matmul_many_int4"] {
            assert_eq!(kernels[kernel]["bankConflicts"], 0, "{kernel}");
        }
        kernels["experts_many_int4"]["globalReadBytes"].as_u64().unwrap()
    });
    // A tile half as large on each side reads its operands more often.
    assert!(2 * reads[1] > 3 * reads[0], "{reads:?}");
}

#[test]
fn a_tile_size_that_cannot_work_is_refused_by_name() {
    let folder = quantized("gptq").in_folder();
    for (sizes, why) in [("MANY_STAGES=9", "lower MANY_STAGES"), ("FEW_TILE=12", "FEW_TILE must be a multiple of 8")] {
        assert_mentions(&serve(folder.path(), ON_GPUS).on("1xA10G").env(SETTING, sizes).refusal(), &[why]);
    }
}
