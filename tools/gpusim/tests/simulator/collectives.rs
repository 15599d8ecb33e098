//! NCCL.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

use cudarc::driver::sys::CUresult::{CUDA_ERROR_LAUNCH_FAILED, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
use cudarc::nccl::sys::ncclDataType_t::{self, *};
use cudarc::nccl::sys::{self as nccl, ncclComm_t, ncclResult_t, ncclResult_t::*};

use crate::device::{Device, MIB, OK, Pinned, to_bf16, to_f16};
use crate::host::host;

pub fn all_reduce(device: &Device, communicator: ncclComm_t, from: u64, to: u64, count: usize) -> ncclResult_t {
    sum(device, communicator, ncclFloat32, [from, to], count)
}

fn sum(
    device: &Device,
    communicator: ncclComm_t,
    datatype: ncclDataType_t,
    [from, to]: [u64; 2],
    count: usize,
) -> ncclResult_t {
    let sum = nccl::ncclRedOp_t::ncclSum;
    call!(nccl::ncclAllReduce, from as _, to as _, count, datatype, sum, communicator, device.stream.cast())
}

fn gather(
    device: &Device,
    communicator: ncclComm_t,
    datatype: ncclDataType_t,
    [from, to]: [u64; 2],
    count: usize,
) -> ncclResult_t {
    call!(nccl::ncclAllGather, from as _, to as _, count, datatype, communicator, device.stream.cast())
}

fn last_error() -> String {
    let text = call!(nccl::ncclGetLastError, null_mut());
    call!(CStr::from_ptr, text).to_string_lossy().into()
}

/// Runs a thread for each rank, on the GPU of the same number.
pub fn on_ranks<R: Send>(ranks: i32, work: impl Fn(i32, &Device, ncclComm_t) -> R + Sync) -> Vec<R> {
    let id = fetch!(nccl::ncclGetUniqueId);
    let run = &|rank| work(rank, &Device::open(rank), fetch!(nccl::ncclCommInitRank, ranks, id, rank));
    thread::scope(|scope| {
        let threads: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn every_rank_gets_the_same_sum() {
    host("3xA10G").run(|| {
        on_ranks(3, |rank, device, communicator| {
            let (input, output) = (device.allocate(8), device.allocate(8));
            let before = device.free_bytes();
            for round in 0..200 {
                // The first sum is 0 only in rank order.
                device.write(input, &[[1.0, 1e8, -1e8][rank as usize], (round + rank) as f32]);
                let output = if round % 2 == 0 { input } else { output };
                assert_eq!(all_reduce(device, communicator, input, output, 2), ncclSuccess);
                assert_eq!(device.download::<f32>(output, 2), [0.0, (3 * round + 3) as f32]);
            }
            assert_eq!(before - device.free_bytes(), 200 * MIB);
            assert_eq!(call!(nccl::ncclCommDestroy, communicator), ncclSuccess);
            assert_eq!(device.free_bytes() - before, 400 * MIB);
        });
    });
}

#[test]
fn a_waiting_rank_meets_an_idle_one() {
    host("2xA10G").run(|| {
        let (queued, finished) = (Barrier::new(2), Barrier::new(2));
        on_ranks(2, |rank, device, communicator| {
            let (buffer, pinned) = (device.upload(&[1.0f32]), Pinned::new(0));
            all_reduce(device, communicator, buffer, buffer, 1);
            let graph = device.capture(|| {
                all_reduce(device, communicator, buffer, buffer, 1);
                pinned.download(device, buffer);
            });
            if rank == 0 {
                // The peer has queued the first sum by now, and queues the second after this rank has begun to wait.
                queued.wait();
                assert_eq!([device.replay(graph), device.synchronize()], [OK; 2]);
                finished.wait();
            } else {
                queued.wait();
                thread::sleep(Duration::from_millis(100));
                assert_eq!(device.replay(graph), OK);
                finished.wait();
                assert_eq!(pinned.get(), 0, "its stream runs no further than the sum");
                assert_eq!(device.synchronize(), OK);
            }
            assert_eq!(f32::from_bits(pinned.get()), 4.0);
        });
    });
}

#[test]
fn a_graph_needs_a_warm_and_live_communicator() {
    let report = host("A10G").prints("allocating for the first collective").prints("rank 0 is gone").report(|| {
        on_ranks(1, |_, device, communicator| {
            let (input, output) = (device.upload(&[1.0f32]), device.allocate(4));
            let reduce = || all_reduce(device, communicator, input, output, 1);
            device.begin_capture();
            assert_eq!(reduce(), ncclUnhandledCudaError);
            assert_eq!(device.end_capture(), Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED));
            assert_eq!(reduce(), ncclSuccess);
            let graph = device.capture(|| assert_eq!(reduce(), ncclSuccess));
            device.write(input, &[2.0f32]);
            device.replay(graph);
            assert_eq!(call!(nccl::ncclCommDestroy, communicator), ncclSuccess);
            assert_eq!(device.download::<f32>(output, 1), [2.0]);
            assert_eq!([device.replay(graph), device.synchronize()], [OK, CUDA_ERROR_LAUNCH_FAILED]);
        });
    });
    let Some(report) = report else { return };
    assert_eq!(report[0]["kernels"]["ncclAllReduce"]["launches"], 3);
}

#[test]
fn two_ranks_cannot_share_a_gpu() {
    host("2xA10G").prints("are both on GPU 0").run(|| {
        let id = fetch!(nccl::ncclGetUniqueId);
        let join = move |rank| {
            let _device = Device::open(0);
            call!(nccl::ncclCommInitRank, &mut null_mut(), 2, id, rank)
        };
        let other = thread::spawn(move || join(1));
        assert_eq!([join(0), other.join().unwrap()], [ncclInvalidUsage; 2]);
        assert_eq!(join(2), ncclInvalidArgument);
    });
}

#[test]
fn buffers_and_the_context_are_checked() {
    host("2xA10G").run(|| {
        on_ranks(1, |_, device, communicator| {
            let (small, large) = (device.allocate(4), device.allocate(16));
            for (from, to) in [(small, large), (large, small), (large, large + 4), (large + 2, large + 2)] {
                assert_eq!(all_reduce(device, communicator, from, to, 2), ncclInvalidArgument);
            }
            assert_eq!(all_reduce(&Device::open(1), communicator, large, large, 2), ncclInvalidUsage);
        });
    });
}

#[test]
fn ranks_must_agree_on_the_collective() {
    for (call, datatype, count, message) in [
        (sum as fn(&_, _, _, _, _) -> _, ncclFloat32, 2, "ncclAllReduce of 2 f32"),
        (sum, ncclBfloat16, 1, "ncclAllReduce of 1 bf16"),
        (gather, ncclFloat32, 1, "ncclAllGather of 1 f32"),
    ] {
        host("2xA10G").prints(&format!("disagree: rank 0 calls ncclAllReduce of 1 f32, rank 1 calls {message}")).run(
            || {
                on_ranks(2, |rank, device, communicator| {
                    let [from, to] = [(); 2].map(|()| device.upload(&[0.0f32; 2]));
                    match rank {
                        0 => all_reduce(device, communicator, from, to, 1),
                        _ => call(device, communicator, datatype, [from, to], count),
                    };
                    assert_eq!(device.synchronize(), CUDA_ERROR_LAUNCH_FAILED);
                });
            },
        );
    }
}

#[test]
fn sixteen_bit_sums_are_rounded_at_every_rank() {
    // Each type steps by 2 from `large` on, so a 1 that is added to it is lost.
    for (datatype, encode, large) in [(ncclBfloat16, to_bf16 as fn(&[f32]) -> _, 256.0), (ncclFloat16, to_f16, 2048.0)]
    {
        let report = host("3xA10G").report(|| {
            on_ranks(3, |rank, device, communicator| {
                let buffer =
                    device.upload(&encode(&[[large, 1.0, 1.0], [1.0, 1.0, -2.0], [1.0, large, 0.5]][rank as usize]));
                assert_eq!(sum(device, communicator, datatype, [buffer; 2], 3), ncclSuccess);
                assert_eq!(device.download::<u16>(buffer, 3), encode(&[large, large + 2.0, -0.5]));
            });
        });
        let Some(report) = report else { continue };
        let counters = &report[2]["kernels"]["ncclAllReduce"];
        assert_eq!(["globalReadBytes", "globalWriteBytes"].map(|field| &counters[field]), [6, 6]);
    }
}

#[test]
fn all_gather_joins_the_parts_in_rank_order() {
    let report = host("3xA10G").fault("wrong-collective:2").report(|| {
        on_ranks(3, |rank, device, communicator| {
            let (rank, flip) = (rank as u8, u8::from(rank == 2));
            let (input, output) = (device.upload(&[rank, 10 + rank]), device.allocate(6));
            assert_eq!(gather(device, communicator, ncclUint8, [input, output], 2), ncclSuccess);
            assert_eq!(device.download::<u8>(output, 6), [0, 10, 1, 11, 2, 12].map(|value| value ^ flip));

            let part = |rank: u8| output + 2 * u64::from(rank % 3);
            assert_eq!(gather(device, communicator, ncclUint8, [part(rank + 1), output], 2), ncclInvalidArgument);
            assert_eq!(gather(device, communicator, ncclUint8, [input, output + 2], 2), ncclInvalidArgument);
            let in_place = || assert_eq!(gather(device, communicator, ncclUint8, [part(rank), output], 2), ncclSuccess);
            let graph = device.capture(in_place);
            device.write(part(rank), &[20 + rank; 2]);
            device.replay(graph);
            assert_eq!(device.download::<u8>(output, 6), [20, 20, 21, 21, 22, 22].map(|value| value ^ flip));
        });
    });
    let Some(report) = report else { return };
    let counters = &report[0]["kernels"]["ncclAllGather"];
    assert_eq!(["launches", "globalReadBytes", "globalWriteBytes"].map(|field| &counters[field]), [2, 4, 12]);
}

#[test]
fn broken_nvls_fails_every_rank_unless_it_is_turned_off() {
    for (enable, expected) in [("1", ncclUnhandledCudaError), ("0", ncclSuccess)] {
        host("2xA10G").fault("broken-nvls:1").env("NCCL_NVLS_ENABLE", enable).run(|| {
            assert_eq!(last_error(), "");
            let id = fetch!(nccl::ncclGetUniqueId);
            let join = move |rank| {
                let _device = Device::open(rank);
                call!(nccl::ncclCommInitRank, &mut null_mut(), 2, id, rank)
            };
            let other = thread::spawn(move || join(1));
            assert_eq!([join(0), other.join().unwrap()], [expected; 2]);
            assert_eq!(last_error().contains("NVLS"), expected != ncclSuccess);
        });
    }
}

#[test]
fn broken_p2p_hangs_unless_it_is_turned_off() {
    for (disable, timeout) in [("0", Duration::from_millis(500)), ("1", Duration::from_secs(60))] {
        host("2xA10G").fault("broken-p2p:1").env("NCCL_P2P_DISABLE", disable).run(|| {
            let (finish, finished) = mpsc::channel();
            thread::spawn(move || {
                on_ranks(2, |_, device, communicator| {
                    let buffer = device.upload(&[1.0f32]);
                    all_reduce(device, communicator, buffer, buffer, 1);
                    let _ = finish.send(device.download::<f32>(buffer, 1)[0]);
                })
            });
            assert_eq!(finished.recv_timeout(timeout).ok(), (disable == "1").then_some(2.0));
        });
    }
}

#[test]
fn wrong_collective_misleads_one_rank() {
    host("2xA10G").fault("wrong-collective:1").run(|| {
        let sums = on_ranks(2, |_, device, communicator| {
            let buffer = device.upload(&[1.0f32]);
            all_reduce(device, communicator, buffer, buffer, 1);
            device.download::<f32>(buffer, 1)[0]
        });
        assert_eq!(sums, [2.0, 4.0]);
    });
}

#[test]
fn a_hung_rank_holds_the_others_until_they_are_aborted() {
    host("2xA10G").fault("hang:1").run(|| {
        let (announce, announced) = mpsc::channel();
        let ranks = thread::spawn(move || {
            on_ranks(2, |rank, device, communicator| {
                let buffer = device.upload(&[0.0f32]);
                if rank == 0 {
                    announce.send(communicator as usize).unwrap();
                }
                all_reduce(device, communicator, buffer, buffer, 1);
            })
        });
        let communicator = announced.recv().unwrap() as ncclComm_t;
        thread::sleep(Duration::from_millis(300));
        assert!(!ranks.is_finished());
        assert_eq!(call!(nccl::ncclCommAbort, communicator), ncclSuccess);
        ranks.join().unwrap();
    });
}
