//! NCCL's send and receive, between threads and between processes.

use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::process::{self, Command};
use std::ptr::null_mut;
use std::sync::{Barrier, mpsc};
use std::time::Duration;
use std::{env, thread};

use cudarc::driver::sys::CUresult::{CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_LAUNCH_FAILED};
use cudarc::nccl::sys::ncclDataType_t::{ncclFloat32, ncclUint32};
use cudarc::nccl::sys::{self as nccl, ncclComm_t, ncclResult_t, ncclResult_t::*, ncclUniqueId};

use crate::collectives::{all_reduce, on_ranks};
use crate::device::{Device, INCREMENT, MIB, OK, Pinned, ptx, threads};
use crate::host::{Host, host};

/// Tells a process its rank and the unique id.
const RANK: &str = "GPUSIM_TEST_RANK";
/// What has not happened after this long counts as waiting.
const MOMENT: Duration = Duration::from_millis(200);

fn loopback(devices: &str) -> Host {
    host(devices).env("NCCL_SOCKET_IFNAME", "lo")
}

fn send(device: &Device, communicator: ncclComm_t, from: u64, count: usize, peer: i32) -> ncclResult_t {
    call!(nccl::ncclSend, from as _, count, ncclUint32, peer, communicator, device.stream.cast())
}

fn receive(device: &Device, communicator: ncclComm_t, to: u64, count: usize, peer: i32) -> ncclResult_t {
    call!(nccl::ncclRecv, to as _, count, ncclUint32, peer, communicator, device.stream.cast())
}

/// Queues the passing of one value from rank 0 to rank 1.
fn pass(rank: i32, device: &Device, communicator: ncclComm_t, buffer: u64) {
    assert_eq!([send, receive][rank as usize](device, communicator, buffer, 1, 1 - rank), ncclSuccess);
}

/// Runs a process for each rank, on its own GPU 0. This one is rank 0, and the others repeat its scenario.
fn on_processes(ranks: i32, work: impl Fn(i32, &Device, ncclComm_t)) {
    let device = Device::open(0);
    let run = |rank, id| work(rank, &device, fetch!(nccl::ncclCommInitRank, ranks, id, rank));
    if let Ok(told) = env::var(RANK) {
        let (rank, id): (i32, Vec<_>) = serde_json::from_str(&told).unwrap();
        run(rank, ncclUniqueId { internal: id.try_into().unwrap() });
        process::exit(0);
    }
    let id = fetch!(nccl::ncclGetUniqueId);
    let start = |rank| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(env::args().skip(1)).env_remove("GPUSIM_REPORT");
        command.env(RANK, serde_json::to_string(&(rank, &id.internal[..])).unwrap()).spawn().unwrap()
    };
    let others: Vec<_> = (1..ranks).map(start).collect();
    run(0, id);
    others.into_iter().for_each(|mut other| assert!(other.wait().unwrap().success()));
}

/// Asserts that the stream is stuck until the communicator is aborted.
fn assert_hangs(device: &Device, communicator: ncclComm_t) {
    let ((finish, finished), communicator) = (mpsc::channel(), communicator as usize);
    let watchdog = thread::spawn(move || {
        let hung = finished.recv_timeout(MOMENT).is_err();
        assert_eq!(call!(nccl::ncclCommAbort, communicator as ncclComm_t), ncclSuccess);
        hung
    });
    assert_eq!(device.synchronize(), CUDA_ERROR_LAUNCH_FAILED);
    let _ = finish.send(());
    assert!(watchdog.join().unwrap());
}

#[test]
fn a_pipeline_of_processes_runs_though_only_its_last_stage_waits() {
    // More than the sockets hold.
    const COUNT: usize = 2 * MIB;
    let report = loopback("A10G").report(|| {
        on_processes(3, |rank, device, communicator| {
            let (increment, buffer) = (device.kernel(&ptx(INCREMENT), "test"), device.allocate(4 * COUNT));
            let before = device.free_bytes();
            let values = |step: u32| Vec::from_iter((0..COUNT as u32).map(|index| index + 10 * step));
            for step in 0..4 {
                match rank {
                    0 => assert_eq!(device.write(buffer, &values(step)), OK),
                    _ => assert_eq!(receive(device, communicator, buffer, COUNT, rank - 1), ncclSuccess),
                }
                assert_eq!(device.launch(increment, threads(1), &[buffer]), OK);
                if rank < 2 {
                    assert_eq!(send(device, communicator, buffer, COUNT, rank + 1), ncclSuccess);
                } else {
                    let found = device.download::<u32>(buffer, COUNT);
                    assert!(found[0] == 10 * step + 3 && found[1..] == values(step)[1..]);
                }
            }
            assert_eq!(before - device.free_bytes(), 200 * MIB);
            // The other stages wait here, in the host, so the steps above had to run without their help.
            match rank {
                2 => [1, 0].map(|peer| send(device, communicator, buffer, 1, peer)).to_vec(),
                _ => vec![receive(device, communicator, buffer, 1, 2)],
            };
            assert_eq!(call!(nccl::ncclCommDestroy, communicator), ncclSuccess);
            assert_eq!(device.download::<u32>(buffer, 1), [33]);
            assert_eq!(device.free_bytes() - before, 400 * MIB);
        });
    });
    let Some(report) = report else { return };
    assert_eq!([&report[0]["sentBytes"], &report[0]["receivedBytes"]], [16 * COUNT, 4]);
    assert_eq!(report[0]["kernels"]["ncclSend"]["launches"], 4);
}

#[test]
fn the_first_send_blocks_the_host_and_later_ones_only_the_stream() {
    loopback("2xA10G").run(|| {
        let (barrier, late) = (Barrier::new(2), std::sync::OnceLock::new());
        on_ranks(2, |rank, device, communicator| {
            let (buffer, pinned) = (device.upload(&[7 - rank]), Pinned::new(0));
            if rank == 1 {
                thread::sleep(MOMENT);
                late.set(()).unwrap();
            }
            pass(rank, device, communicator, buffer);
            assert!(late.get().is_some());
            assert_eq!(device.download::<u32>(buffer, 1), [7]);
            let graph = device.capture(|| pass(rank, device, communicator, buffer));
            if rank == 0 {
                device.write(buffer, &[8u32]);
                assert_eq!([device.replay(graph), pinned.download(device, buffer), device.replay(graph)], [OK; 3]);
                thread::sleep(MOMENT);
                assert_eq!(pinned.get(), 0, "nothing passes a send that has no receive");
            }
            barrier.wait();
            if rank == 1 {
                assert_eq!([device.replay(graph), device.replay(graph), device.synchronize()], [OK; 3]);
            }
            barrier.wait();
            assert_eq!(device.download::<u32>(buffer, 1), [8]);
        });
    });
}

#[test]
fn a_send_and_its_receive_must_agree() {
    for (count, datatype, theirs) in [(2, ncclUint32, "2 uint32"), (1, ncclFloat32, "1 f32")] {
        let message = format!("rank 0 calls ncclSend of 1 uint32 to rank 1, and its peer has {theirs}");
        loopback("A10G").prints(&message).run(|| {
            on_processes(2, |rank, device, communicator| {
                let buffer = device.upload(&[0u32; 2]);
                match rank {
                    0 => send(device, communicator, buffer, 1, 1),
                    _ => call!(nccl::ncclRecv, buffer as _, count, datatype, 0, communicator, device.stream.cast()),
                };
                assert_eq!(device.synchronize(), CUDA_ERROR_LAUNCH_FAILED);
            });
        });
    }
}

#[test]
fn buffers_and_peers_are_checked_and_collectives_stay_in_one_process() {
    loopback("A10G").prints("between processes, only ncclSend and ncclRecv").prints("was never written").run(|| {
        on_processes(2, |rank, device, communicator| {
            let (buffer, other) = (device.allocate(8), 1 - rank);
            for transfer in [send, receive] {
                for (buffer, count, peer) in
                    [(buffer, 3, other), (buffer + 2, 1, other), (buffer, 1, 2), (buffer, 1, -1)]
                {
                    assert_eq!(transfer(device, communicator, buffer, count, peer), ncclInvalidArgument);
                }
                assert_eq!(transfer(device, communicator, buffer, 1, rank), ncclInvalidUsage);
            }
            assert_eq!(all_reduce(device, communicator, buffer, buffer, 1), ncclInvalidArgument);
            pass(rank, device, communicator, buffer);
            match rank {
                0 => assert_eq!(device.synchronize(), CUDA_ERROR_ILLEGAL_ADDRESS),
                _ => assert_hangs(device, communicator),
            }
        });
    });
}

#[test]
fn a_dead_peer_hangs_the_stream_until_an_abort() {
    loopback("A10G").prints("rank 0 hangs in ncclSend of 1 uint32 to rank 1, as its peer is gone").run(|| {
        on_processes(2, |rank, device, communicator| {
            let buffer = device.upload(&[0u32]);
            pass(rank, device, communicator, buffer);
            assert_eq!(device.synchronize(), OK);
            if rank == 0 {
                pass(rank, device, communicator, buffer);
                assert_hangs(device, communicator);
            }
        });
    });
}

#[test]
fn a_first_send_to_a_dead_peer_fails() {
    loopback("A10G").prints("cannot connect rank 0 with rank 1").run(|| {
        on_processes(2, |rank, device, communicator| {
            if rank == 0 {
                assert_eq!(send(device, communicator, device.upload(&[0u32]), 1, 1), ncclSystemError);
            }
        });
    });
}

#[test]
fn faults_corrupt_fail_or_hang_a_send() {
    loopback("A10G").fault("wrong-send:0").run(|| {
        on_processes(2, |rank, device, communicator| {
            let buffer = device.upload(&[6u32]);
            pass(rank, device, communicator, buffer);
            assert_eq!(device.download::<i32>(buffer, 1), [6 + rank]);
        });
    });
    for (fault, sound) in [("fail-send:0", 0), ("fail-send:0:3", 2), ("hang-send:0", 0), ("hang-send:0:2", 1)] {
        loopback("A10G").fault(fault).run(|| {
            on_processes(2, |rank, device, communicator| {
                let buffer = device.upload(&[0u32]);
                for _ in 0..sound {
                    pass(rank, device, communicator, buffer);
                    assert_eq!(device.synchronize(), OK);
                }
                pass(rank, device, communicator, buffer);
                if rank == 0 && fault.starts_with("fail") {
                    assert_eq!(device.synchronize(), CUDA_ERROR_LAUNCH_FAILED);
                } else {
                    assert_hangs(device, communicator);
                }
            });
        });
    }
}

#[test]
fn a_load_beside_a_send_or_a_receive_deadlocks() {
    loopback("A10G").prints("loads a module while its own ncclRecv of 1 uint32 from rank 0").run(|| {
        on_processes(2, |rank, device, communicator| {
            let buffer = device.upload(&[0u32]);
            pass(rank, device, communicator, buffer);
            assert_eq!(device.synchronize(), OK);
            assert!(device.load(ptx("")).is_ok());
            pass(rank, device, communicator, buffer);
            assert_eq!(device.load(ptx("")), Err(CUDA_ERROR_LAUNCH_FAILED));
        });
    });
    loopback("2xA10G").prints("GPU 1 loads a module while GPU 0 waits for it in ncclSend").run(|| {
        let barrier = Barrier::new(2);
        on_ranks(2, |rank, device, communicator| {
            let buffer = device.upload(&[0u32]);
            pass(rank, device, communicator, buffer);
            assert_eq!(device.synchronize(), OK);
            if rank == 0 {
                pass(rank, device, communicator, buffer);
            }
            barrier.wait();
            assert!(rank == 0 || device.load(ptx("")).is_err());
            assert_eq!(device.synchronize(), CUDA_ERROR_LAUNCH_FAILED, "neither rank hangs");
        });
    });
}

#[test]
fn an_id_serves_once_and_only_those_who_hold_it() {
    loopback("A10G").prints("not from ncclGetUniqueId").prints("was used before").run(|| {
        let (_device, id) = (Device::open(0), fetch!(nccl::ncclGetUniqueId));
        let [_, address, ..]: [u64; 16] = bytemuck::cast(id.internal);
        let mut stranger = TcpStream::connect((Ipv4Addr::LOCALHOST, address as u16)).unwrap();
        stranger.write_all(&[1; 64]).unwrap();
        let join = |id| call!(nccl::ncclCommInitRank, &mut null_mut(), 1, id, 0);
        let outcomes = [ncclUniqueId { internal: [0; 128] }, id, id].map(join);
        assert_eq!(outcomes, [ncclInvalidArgument, ncclSuccess, ncclSystemError]);
    });
    host("A10G").env("NCCL_SOCKET_IFNAME", "=l").prints("NCCL_SOCKET_IFNAME==l allows no interface").run(|| {
        assert_eq!(call!(nccl::ncclGetUniqueId, &mut ncclUniqueId { internal: [0; 128] }), ncclSystemError);
    });
}
