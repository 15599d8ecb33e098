//! Single instructions on their edge cases, with results worked out from the PTX ISA manual.

use crate::device::{Device, OK, ptx, threads};
use crate::host::host;

/// Runs `body` in one warp, and gives each lane's `%r0`.
fn run(device: &Device, body: &str) -> Vec<u32> {
    let store = "mad.wide.u32 %pointer, %thread, 4, %pointer; st.global.u32 [%pointer], %r0;";
    let (kernel, out) = (device.kernel(&ptx(&format!("{body} {store}")), "test"), device.upload(&[0u32; 32]));
    assert_eq!(device.launch(kernel, threads(32), &[out]), OK);
    assert_eq!(device.synchronize(), OK, "{body}");
    device.download(out, 32)
}

fn check(cases: &[(&str, u32)]) {
    host("A10G").run(|| {
        let device = Device::open(0);
        for &(body, expected) in cases {
            let result = run(&device, body)[0];
            assert_eq!(result, expected, "{body} gave {result:#x}, not {expected:#x}");
        }
    });
}

#[test]
fn integer_arithmetic() {
    check(&[
        ("add.s32 %r1, 0x7fffffff, 1; shr.s32 %r0, %r1, 31;", u32::MAX),
        ("sub.u32 %r1, 0, 1; cvt.u64.u32 %d0, %r1; mov.b64 {_, %r0}, %d0;", 0),
        ("mul.hi.u32 %r0, -1, -1;", 0xffff_fffe),
        ("mul.hi.s32 %r0, -2, 3;", u32::MAX),
        ("mul.wide.s16 %r0, -2, 3;", -6i32 as u32),
        ("mul.wide.u16 %r0, -2, 3;", 0x2_fffa),
        ("mul.hi.u64 %d0, -1, 8; cvt.u32.u64 %r0, %d0;", 7),
        ("mul.hi.s64 %d0, -1, 8; cvt.u32.u64 %r0, %d0;", u32::MAX),
        ("mad.lo.s32 %r0, -3, 4, 20;", 8),
        ("div.s32 %r0, -7, 2;", -3i32 as u32),
        ("rem.s32 %r0, -7, 2;", u32::MAX),
        ("div.u32 %r0, -7, 2;", 0x7fff_fffc),
        ("div.s32 %r0, 0x80000000, -1;", 0x8000_0000),
        ("div.u32 %r0, 5, 0;", u32::MAX),
        ("min.s32 %r0, -1, 1;", u32::MAX),
        ("min.u32 %r0, -1, 1;", 1),
        ("max.s16 %h0, 0x8000, 5; cvt.u32.u16 %r0, %h0;", 5),
        ("abs.s32 %r0, 0xfffffffb;", 5),
    ]);
}

#[test]
fn bit_operations() {
    check(&[
        ("shl.b32 %r0, 1, 32;", 0),
        ("shr.u32 %r0, -1, 4;", 0x0fff_ffff),
        ("shr.s32 %r0, 0x80000000, 200;", u32::MAX),
        ("shf.l.wrap.b32 %r0, 0x89abcdef, 0x01234567, 40;", 0x2345_6789),
        ("shf.r.clamp.b32 %r0, 0x89abcdef, 0x01234567, 40;", 0x0123_4567),
        ("prmt.b32 %r0, 0x83221100, 0x77665544, 0xb371;", 0xff83_7711),
        ("bfe.u32 %r0, 0xabcd, 4, 8;", 0xbc),
        ("bfe.s32 %r0, 0xabcd, 4, 8;", 0xffff_ffbc),
        ("bfe.s32 %r0, 0x80000000, 28, 8;", 0xffff_fff8),
        ("bfe.s32 %r0, -1, 4, 0;", 0),
        ("bfi.b32 %r0, 0x1ab, 0xffff0000, 12, 8;", 0xfffa_b000),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x1a;", 0x1a),
        ("popc.b32 %r0, -2;", 31),
        ("clz.b32 %r0, 0x100;", 23),
        ("brev.b32 %r0, 6;", 0x6000_0000),
        ("bfind.shiftamt.u32 %r0, 0x100;", 23),
        ("mov.b32 {%h0, %h1}, 0x11112222; mov.b32 %r0, {%h1, %h0};", 0x2222_1111),
        ("mov.b32 %r0, 1; { .reg .b32 %r0; mov.b32 %r0, 2; }", 1),
        ("st.shared.u8 [tile+1], 0x80; ld.shared.s8 %r0, [tile+1];", 0xffff_ff80),
    ]);
}

#[test]
fn float_arithmetic() {
    check(&[
        // (1 + 2^-23)² - (1 + 2^-22) is 2^-46, which only a single rounding keeps.
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002;", 0x2880_0000),
        ("fma.rm.f32 %r0, 0f80000001, 0f00000001, 1.0;", 0x3f7f_ffff),
        ("fma.rp.f32 %r0, 0f00000001, 0f00000001, 1.0;", 0x3f80_0001),
        // Two at once: 1.5 × 2 + 1 above, and a subnormal times a power of two below.
        ("fma.rn.f16x2 %r0, 0x3e000080, 0x40005c00, 0x3c000000;", 0x4400_1800),
        ("fma.rn.bf16x2 %r0, 0x3fc00010, 0x40007b80, 0x3f800000;", 0x4080_3b00),
        ("add.rz.f32 %r0, -1.0, 0f00000001;", 0xbf7f_ffff),
        ("sub.rm.f32 %r0, 1.0, 1.0;", 0x8000_0000),
        ("mul.rz.f32 %r0, 0f7F000000, 4.0;", 0x7f7f_ffff),
        ("mul.ftz.f32 %r0, 0f00800000, 0.5;", 0),
        ("mul.f32 %r0, 0f00800000, 0.5;", 0x0040_0000),
        ("add.sat.f32 %r0, 0.75, 0.75;", 0x3f80_0000),
        ("div.approx.f32 %r0, 0f7F000000, 0f7F000000;", 0),
        ("max.f32 %r0, 0f7FC00000, -1.0;", 0xbf80_0000),
        ("max.NaN.f32 %r0, 1.0, 0f7FC00000;", 0x7fff_ffff),
        ("min.f32 %r0, 0.0, -0.0;", 0x8000_0000),
        ("copysign.f32 %r0, -1.0, 2.0;", 0xc000_0000),
        ("ex2.approx.ftz.f32 %r0, -130.0;", 0),
        ("setp.ne.f32 %p0, 0f7FC00000, 1.0; selp.u32 %r0, 1, 2, %p0;", 2),
        ("setp.geu.f32 %p0, 0f7FC00000, 1.0; selp.u32 %r0, 1, 2, %p0;", 1),
    ]);
}

#[test]
fn conversions() {
    check(&[
        ("cvt.s32.s8 %r0, 0x180;", 0xffff_ff80),
        ("cvt.sat.u8.s32 %r0, 300;", 255),
        ("cvt.rni.s32.f32 %r0, 2.5;", 2),
        ("cvt.rmi.s32.f32 %r0, -2.5;", -3i32 as u32),
        ("cvt.rzi.u32.f32 %r0, -5.0;", 0),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000;", 0x7fff_ffff),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000;", 0),
        ("cvt.rn.f32.u32 %r0, -1;", 0x4f80_0000),
        ("cvt.rz.f32.u32 %r0, -1;", 0x4f7f_ffff),
        ("cvt.rn.f32.s32 %r0, -1;", 0xbf80_0000),
        ("cvt.sat.f32.f32 %r0, 0f7FC00000;", 0),
        ("cvt.rpi.f32.f32 %r0, 1.25;", 0x4000_0000),
        // Both are ties, which go to the even neighbour.
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000;", 0x3f80_3f82),
        ("cvt.rn.f16x2.f32 %r0, 70000.0, -2.0;", 0x7c00_c000),
        ("cvt.rn.satfinite.f16x2.f32 %r0, 70000.0, 0fFF800000;", 0x7bff_fbff),
        ("cvt.rn.satfinite.bf16x2.f32 %r0, 0f7F7FFFFF, 0f7FC00000;", 0x7f7f_7fff),
        ("mov.b16 %h0, 1; cvt.f32.f16 %r0, %h0;", 0x3380_0000),
    ]);
}

#[test]
fn conversions_to_e4m3() {
    host("L4").prints("it needs `.target sm_89`").run(|| {
        let device = Device::open(0);
        let out = device.allocate(2);
        for (operands, expected) in [
            ("1.0, -448.0", 0x38feu16),
            ("1000.0, 0fFF800000", 0x7efe),
            ("0f7FC00000, -0.0", 0x7f80),
            // Ties go to the even neighbour: 1 1/16 and 1 3/16, then 1/2 and 7 1/2 times the least value.
            ("1.0625, 1.1875", 0x383a),
            ("0.0009765625, 0.0146484375", 0x0008),
            ("1.07, 0.001", 0x3901),
        ] {
            let source = ptx(&format!("cvt.rn.satfinite.e4m3x2.f32 %h0, {operands}; st.global.u16 [%pointer], %h0;"));
            assert!(device.load(&source).is_err());
            device.launch(device.kernel(&source.replace("sm_80", "sm_89"), "test"), threads(1), &[out]);
            assert_eq!(device.download::<u16>(out, 1), [expected], "{operands}");
        }
    });
}

#[test]
fn unwritten_local_memory_is_poison() {
    check(&[("ld.local.u32 %r0, [frame];", u32::MAX)]);
}

#[test]
fn lanes_exchange_values() {
    type Expected = fn(u32) -> u32;
    let cases: [(&str, Expected); 9] = [
        ("shfl.sync.bfly.b32 %r0, %thread, 5, 31, -1;", |lane| lane ^ 5),
        ("shfl.sync.up.b32 %r0, %thread, 3, 0x1800, -1;", |lane| if lane % 8 < 3 { lane } else { lane - 3 }),
        ("shfl.sync.idx.b32 %r0, %thread, 18, 0x101f, -1;", |lane| lane / 16 * 16 + 2),
        ("shfl.sync.down.b32 %r1|%p0, %thread, 4, 31, -1; selp.u32 %r0, %r1, 99, %p0;", |lane| {
            if lane < 28 { lane + 4 } else { 99 }
        }),
        ("setp.lt.u32 %p0, %thread, 3; vote.sync.ballot.b32 %r0, !%p0, -1;", |_| !7),
        (
            "setp.lt.u32 %p0, %thread, 16; selp.b32 %r1, 0xffff, 0xffff0000, %p0; setp.lt.u32 %p0, %thread, 20;
             vote.sync.all.pred %p1, %p0, %r1; selp.u32 %r0, 1, 0, %p1;",
            |lane| (lane < 16).into(),
        ),
        // The low lanes take a detour that lies after the shuffle, so the others must wait there.
        (
            "mov.u32 %r1, %thread; setp.lt.u32 %p0, %thread, 16; @%p0 bra detour;
             meet: shfl.sync.bfly.b32 %r0, %r1, 16, 31, -1; bra done;
             detour: add.u32 %r1, %r1, 100; bra meet; done:",
            |lane| if lane < 16 { lane + 16 } else { lane - 16 + 100 },
        ),
        // Two branches may exchange through different instructions.
        (
            "setp.lt.u32 %p0, %thread, 16; @%p0 bra low;
             shfl.sync.bfly.b32 %r0, 7, 16, 31, -1; bra done;
             low: shfl.sync.bfly.b32 %r0, %thread, 16, 31, -1; done:",
            |lane| if lane < 16 { 7 } else { lane - 16 },
        ),
        // Nobody waits for a lane that has exited, and its value is poison.
        ("setp.eq.u32 %p0, %thread, 0; @%p0 exit; shfl.sync.bfly.b32 %r0, %thread, 1, 31, -1;", |lane| match lane {
            0 => 0,
            1 => u32::MAX,
            _ => lane ^ 1,
        }),
    ];
    host("A10G").run(|| {
        let device = Device::open(0);
        for (body, expected) in cases {
            assert_eq!(run(&device, body), (0..32).map(expected).collect::<Vec<_>>(), "{body}");
        }
    });
}
