//! Packs the bundle from this build, unpacks it elsewhere, and runs it on the simulated driver.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use shardwright_tests::{binary, gpusim};
use tempfile::TempDir;

/// A fake compute-sanitizer. As memcheck it passes; as racecheck it prints a long log and reports a hazard.
const SANITIZER: &str = r#"#!/bin/sh
tool=$2
while [ "${1#--}" != "$1" ]; do shift 2; done
[ "$tool" = memcheck ] && exec "$1" --help
seq 500000 && echo "1 hazard in all" && exit 1
"#;

/// A host with the unpacked bundle. Its NVRTC lies where pip puts it, off the library path.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(TempDir::new().unwrap());
        let (pack, bundle) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("pack"), host.path("bundle.tar.gz"));
        assert!(
            Command::new(pack).arg(binary("shardwright").parent().unwrap()).arg(&bundle).status().unwrap().success()
        );
        assert!(Command::new("tar").arg("-xzf").arg(bundle).current_dir(&host.0).status().unwrap().success());

        for file in gpusim().read_dir().unwrap().map(Result::unwrap) {
            let is_nvrtc = file.file_name().to_string_lossy().starts_with("libnvrtc");
            let folder =
                host.path(if is_nvrtc { "venv/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib" } else { "driver" });
            std::fs::create_dir_all(&folder).unwrap();
            symlink(file.path(), folder.join(file.file_name())).unwrap();
        }
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        let file = self.path(name);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(&file, text).unwrap();
        std::fs::set_permissions(file, PermissionsExt::from_mode(0o755)).unwrap();
    }

    fn edit_kernel(&self, name: &str, old: &str, new: &str) {
        let name = format!("gpu-bundle/kernels/{name}");
        let text = std::fs::read_to_string(self.path(&name)).unwrap();
        assert!(text.contains(old), "{name} has no `{old}`");
        self.write(&name, &text.replace(old, new));
    }

    /// Runs the check on one simulated A10G, unless `variables` say otherwise.
    fn check(&self, variables: &str, flags: &str) -> Run {
        let mut command = Command::new("sh");
        command.args([
            "-c",
            &format!("{variables} gpu-bundle/hardware-check --size small --python ./python {flags} 2>&1"),
        ]);
        command.current_dir(&self.0).env_clear().env("PATH", "/usr/bin:/bin");
        command.env("LD_LIBRARY_PATH", self.path("driver")).env("VIRTUAL_ENV", self.path("venv"));
        command.env("GPUSIM_DEVICES", "1xA10G").env("GPUSIM_REPORT", self.path("counts.json"));
        command.env("XDG_CACHE_HOME", gpusim().with_file_name("tmp"));
        let output = command.output().unwrap();
        Run { code: output.status.code(), output: String::from_utf8(output.stdout).unwrap() }
    }

    /// Reads one of the simulator's counters for the first GPU, as the last process to use it left them.
    fn count(&self, pointer: &str) -> u64 {
        let counts: Value = serde_json::from_slice(&std::fs::read(self.path("counts.json")).unwrap()).unwrap();
        counts[0].pointer(pointer).and_then(Value::as_u64).unwrap_or(0)
    }
}

struct Run {
    code: Option<i32>,
    output: String,
}

impl Run {
    /// Returns the summary, and asserts that it fits in 100 lines and 12,000 bytes.
    fn summary(&self) -> &str {
        let summary = &self.output[self.output.rfind("# Shardwright hardware check").expect(&self.output)..];
        assert!(summary.lines().count() <= 100 && summary.len() < 12_000, "{summary}");
        summary
    }

    #[track_caller]
    fn assert(&self, code: i32, phrases: &[&str]) -> &Self {
        assert_eq!(self.code, Some(code), "{}", self.output);
        let verdict = if code == 0 { "**Verdict: passed." } else { "**Verdict: FAILED." };
        assert!(self.output.lines().last().unwrap().starts_with(verdict), "{}", self.output);
        for phrase in phrases {
            assert!(self.summary().contains(phrase), "no `{phrase}` in the summary of:\n{}", self.output);
        }
        self
    }

    /// The cells of the summary's row that starts with `title`, after the title's own.
    #[track_caller]
    fn row(&self, title: &str) -> Vec<&str> {
        let row = self.summary().lines().find_map(|line| line.strip_prefix("| ")?.strip_prefix(title));
        row.unwrap_or_else(|| panic!("no row `{title}` in:\n{}", self.output)).split(" | ").skip(1).collect()
    }
}

/// All scenarios share one test, because packing takes longer than most of them.
#[test]
fn the_bundle_tells_a_sound_host_from_a_faulty_one() {
    let host = Host::new();
    a_sound_gpu_passes_with_every_figure(&host);
    a_faulty_gpu_fails(&host);
    nccl_is_checked_between_two_gpus(&host);
    two_shards_serve_and_name_their_collective(&host);
    the_verdict_outlasts_long_logs_and_obstacles(&host);
    the_library_that_is_named_is_the_one_loaded(&host);
    a_broken_pytorch_is_neither_absent_nor_passed(&host);
    the_switches_bisect_a_fault_without_a_rebuild(&host);
}

fn a_sound_gpu_passes_with_every_figure(host: &Host) {
    let run = host.check("", "");
    run.assert(
        0,
        &[
            "No figure here is a GPU measurement",
            "- Changed: nothing",
            "nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "PREFILL_KEYS=",
            "held when ready",
            "| speculation | passed",
            "tokens/s if always right",
            "The goal is 190 tokens/s",
            "0 of 8 shapes go through cuBLASLt. The others keep 16-bit inputs: sm_86 has no FP8",
            "| nccl | not run: it takes two GPUs",
            "| sdpa | not run: Python is absent",
            "Not run: nccl, pipeline, sharded, sdpa, transformers, pytorch, memcheck, racecheck.",
        ],
    );
    for cliff in ["Attention of a turn", "Attention of a mixed", "Products in FP8", "Experts in", "Drawing", "A served"]
    {
        assert!(run.row(cliff)[..2].iter().all(|cell| cell.contains('%')), "{}", run.summary());
    }
    assert!(run.row("decode")[1].contains('%') && run.row("1×1@20").iter().all(|cell| cell.contains('%')));
    assert!(run.row("QKV").iter().all(|cell| cell.contains("cuBLAS")));
    for op in ["convolution", "scan", "gated norm", "routing", "experts' down, 64 × 32", "attention, heads of 128"] {
        let rows = run.output.lines().filter(|line| line.starts_with(&format!("| {op} |")) && line.contains('%'));
        assert!(rows.count() >= 2, "`{op}` is not timed in both steps:\n{}", run.output);
    }
    assert!(std::fs::read_to_string(host.path("hardware-report.md")).unwrap().starts_with(run.summary()));
}

fn a_faulty_gpu_fails(host: &Host) {
    host.check("GPUSIM_FAULT=wrong-result:0", "--only kernels ranks serving").assert(
        1,
        &[
            "4 of 4 sweeps fail",
            "ready: the warmup failed its kernels check",
            "| bandwidth | passed",
            "Failed: kernels, ranks, serving.",
        ],
    );
}

fn nccl_is_checked_between_two_gpus(host: &Host) {
    let run = host.check("GPUSIM_DEVICES=2xA10G", "--only nccl pipeline");
    run.assert(0, &["| nccl | passed", "| pipeline | passed"]);
    assert!([run.row("1 "), run.row("16 ")].concat().iter().all(|cell| cell.contains("GB/s")));
    assert!(host.count("/sentBytes") > 0 && host.count("/receivedBytes") > 0);
    host.check("GPUSIM_DEVICES=3xA10G GPUSIM_FAULT=wrong-send:2", "--only pipeline")
        .assert(1, &["| pipeline | FAILED: rank 1 of 3: ", "between stages 1 and 2: element 0"]);

    host.check("GPUSIM_DEVICES=2xA10G", "--only nccl").assert(0, &["| nccl | passed"]);
    let counts = ["/kernels/ncclAllReduce/launches", "/kernels/ncclAllGather/launches", "/graphLaunches"];
    assert!(counts.iter().all(|pointer| host.count(pointer) > 0));

    host.check("GPUSIM_DEVICES=2xA10G", "--only nccl --enforce-eager").assert(0, &["- Changed: no graphs"]);
    assert_eq!(counts.map(|pointer| host.count(pointer) > 0), [true, true, false]);
    host.check("GPUSIM_DEVICES=3xA10G GPUSIM_FAULT=wrong-collective:1", "--only nccl")
        .assert(1, &["| nccl | FAILED: rank 1 of 3: all-reduce in f32", "and should be"]);
}

fn two_shards_serve_and_name_their_collective(host: &Host) {
    host.check("GPUSIM_DEVICES=2xA10G", "--only sharded")
        .assert(0, &["- Two shards: by nccl: decode", "- Memory of the first shard: "]);
    host.check("GPUSIM_DEVICES=2xA10G GPUSIM_FAULT=broken-nvls:1,no-process-list:0", "--only sharded")
        .assert(0, &["- Two shards: by nccl-no-nvls: decode", "first shard: an estimated "]);
}

fn the_verdict_outlasts_long_logs_and_obstacles(host: &Host) {
    host.write("sanitizer", SANITIZER);
    let run = host.check("", "--only bandwidth memcheck racecheck --sanitizer ./sanitizer --report absent/report.md");
    run.assert(
        1,
        &["| memcheck | passed", "| racecheck | FAILED", "1 hazard in all", "GB/s", "- Report: cannot write"],
    );
    assert!(run.output.contains("bytes are left out"));
    host.check("", "--kernel-sources absent").assert(1, &["No check could run: --kernel-sources names absent"]);
}

/// The chosen cuBLAS must win over the `libcublas.so.12` on the library path, a name that the runtime tries first.
fn the_library_that_is_named_is_the_one_loaded(host: &Host) {
    host.write("toolkit/lib64/libcublas.so", "");
    let named = format!("- cuBLAS: {}", host.path("toolkit/lib64/libcublas.so").display());
    let flags = format!("--only gpu --search {}", host.path("toolkit").display());
    let run = host.check("", &flags);
    assert!(!run.assert(1, &["the cuBLAS that was found does not load"]).summary().contains(&named));

    std::fs::copy(gpusim().join("libcublas.so"), host.path("toolkit/lib64/libcublas.so")).unwrap();
    host.check("", &flags).assert(0, &[&named]);
}

fn a_broken_pytorch_is_neither_absent_nor_passed(host: &Host) {
    // `-S` hides the machine's own packages.
    host.write("python", "#!/bin/sh\nPYTHONPATH=$PWD/packages exec python3 -S -B \"$@\"\n");
    host.check("", "--only sdpa").assert(0, &["| sdpa | not run: PyTorch is absent"]);

    host.write("packages/torch.py", "import a_dependency");
    let broken = "FAILED: PyTorch is present but fails to import: ModuleNotFoundError: No module named 'a_dependency'";
    host.check("", "--only sdpa transformers pytorch").assert(1, &[broken, "Failed: sdpa, transformers, pytorch."]);
    host.write("packages/torch.py", "import os; os._exit(127)");
    host.check("", "--only pytorch").assert(1, &["127, after: PyTorch is present, and is being imported"]);

    host.write("packages/torch.py", "Tensor = __version__ = 0");
    host.check("", "--only transformers").assert(0, &["not run: transformers is absent"]);
    host.write("packages/transformers.py", "def __getattr__(name): raise OSError('a lazy import')");
    host.check("", "--only transformers").assert(1, &["transformers is present but fails to import: OSError: a lazy"]);
}

/// Removes the kernels' wait for the previous launch, on an H100. That is a fault only while launches overlap.
fn the_switches_bisect_a_fault_without_a_rebuild(host: &Host) {
    host.edit_kernel("overlap.cuh", "griddepcontrol.wait;", "");
    let check = |flags: &str| {
        let changes = "--kernel-sources gpu-bundle/kernels --tile-sizes DECODE_STAGES=2";
        host.check("GPUSIM_DEVICES=1xH100 SHARDWRIGHT_FP8_PRODUCTS=always", &format!("{changes} {flags}"))
    };
    check("--only ranks serving cliffs").assert(1, &["Failed: ranks, serving, cliffs."]);
    let run = check("--only ranks serving cliffs --disable-launch-overlap --enforce-eager");
    run.assert(
        0,
        &[
            "- Changed: no graphs; no launch overlap; tile sizes DECODE_STAGES=2; overlap.cuh edited in gpu-bundle/",
            "DECODE_STAGES=2,",
            // The tiny model's heads are narrower than a block, which rules out one output projection.
            "7 of 8 shapes go through cuBLASLt",
        ],
    );
    assert!(host.count("/kernels/cublasLtMatmul/launches") > 0);
    assert_eq!(host.count("/graphLaunches"), 0);

    // A fault in one variant fails the others in its process, but the report must name only that one.
    host.edit_kernel("sum.cu", "pdl_launch_and_wait();", "pdl_launch_and_wait(); if (FLASH_DIM == 256) __trap();");
    host.check("", "--only kernels --kernel-sources gpu-bundle/kernels")
        .assert(1, &["1 of 4 sweeps fail; f16, head size 256"]);

    host.check("", "--only ranks --tile-sizes WARPS=2").assert(1, &["| compile | FAILED", "WARPS is none of"]);
    host.edit_kernel("activate.cu", "pdl_launch_and_wait();", "take_a_turn();");
    host.check("", "--only ranks --kernel-sources gpu-bundle/kernels")
        .assert(1, &["variants do not compile: activate.cu(", "take_a_turn"]);
}
