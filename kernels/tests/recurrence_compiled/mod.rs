//! The kernels of recurrent layers, through the real compiler.

use shardwright_kernels::Recurrence::{GatedDeltaNet, Mamba2};
use shardwright_kernels::cuda::Variant;
use shardwright_kernels::{MAX_STATE_DIM, Mixers, Recurrence, RecurrentHeads};
use shardwright_ops::Dtype;

use crate::{ARCHITECTURES, assert_compiles_without_spills};

/// Those of Qwen3.5 and of Nemotron 3.
const PUBLISHED: [(Recurrence, usize, usize); 2] = [(GatedDeltaNet, 128, 128), (Mamba2, 128, 64)];

fn variant(compute: u32, dtype: Dtype, (recurrence, key_dim, value_dim): (Recurrence, usize, usize)) -> Variant {
    let heads = RecurrentHeads { recurrence, key_heads: 1, group: 1, key_dim, value_dim, conv_width: 4 };
    Variant { compute, precision: dtype.into(), mixers: Mixers { recurrent: Some(heads), ..Mixers::from(16) } }
}

#[test]
fn the_recurrent_kernels_compile_without_spills() {
    for (compute, sizes) in [90, 86].into_iter().zip(PUBLISHED) {
        assert_compiles_without_spills(variant(compute, Dtype::Bf16, sizes));
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn the_recurrent_kernels_compile_for_every_architecture_without_spills() {
    for compute in ARCHITECTURES {
        for sizes in PUBLISHED {
            assert_compiles_without_spills(variant(compute, Dtype::Bf16, sizes));
        }
        assert_compiles_without_spills(variant(compute, Dtype::F16, (GatedDeltaNet, MAX_STATE_DIM, MAX_STATE_DIM)));
    }
}
