//! Sending and receiving between pipeline stages.

use std::process::Command;
use std::{env, thread};

use shardwright_kernels::cuda::{Cuda, NcclId, gpus};
use shardwright_kernels::{Device, Element, Op, Sum, single_rank};
use shardwright_ops::{Bytes, Dtype};

use crate::common::floats;

/// Gives the second stage's process the id.
const ID: &str = "PIPELINE_TEST_ID";

/// A real NCCL needs a GPU for each stage. On the simulator, each process has its own.
fn open(stage: usize) -> Cuda {
    let gpus = gpus().unwrap();
    let mut cuda = Cuda::new(&gpus[stage % gpus.len()], Dtype::Bf16, 16, single_rank()).unwrap();
    cuda.allocate(Bytes(4096)).unwrap();
    cuda
}

#[test]
fn two_processes_pass_tensors_both_ways_in_stream_order() {
    let (parts, sum) = (floats(0, 2, 3), floats(256, 1, 3));
    if let Ok(id) = env::var(ID) {
        let mut cuda = open(1);
        cuda.join_pipeline(serde_json::from_str(&id).unwrap(), 1, 2).unwrap();
        for _ in 0..3 {
            cuda.receive(parts, 0).unwrap();
            cuda.run(Op::Sum(Sum { parts, output: sum })).unwrap();
            cuda.send(sum, 0).unwrap();
        }
        return cuda.between_barriers(|_| Ok(())).unwrap();
    }
    let (id, mut cuda) = (NcclId::new().unwrap(), open(0));
    let mut second = Command::new(env::current_exe().unwrap());
    second.args([thread::current().name().unwrap(), "--exact"]).env(ID, serde_json::to_string(&id).unwrap());
    let mut second = second.spawn().unwrap();
    // The stages' communicator is independent of the tensor-parallel one, which only this stage has.
    cuda.join(NcclId::new().unwrap()).unwrap();
    cuda.join_pipeline(id, 0, 2).unwrap();
    for step in 0..3 {
        cuda.write(0, &Element::F32.encode(&[1.0, 2.0, 3.0, 10.0, 20.0, step as f32])).unwrap();
        cuda.send(parts, 1).unwrap();
        cuda.receive(floats(1024 + 12 * step, 1, 3), 1).unwrap();
    }
    let sums = (&mut cuda as &mut dyn Device).read_floats(floats(1024, 3, 3)).unwrap();
    assert_eq!(sums, [11.0, 22.0, 3.0, 11.0, 22.0, 4.0, 11.0, 22.0, 5.0]);
    assert!(cuda.send(floats(4092, 1, 2), 1).is_err() && cuda.receive(floats(4092, 1, 2), 1).is_err());
    assert!(second.wait().unwrap().success());
}

#[test]
fn a_stage_must_have_joined_and_name_a_peer() {
    let (mut cuda, values, id) = (open(0), floats(0, 1, 1), NcclId::new().unwrap());
    let assert_refused = |outcome: shardwright_kernels::Result<()>, cause: &str| {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    };
    assert_refused(cuda.send(values, 1), "has not joined a pipeline");
    assert_refused(cuda.receive(values, 1), "has not joined a pipeline");
    assert_refused(cuda.join_pipeline(id, 2, 2), "no rank 2 among 2");
    cuda.join_pipeline(id, 0, 1).unwrap();
    assert!(!cuda.uses_nccl());
    assert_refused(cuda.join_pipeline(id, 0, 1), "already joined");
    for stage in [0, 1, 1 << 32] {
        assert_refused(cuda.send(values, stage), "is no peer of stage 0 among 1");
    }
}
