//! The deadlock between loading code and a collective.

use std::ptr::null_mut;
use std::sync::Barrier;

use cudarc::cublas::sys::cublasStatus_t::{CUBLAS_STATUS_EXECUTION_FAILED, CUBLAS_STATUS_SUCCESS};
use cudarc::driver::sys::{self as cu, CUresult::CUDA_ERROR_LAUNCH_FAILED};
use cudarc::nccl::sys::{self as nccl, ncclResult_t::*};

use crate::blas::Gemm;
use crate::blas_lt::Matmul;
use crate::collectives::{all_reduce, on_ranks};
use crate::device::{OK, ptx};
use crate::host::host;

#[test]
fn a_first_use_after_a_collective_needs_a_wait() {
    for code in ["cublasGemmEx", "cublasLtMatmul", "ncclAllReduce", "a module", "the kernel `test`"] {
        for waits in [true, false] {
            let message = if waits { String::new() } else { format!("loads {code}") };
            let barrier = Barrier::new(2);
            host("2xL4").prints(&message).run(|| {
                on_ranks(2, |rank, device, communicator| {
                    let (gemm, matmul, buffer) = (Gemm::tiny(device), Matmul::tiny(device), device.upload(&[0f32; 8]));
                    let module = device.load(ptx("")).unwrap();
                    barrier.wait();
                    assert_eq!(all_reduce(device, communicator, buffer, buffer, 1), ncclSuccess);
                    if waits {
                        assert_eq!(device.synchronize(), OK);
                    }
                    barrier.wait();
                    let succeeded = match code {
                        "cublasGemmEx" => gemm.run() as u32 == 0,
                        "cublasLtMatmul" => matmul.run() as u32 == 0,
                        "ncclAllReduce" => all_reduce(device, communicator, buffer, buffer, 8) == ncclSuccess,
                        "a module" => device.load(ptx("")).is_ok(),
                        _ => call!(cu::cuModuleGetFunction, &mut null_mut(), module, c"test".as_ptr()) == OK,
                    };
                    assert_eq!([succeeded, device.synchronize() == OK], [waits; 2], "rank {rank}");
                });
            });
        }
    }
}

#[test]
fn a_load_deadlocks_with_a_peer_that_is_ahead() {
    let message = "deadlock: GPU 1 loads cublasGemmEx for bf16 into f32 at m 1, n 1, k 2 \
                   while GPU 0 waits for it in ncclAllReduce of 1 f32";
    host("2xA10G").prints(message).run(|| {
        let barrier = Barrier::new(2);
        on_ranks(2, |rank, device, communicator| {
            let (gemm, buffer) = (Gemm::tiny(device), device.upload(&[0f32]));
            barrier.wait();
            if rank == 0 {
                assert_eq!(gemm.run(), CUBLAS_STATUS_SUCCESS);
                assert_eq!(all_reduce(device, communicator, buffer, buffer, 1), ncclSuccess);
                barrier.wait();
            } else {
                barrier.wait();
                assert_eq!(gemm.run(), CUBLAS_STATUS_EXECUTION_FAILED);
            }
            assert_eq!(device.synchronize(), CUDA_ERROR_LAUNCH_FAILED, "neither rank hangs");
        });
    });
}

#[test]
fn a_capture_loads_too_and_a_launched_graph_is_in_flight() {
    host("2xA10G").prints("its own ncclAllReduce of 1 f32 among GPUs [0, 1] is in flight").run(|| {
        let barrier = Barrier::new(2);
        on_ranks(2, |_, device, communicator| {
            let (gemm, buffer) = (Gemm::tiny(device), device.upload(&[0f32]));
            let reduce = || assert_eq!(all_reduce(device, communicator, buffer, buffer, 1), ncclSuccess);
            gemm.run();
            barrier.wait();
            reduce();
            assert_eq!(device.synchronize(), OK);
            // A captured collective is not in flight, so a load may follow it.
            let graph = device.capture(|| {
                reduce();
                assert_eq!(gemm.with_depth(1).run(), CUBLAS_STATUS_SUCCESS);
            });
            barrier.wait();
            assert_eq!(device.replay(graph), OK);
            device.begin_capture();
            assert_eq!(gemm.with_depth(0).run(), CUBLAS_STATUS_EXECUTION_FAILED);
        });
    });
}

#[test]
fn barriers_around_first_uses_make_steps_safe() {
    for has_barriers in [true, false] {
        host("3xA10G").prints(if has_barriers { "" } else { "deadlock" }).run(|| {
            let barrier = Barrier::new(3);
            let outcomes = on_ranks(3, |_, device, communicator| {
                let (gemm, buffer) = (Gemm::tiny(device), device.upload(&[0f32; 16]));
                barrier.wait();
                let meet = || {
                    assert_eq!(device.synchronize(), OK);
                    barrier.wait();
                };
                for depth in [1, 2] {
                    let (product, counts) = (gemm.with_depth(depth), [depth as usize, 8 * depth as usize]);
                    let reduce = |count| all_reduce(device, communicator, buffer, buffer, count);
                    if has_barriers {
                        meet();
                        product.run();
                        meet();
                        for count in counts {
                            reduce(count);
                            meet();
                        }
                    }
                    for count in counts.repeat(10) {
                        product.run();
                        reduce(count);
                    }
                }
                device.synchronize()
            });
            assert_eq!(outcomes, [if has_barriers { OK } else { CUDA_ERROR_LAUNCH_FAILED }; 3]);
        });
    }
}

#[test]
fn a_collective_without_a_live_peer_blocks_no_load() {
    for (ranks, aborts) in [(1, false), (2, true)] {
        host("2xA10G").run(|| {
            on_ranks(ranks, |_, device, communicator| {
                let buffer = device.upload(&[0f32]);
                assert_eq!(all_reduce(device, communicator, buffer, buffer, 1), ncclSuccess);
                if aborts {
                    assert_eq!(call!(nccl::ncclCommAbort, communicator), ncclSuccess);
                }
                assert!(device.load(ptx("")).is_ok());
            });
        });
    }
}
