//! What can be known of the CUDA back end from the real compiler and from its source.

mod recurrence_compiled;

use std::collections::BTreeSet;
use std::process::Command;

use shardwright_kernels::cuda::{Library, Program, Variant};
use shardwright_kernels::{Heads, Mixers, Precision};
use shardwright_ops::{Dtype, Encodings, KvCacheDtype};

const ARCHITECTURES: [u32; 7] = [80, 86, 89, 90, 100, 103, 120];

fn assert_compiles_without_spills(variant: Variant) {
    let (program, report) = Program::compile(variant).unwrap_or_else(|error| panic!("{error}"));
    assert!(program.cubin.starts_with(b"\x7fELF"));
    assert!(String::from_utf8_lossy(&program.ptx).contains(&format!(".target sm_{}", variant.compute)));
    // A stack frame means an array that fell out of registers, which is as slow as a spill.
    let frames: Vec<&str> = report.lines().filter(|line| line.contains("spill")).collect();
    let is_clean = |line: &&str| line.ends_with(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
    assert!(!frames.is_empty() && frames.iter().all(is_clean), "{variant:?}:\n{report}");
}

/// Head size 256 needs the most registers.
#[test]
fn the_kernels_compile_for_every_architecture_without_spills() {
    for compute in ARCHITECTURES {
        assert_compiles_without_spills(Variant { compute, precision: Dtype::Bf16.into(), mixers: 256.into() });
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_variant_compiles_without_spills() {
    for (compute, dtype) in
        ARCHITECTURES.into_iter().flat_map(|compute| [(compute, Dtype::Bf16), (compute, Dtype::F16)])
    {
        for head_dim in [64, 96, 128, 256] {
            assert_compiles_without_spills(Variant { compute, precision: dtype.into(), mixers: head_dim.into() });
        }
        let precision = Precision { dtype, packed_weights: Encodings::ALL, kv_cache: KvCacheDtype::Fp8 };
        assert_compiles_without_spills(Variant {
            compute,
            precision,
            mixers: if dtype == Dtype::F16 { 128 } else { 256 }.into(),
        });
    }
}

/// A program with the kernels for Gemma 4's heads of 512, and for DeepSeek's latent.
fn with_large_heads(compute: u32, precision: Precision) -> Variant {
    let latent = Heads { latent_dim: Some(512), ..Heads::new(1, 16, 576) };
    Variant {
        compute,
        precision,
        mixers: Mixers { attention: [Heads::new(2, 8, 512), latent].map(Some), recurrent: None },
    }
}

#[test]
fn the_kernels_for_large_heads_compile_without_spills() {
    assert_compiles_without_spills(with_large_heads(90, Dtype::Bf16.into()));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn the_kernels_for_large_heads_compile_without_spills_in_every_variant() {
    for compute in ARCHITECTURES {
        for dtype in [Dtype::Bf16, Dtype::F16] {
            for kv_cache in [KvCacheDtype::Auto, KvCacheDtype::Fp8] {
                assert_compiles_without_spills(with_large_heads(compute, Precision { kv_cache, ..dtype.into() }));
            }
        }
    }
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn sass(variant: Variant) -> String {
    let install = |argument| {
        output_of(Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/install-tools")).arg(argument))
    };
    install("nvdisasm");
    let cubin = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&cubin, Program::compile(variant).unwrap().0.cubin).unwrap();
    output_of(Command::new(format!("{}/nvdisasm/bin/nvdisasm", install("path").trim())).arg("-c").arg(cubin.path()))
}

/// ptxas is free to move the wait above these loads, and the PTX, which the simulator runs, would not show it.
#[test]
fn decode_products_load_weights_before_they_wait_for_the_last_kernel() {
    let precision = Precision { dtype: Dtype::Bf16, packed_weights: Encodings::ALL, kv_cache: KvCacheDtype::Fp8 };
    let sass = sass(Variant { compute: 90, precision, mixers: 64.into() });
    for (format, loads) in [("half", 16), ("int4", 8), ("int8", 12), ("fp8", 12), ("nvfp4", 9), ("mxfp4", 8)] {
        for kernel in [format!("matmul_8_{format}"), format!("matmul_few_{format}")] {
            let (_, code) = sass.split_once(&format!("\n.text.{kernel}:")).unwrap();
            // This is `griddepcontrol.wait`.
            let (early, _) = code.split_once("ACQBULK").unwrap();
            assert_eq!(early.matches("LDG").count(), loads, "{kernel} must load a warp's four pieces");
        }
    }
}

/// A function that is called but not probed would fail only when it is first needed.
#[test]
fn the_probed_symbols_are_exactly_those_that_are_called() {
    let mut called = BTreeSet::new();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/cuda")).unwrap() {
        let source = std::fs::read_to_string(file.unwrap().path()).unwrap_or_default();
        let paths = ["call!(", "= function!("]
            .into_iter()
            .flat_map(|opening| source.split(opening).skip(1))
            .map(|call| call.split('(').next().unwrap());
        called.extend(paths.map(|path| path.split("::").last().unwrap().to_owned()));
    }
    let libraries = [Library::Driver, Library::Nvrtc, Library::Cublas, Library::CublasLt, Library::Nccl];
    let probed: BTreeSet<String> =
        libraries.iter().flat_map(|library| library.symbols()).map(|name| name.to_string()).collect();
    assert_eq!(called, probed);
}

/// A wait that leaves two groups of copies in flight is followed by the start of a third.
#[test]
fn large_tiles_load_their_weights_three_stages_ahead() {
    let precision = Precision { dtype: Dtype::Bf16, packed_weights: Encodings::ALL, kv_cache: KvCacheDtype::Fp8 };
    let (program, _) = Program::compile(Variant { compute: 86, precision, mixers: 64.into() }).unwrap();
    let ptx = String::from_utf8_lossy(&program.ptx);
    let is_large = |entry: &&str| entry.starts_with("matmul_many_") || entry.starts_with("experts_many_");
    let kernels: Vec<&str> = ptx.split(".entry ").filter(is_large).collect();
    assert_eq!(kernels.len(), 13);
    for kernel in kernels {
        let waits = kernel.matches("cp.async.wait_group").count();
        assert!(waits > 0 && waits == kernel.matches("cp.async.wait_group 2;").count());
        assert!(!kernel.contains("ld.global.nc.L1::no_allocate"), "weights are loaded into registers");
    }
}
