//! Rules for the crates and their manifests.

use std::collections::BTreeSet;

use crate::workspace::{cargo, root, targets};

/// The names of all crates that are linked into `package`, directly or not.
fn linked_into(package: &str) -> BTreeSet<String> {
    let tree = cargo(&format!("tree --package {package} --edges normal --prefix none"));
    tree.lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
}

/// The runtime must link each of them, so that a crate's new name cannot make this pass.
#[track_caller]
fn assert_never_links(package: &str, forbidden: &[&str]) {
    let (linked, runtime) = (linked_into(package), linked_into("shardwright"));
    for name in forbidden {
        assert!(runtime.contains(*name), "the runtime no longer links {name}: update this test");
        assert!(!linked.contains(*name), "{package} links {name}; see: cargo tree -p {package} -i {name}");
    }
}

#[test]
fn the_kernels_do_not_depend_on_the_planner() {
    assert_never_links("shardwright-kernels", &["shardwright-planner"]);
}

#[test]
fn the_operator_links_neither_cuda_nor_a_tokenizer() {
    let forbidden = ["shardwright-kernels", "cudarc", "nvml-wrapper", "tokenizers", "llguidance"];
    assert_never_links("shardwright-operator", &forbidden);
}

#[test]
fn the_makefile_runs_every_suite_that_plain_cargo_test_leaves_out() {
    let makefile = std::fs::read_to_string(root().join("Makefile")).unwrap();
    let recipes = makefile.lines().filter(|line| line.contains("$(CARGO_TEST)"));
    let words: Vec<&str> = recipes.flat_map(str::split_whitespace).collect();
    let named: BTreeSet<&str> = words.windows(2).filter(|pair| pair[0] == "--test").map(|pair| pair[1]).collect();

    let targets = targets();
    let left_out = targets.iter().filter(|target| target.kind == ["test"] && !target.test);
    assert_eq!(named, left_out.map(|target| target.name.as_str()).collect());
}

/// Such a test would pass wherever `make test` has run, and fail in a fresh clone.
#[test]
fn no_suite_of_plain_cargo_test_uses_the_simulator_or_the_network() {
    for suite in ["tests/runtime", "tests/released"] {
        let files = std::fs::read_dir(root().join(suite)).unwrap().map(|entry| entry.unwrap().path());
        for file in files.filter(|file| file.extension().is_some_and(|extension| extension == "rs")) {
            let text = std::fs::read_to_string(&file).unwrap();
            for call in [".on(", ".with_driver(", "gpusim()", "smollm2()", "python_with_clients()"] {
                assert!(!text.contains(call), "{} has `{call}`: use tests/gpu or tests/network", file.display());
            }
        }
    }
}
