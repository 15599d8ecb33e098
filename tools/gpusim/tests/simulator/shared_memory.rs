//! Races, unwritten bytes and `cp.async`. Each broken kernel lacks one thing that its twin has.

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::sys::{self as cu, CUresult::*};

use crate::device::{Device, OK, Shape, ptx, threads};
use crate::host::host;

const SYNC_BLOCK: &str = "bar.sync 0;";
const SYNC_WARP: &str = "bar.warp.sync -1;";
const WRITE_OWN: &str = "st.shared.u32 [%r1], %thread;";
const READ_OTHER: &str = "ld.shared.u32 %r0, [%r2];";
const COPY_OWN: &str = "cp.async.cg.shared.global [%r1], [%pointer], 16; cp.async.commit_group;";
const LOAD_MATRIX: &str = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r0, %r0, %r0, %r0}, [%r1];";

/// Runs `before`, `fix` and `after` on two warps, and then again without `fix`.
/// `%r1` points at the thread's own 16 bytes, and `%r2` at those of the thread whose number differs by `distance`.
fn needs(distance: u32, [before, fix, after]: [&str; 3], message: &str) {
    let addresses = format!(
        "mov.u32 %r0, dynamic; mad.lo.u32 %r1, %thread, 16, %r0; \
         xor.b32 %r2, %thread, {distance}; mad.lo.u32 %r2, %r2, 16, %r0;"
    );
    host("A10G").prints(message).run(|| {
        let device = Device::open(0);
        let (buffer, shape) = (device.upload(&[7u32; 4]), Shape { grid: [2, 1, 1], shared: 2048, ..threads(64) });
        for (fix, status) in [(fix, OK), ("", CUDA_ERROR_LAUNCH_FAILED)] {
            let body = format!("{addresses} {before} {fix} {after}");
            assert_eq!(device.launch(device.kernel(&ptx(&body), "test"), shape, &[buffer]), OK);
            assert_eq!(device.synchronize(), status, "{body}");
        }
    });
}

#[test]
fn a_race_names_both_threads_and_their_lines() {
    needs(
        1,
        [WRITE_OWN, SYNC_WARP, &format!("\n{READ_OTHER}")],
        "kernel `test`, block [0, 0, 0], thread [0, 0, 0], PTX line 11 (`ld.shared.u32`): \
         it reads shared memory at 0x10, in a race with the write of thread 1 at PTX line 10",
    );
}

#[test]
fn warps_need_a_barrier_and_lanes_a_warp_sync() {
    let filled = format!("{WRITE_OWN} {SYNC_BLOCK}");
    let (written, read) = (format!("{filled} {WRITE_OWN}"), format!("{filled} {READ_OTHER}"));
    for (distance, sync, too_weak) in
        [(32, SYNC_BLOCK, SYNC_WARP), (1, SYNC_WARP, "shfl.sync.idx.b32 %r0, 1, 0, 31, -1;")]
    {
        needs(distance, [&format!("{written} {too_weak}"), sync, READ_OTHER], "in a race");
        needs(distance, [&format!("{read} {too_weak}"), sync, WRITE_OWN], "in a race");
        needs(distance, [WRITE_OWN, sync, "st.shared.u32 [%r2], %thread;"], "in a race with the write");
    }
}

#[test]
fn a_write_races_with_every_reader() {
    let all_read = format!("{WRITE_OWN} {SYNC_BLOCK} ld.shared.u32 %r0, [dynamic];");
    let write_by = |thread: u32| format!("setp.eq.u32 %p0, %thread, {thread}; @%p0 st.shared.u32 [dynamic], 9;");
    needs(0, [&format!("{all_read} {SYNC_WARP}"), SYNC_BLOCK, &write_by(63)], "the read of thread 0");
    needs(0, [&all_read, SYNC_BLOCK, &write_by(31)], "thread [31, 0, 0]");
}

#[test]
fn a_part_of_a_warp_orders_only_its_members() {
    let halves = "and.b32 %r3, %thread, 16; shl.b32 %r3, 0xffff, %r3; bar.warp.sync %r3;";
    let parities = "and.b32 %r3, %thread, 1; shl.b32 %r3, 0x55555555, %r3; bar.warp.sync %r3;";
    needs(1, [WRITE_OWN, halves, READ_OTHER], "in a race");
    needs(17, [&format!("{WRITE_OWN} {halves}"), parities, READ_OTHER], "in a race");
}

#[test]
fn races_are_found_by_the_byte() {
    let own_half = "mov.u32 %r3, dynamic; mad.lo.u32 %r3, %thread, 2, %r3; st.shared.u16 [%r3], %thread;";
    needs(0, [own_half, SYNC_WARP, "and.b32 %r3, %r3, -4; ld.shared.u32 %r0, [%r3];"], "at 0x2, in a race");
}

#[test]
fn threads_may_write_the_same_value() {
    needs(0, ["mov.u32 %r0, %thread;", "mov.u32 %r0, 5;", "st.shared.u32 [dynamic], %r0;"], "in a race");
}

#[test]
fn the_whole_warp_reads_the_rows_of_a_matrix() {
    let write_row = "st.shared.v4.u32 [%r1], {%r0, %r0, %r0, %r0};";
    needs(0, [write_row, SYNC_WARP, LOAD_MATRIX], "in a race with the write");
    needs(0, [&format!("{write_row} {SYNC_WARP} {LOAD_MATRIX}"), SYNC_WARP, COPY_OWN], "in a race with the read");
}

#[test]
fn unwritten_bytes_cannot_be_read() {
    needs(0, [WRITE_OWN, "st.shared.u32 [%r1+4], 0;", "ld.shared.u64 %d0, [%r1];"], "at 0x4, which was never written");
    let in_first_block = format!("setp.eq.u32 %p0, %ctaid.x, 0; @%p0 {WRITE_OWN}");
    needs(0, [&in_first_block, WRITE_OWN, READ_OTHER], "block [1, 0, 0]");
}

#[test]
fn a_copy_arrives_at_its_wait() {
    let (early, wait) = ("before the wait for the `cp.async`", "cp.async.wait_group 0;");
    needs(0, [COPY_OWN, wait, &format!("{SYNC_BLOCK} {READ_OTHER}")], early);
    needs(0, [COPY_OWN, wait, WRITE_OWN], early);
    needs(0, [COPY_OWN, "cp.async.commit_group;", &format!("cp.async.wait_group 1; {READ_OTHER}")], early);
    let deep = format!("cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 3; {READ_OTHER}");
    needs(0, [COPY_OWN, "cp.async.commit_group;", &deep], early);
    let uncommitted = format!("cp.async.ca.shared.global [%r1], [%pointer], 4; {wait}");
    needs(0, [&uncommitted, "cp.async.wait_all;", READ_OTHER], early);
    needs(1, [&format!("{COPY_OWN} {SYNC_BLOCK} {wait}"), SYNC_WARP, READ_OTHER], "in a race with the write");
}

#[test]
fn a_short_copy_is_filled_with_zeros() {
    host("A10G").run(|| {
        let device = Device::open(0);
        // Thread 0 copies nothing, from no address at all.
        let body = "mov.u32 %r1, tile; mad.lo.u32 %r1, %thread, 16, %r1; mul.lo.u32 %r2, %thread, 8;
            mad.wide.u32 %d0, %thread, 16, %pointer; setp.eq.u32 %p0, %thread, 0; selp.u64 %d1, 3, %d0, %p0;
            cp.async.cg.shared.global [%r1], [%d1], 16, %r2; cp.async.wait_all;
            ld.shared.v2.u64 {%d1, %d2}, [%r1]; st.global.v2.u64 [%d0], {%d1, %d2};";
        let buffer = device.upload(&[1u64, 2, 3, 4, 5, 6]);
        device.launch(device.kernel(&ptx(body), "test"), threads(3), &[buffer]);
        assert_eq!(device.download::<u64>(buffer, 6), [0, 0, 3, 0, 5, 6]);
    });
}

#[test]
fn more_than_48_kib_needs_an_opt_in_within_the_gpus_limit() {
    for (gpu, limit) in [("A100-40GB", 166_912), ("A10G", 101_376), ("L4", 101_376), ("H100", 232_448)] {
        host(gpu).run(|| {
            let (device, dynamic) = (Device::open(0), limit - 64);
            let kernel = device.kernel(&ptx(&format!("st.shared.u8 [tile+{}], 1;", limit - 1)), "test");
            let allow =
                |size| call!(cu::cuFuncSetAttribute, kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, size);
            let launch = |size: i32| device.launch(kernel, Shape { shared: size as u32, ..threads(1) }, &[0]);
            assert_eq!([launch(dynamic), allow(dynamic + 1), allow(-1)], [CUDA_ERROR_INVALID_VALUE; 3]);
            assert_eq!([allow(dynamic), launch(dynamic), device.synchronize()], [OK; 3]);
            assert_eq!(launch(dynamic + 1), CUDA_ERROR_INVALID_VALUE);
        });
    }
}
