//! The report's counters, on accesses whose cost can be worked out by hand.

use cudarc::driver::sys as cu;
use serde_json::json;

use crate::device::{Device, INCREMENT, OK, Shape, ptx, threads};
use crate::host::host;

/// Runs each body on one warp as a kernel of its own, and compares some of its counters.
fn check<const N: usize>(fields: [&str; N], cases: &[(String, [u64; N])]) {
    let report = host("A10G").report(|| {
        let device = Device::open(0);
        let (buffer, shape) = (device.upload(&[0u8; 8192]), Shape { shared: 8192, ..threads(32) });
        for (index, (body, _)) in cases.iter().enumerate() {
            let name = format!("case{index}");
            device.launch(device.kernel(&ptx(body).replace("test", &name), &name), shape, &[buffer]);
            assert_eq!(device.synchronize(), OK, "{body}");
        }
    });
    let Some(report) = report else { return };
    for (index, (body, expected)) in cases.iter().enumerate() {
        let counters = &report[0]["kernels"][format!("case{index}")];
        assert_eq!(fields.map(|field| counters[field].as_u64().unwrap()), *expected, "{body}");
    }
}

#[test]
fn global_bytes_count_once_and_scattered_ones_are_uncoalesced() {
    let strided = |stride: i32, access: &str| format!("mad.wide.s32 %d0, %thread, {stride}, %pointer; {access};");
    let vector = "ld.global.nc.L1::no_allocate.v4.u32 {%r0, %r1, %r2, %r3}, [%d0]";
    let even_lanes_copy = "mov.u32 %r1, dynamic; mad.lo.u32 %r1, %thread, 16, %r1; and.b32 %r2, %thread, 1;
        mad.lo.s32 %r2, %r2, -16, 16; cp.async.cg.shared.global [%r1], [%d0], 16, %r2";
    check(
        ["globalReadBytes", "globalWriteBytes", "uncoalescedAccesses"],
        &[
            (strided(4, "ld.global.u32 %r0, [%d0]"), [128, 0, 0]),
            (strided(4, "ld.global.u32 %r0, [%d0+4]"), [128, 0, 0]),
            (strided(-4, "ld.u32 %r0, [%d0+124]"), [128, 0, 0]),
            (strided(8, "ld.global.u32 %r0, [%d0]"), [128, 0, 1]),
            (strided(0, vector), [16, 0, 0]),
            (strided(16, vector), [512, 0, 0]),
            (strided(256, vector), [512, 0, 1]),
            ("and.b32 %thread, %thread, 3;".to_owned() + &strided(16, vector), [64, 0, 0]),
            (strided(2, "st.global.u16 [%d0], 1"), [0, 64, 0]),
            (strided(128, "setp.lt.u32 %p0, %thread, 3; @%p0 st.global.u32 [%d0], 1"), [0, 12, 1]),
            (strided(16, even_lanes_copy), [256, 0, 1]),
        ],
    );
}

#[test]
fn bank_conflicts_are_extra_wavefronts() {
    let strided =
        |stride: u32, access: &str| format!("mov.u32 %r1, dynamic; mad.lo.u32 %r1, %thread, {stride}, %r1; {access};");
    let (word, pair, quad) = ("st.shared.u32 [%r1], 0", "st.shared.u64 [%r1], 0", "st.shared.v2.u64 [%r1], {0, 0}");
    let matrix = format!("{quad}; bar.sync 0; ldmatrix.sync.aligned.m8n8.x2.shared.b16 {{%r2, %r3}}, [%r1]");
    check(
        ["bankConflicts"],
        &[
            (strided(0, word), [0]),
            (strided(4, word), [0]),
            (strided(8, word), [1]),
            (strided(128, word), [31]),
            (strided(132, word), [0]),
            (strided(128, &format!("{word}; ld.shared.u32 %r0, [%r1]")), [62]),
            ("and.b32 %thread, %thread, 1;".to_owned() + &strided(128, word), [1]),
            (strided(1, "st.shared.u8 [%r1], 0"), [0]),
            (strided(8, pair), [0]),
            (strided(16, pair), [2]),
            (strided(16, quad), [0]),
            (strided(128, quad), [4 * 7]),
            (strided(128, &matrix), [4 * 7 + 2 * 7]),
            (strided(144, &matrix), [0]),
            (strided(32, "cp.async.cg.shared.global [%r1], [%pointer], 16"), [4]),
        ],
    );
}

#[test]
fn an_mma_counts_once_for_its_warp() {
    let zeros = "mov.u32 %r0, 0; mov.u32 %r1, 0; mov.u32 %r2, 0; mov.u32 %r3, 0;";
    let mma = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
        {%r0, %r1, %r2, %r3}, {%r0, %r1, %r2, %r3}, {%r0, %r1}, {%r0, %r1, %r2, %r3};";
    check(["mmaInstructions"], &[0, 1, 3].map(|count| (zeros.to_owned() + &mma.repeat(count), [count as u64])));
}

#[test]
fn launches_count_inside_graphs_too() {
    let report = host("A10G").report(|| {
        let device = Device::open(0);
        let (kernel, buffer) = (device.kernel(&ptx(INCREMENT), "test"), device.upload(&[0u32]));
        let launch = || assert_eq!(device.launch(kernel, Shape { grid: [1, 1, 5], ..threads(1) }, &[buffer]), OK);
        let graph = device.capture(|| (0..3).for_each(|_| launch()));
        launch();
        assert_eq!([device.replay(graph), device.replay(graph)], [OK; 2]);
        assert_eq!(device.download::<u32>(buffer, 1), [35]);
    });
    let Some(report) = report else { return };
    let counts = ["launches", "directLaunches", "graphLaunches", "allocations"].map(|field| &report[0][field]);
    assert_eq!(counts, [7, 1, 2, 4]);
    let expected = json!({"test": {
        "launches": 7, "globalReadBytes": 140, "globalWriteBytes": 140, "uncoalescedAccesses": 0, "bankConflicts": 0,
        "mmaInstructions": 0, "criticalPath": 7 * 6,
    }});
    assert_eq!(report[0]["kernels"], expected);
}

#[test]
fn the_critical_path_sums_the_longest_block_of_each_launch() {
    // Block `x` of 3 loops 10, 30 and 20 times.
    let body = "mov.u32 %r0, %ctaid.x; mul.lo.u32 %r0, %r0, 20; rem.u32 %r0, %r0, 30;
        again: sub.s32 %r0, %r0, 1; setp.gt.s32 %p0, %r0, -10; @%p0 bra again;";
    let report = host("A10G").report(|| {
        let device = Device::open(0);
        device.launch(device.kernel(&ptx(body), "test"), Shape { grid: [3, 1, 1], ..threads(64) }, &[0]);
        device.launch(device.kernel(&ptx("").replace("test", "empty"), "empty"), threads(1), &[0]);
        assert_eq!(device.synchronize(), OK);
    });
    let Some(report) = report else { return };
    // Every kernel of `ptx` has three instructions of its own.
    let (looping, empty) = (2 * (3 + 3 + 30 * 3), 3);
    assert_eq!(["test", "empty"].map(|name| &report[0]["kernels"][name]["criticalPath"]), [looping, empty]);
    assert_eq!(report[0]["criticalPath"], looping + empty);
}

#[test]
fn a_wait_drains_the_stream_unless_more_is_queued() {
    for (queues_ahead, drains) in [(false, 3), (true, 1)] {
        let report = host("A10G").report(|| {
            let device = Device::open(0);
            let (kernel, buffer) = (device.kernel(&ptx(INCREMENT), "test"), device.upload(&[0u32]));
            let step = || {
                let event = fetch!(cu::cuEventCreate, 0);
                assert_eq!(
                    [device.launch(kernel, threads(1), &[buffer]), call!(cu::cuEventRecord, event, device.stream)],
                    [OK; 2]
                );
                event
            };
            let wait = |event| assert_eq!(call!(cu::cuEventSynchronize, event), OK);
            if queues_ahead {
                [step(), step(), step()].into_iter().for_each(wait);
            } else {
                (0..3).for_each(|_| wait(step()));
            }
            // These wait for no launch.
            assert_eq!(device.download::<u32>(buffer, 1), [3]);
            assert_eq!(call!(cu::cuCtxSynchronize), OK);
        });
        let Some(report) = report else { continue };
        assert_eq!(report[0]["streamDrains"], drains);
    }
}
