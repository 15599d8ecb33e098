//! What can be known of the CUDA back end from the real compiler and from its source.

use std::collections::BTreeSet;

use shardwright_kernels::cuda::{Library, Program};
use shardwright_planner::Dtype;

#[test]
fn the_kernels_compile_for_every_architecture_without_spills() {
    for compute in [80, 86, 89, 90, 100, 120] {
        for dtype in [Dtype::Bf16, Dtype::F16] {
            let (program, report) = Program::compile(compute, dtype).unwrap_or_else(|error| panic!("{error}"));
            assert!(program.cubin.starts_with(b"\x7fELF"));
            assert!(String::from_utf8_lossy(&program.ptx).contains(&format!(".target sm_{compute}")));
            let spills: Vec<&str> = report.lines().filter(|line| line.contains("spill")).collect();
            let is_clean = |line: &&str| line.contains(" 0 bytes spill stores, 0 bytes spill loads");
            assert!(!spills.is_empty() && spills.iter().all(is_clean), "sm_{compute}:\n{report}");
        }
    }
}

/// A function that is called but not probed would panic where its library lacks it.
#[test]
fn the_probed_symbols_are_exactly_those_that_are_called() {
    let mut called = BTreeSet::new();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/cuda")).unwrap() {
        let source = std::fs::read_to_string(file.unwrap().path()).unwrap_or_default();
        let paths = source.split("call!(").skip(1).map(|call| call.split('(').next().unwrap());
        called.extend(paths.map(|path| path.split("::").last().unwrap().to_owned()));
    }
    let libraries = [Library::Driver, Library::Nvrtc, Library::Cublas, Library::Nccl];
    let probed: BTreeSet<String> =
        libraries.iter().flat_map(|library| library.symbols()).map(|name| name.to_string()).collect();
    assert_eq!(called, probed);
}
