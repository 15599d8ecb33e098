# Each target installs what it needs. Those that start a cluster need root.
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
TOOLS := $(shell scripts/install-tools path)
SIMULATED := LD_LIBRARY_PATH=$(TARGET)/gpusim GPUSIM_DEVICES=1xA10G
CARGO_TEST := cargo test --locked --workspace
SHELL_SCRIPTS = $(shell grep -rlE '^\#!.*(ba)?sh$$' .ci bench images scripts tests tools)

.PHONY: demo test test-quick test-simulator test-network test-cluster test-full test-gpu
.PHONY: format lint generate bench bench-decoders bench-families bench-encoders bench-gateway bench-limits bench-lora bench-operator bench-pipeline bench-speculation bench-start
.PHONY: gpu-bundle gpusim programs release root
.NOTPARALLEL:

# A local cluster and the chart: a rejection, and then an answer from a running pod.
demo: root
	scripts/install-tools build cluster
	@echo 'Waiting for cargo to build the operator, the runtime and a stand-in for the hub. The first build takes minutes.'
	cargo build --locked --release --bins -p shardwright -p shardwright-operator -p shardwright-hub-standin
	scripts/demo $(TARGET)/release

# Plain `cargo test`, and then the suites that it leaves out, which are marked `test = false` in their manifests.
test: root test-quick test-simulator test-network test-cluster

test-quick:
	scripts/install-tools build
	$(TEST_ENV) $(CARGO_TEST) $(TEST_FLAGS)

# `programs` has built the simulator, so `gpusim` need not.
test-simulator test-network test-cluster test-full: GPUSIM_LIBRARY = $(TARGET)/debug/libshardwright_gpusim.so

test-simulator: programs gpusim
	$(SIMULATED) $(CARGO_TEST) --test simulator --test nvrtc --test gpu --test bundle $(TEST_FLAGS)

test-network: programs gpusim
	$(CARGO_TEST) --test network $(TEST_FLAGS)

test-cluster: root programs gpusim
	scripts/install-tools cluster storage
	$(SIMULATED) $(CARGO_TEST) --test full_disk --test storage --test cluster $(TEST_FLAGS)

# Also the slow tests, and a build of both images. One slow unit test needs the simulator.
test-full: TEST_FLAGS = -- --include-ignored
test-full: TEST_ENV = $(SIMULATED)
test-full: root programs gpusim test
	scripts/install-tools images
	images/check

# Needs a real GPU, and cuBLAS on the library path. The tests of pipeline stages need a second GPU and NCCL.
test-gpu:
	scripts/install-tools build nvrtc
	LD_LIBRARY_PATH=$(TOOLS)/nvrtc/lib:$$LD_LIBRARY_PATH cargo test --locked -p shardwright-kernels --lib --test '*' $(TEST_FLAGS)

lint:
	scripts/install-tools build lint
	cargo fmt --all --check
	rustfmt --check --edition 2024 planner/src/models/*.rs
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --workspace --test '*' -- -D warnings
	shellcheck $(SHELL_SCRIPTS)
	$(TOOLS)/python/bin/ruff check --no-cache --line-length 120 bench tests tools
	$(TOOLS)/python/bin/mypy --strict --ignore-missing-imports --cache-dir $(TARGET)/mypy bench tests tools

# A macro declares the model families, which hides their files from `cargo fmt`.
format:
	cargo fmt --all
	rustfmt --edition 2024 planner/src/models/*.rs

# The CRD and its reference, from the types in crds/; and the plans of a new PLAN_VERSION.
generate:
	SHARDWRIGHT_GENERATE=1 cargo test --locked --workspace --test definition --test plan_version

bench: bench-decoders bench-speculation bench-families bench-encoders bench-pipeline bench-lora

# Our speed on the CPU beside llama.cpp's, which the first run compiles, with AVX-512 and with AVX2.
bench-decoders: release
	scripts/install-tools bench
	bench/compare $(TARGET)/release --output $(TARGET)/bench $(BENCH_FLAGS)

# Each method of speculation against plain decoding, for us and for llama.cpp.
bench-speculation: release
	bench/speculate $(TARGET)/release $(BENCH_FLAGS)

# Our speed beside llama.cpp's for a hybrid and for an expert model, of a billion random parameters each.
bench-families: release
	bench/compare $(TARGET)/release --model hybrid --output $(TARGET)/bench/hybrid
	bench/compare $(TARGET)/release --model experts --output $(TARGET)/bench/experts

# The same beside CTranslate2, sentence-transformers and ONNX Runtime, which the first run installs.
bench-encoders: release
	bench/compare-encoders $(TARGET)/release --output $(TARGET)/bench $(BENCH_FLAGS)

# Two pipeline stages beside one process, and what a delay on their link costs.
bench-pipeline: release
	bench/pipeline $(TARGET)/release $(BENCH_FLAGS)

# 16 streams over 8 LoRA adapters beside the base model, and the work that they add on a simulated GPU.
bench-lora: release gpusim
	bench/lora $(TARGET)/release --simulator $(TARGET)/gpusim $(BENCH_FLAGS)

# What costly requests take from the server and its other clients, and a soak under a memory cap.
bench-limits: root release
	bench/limits $(TARGET)/release

# The time from an empty cache to Ready, from the hub, S3 and OCI, with a cap on each connection.
bench-start: release
	scripts/install-tools storage
	bench/start $(TARGET)/release --tools $(TOOLS)/storage/bin $(BENCH_FLAGS)

# The operator's speed and memory, with 1,000 models on 500 fake nodes.
bench-operator: root release
	scripts/install-tools cluster
	$(TARGET)/release/operator-bench $(TARGET)/release/shardwright-operator

# What the gateway adds, its prefix hit rate beside round robin, and the time that a model takes to wake.
bench-gateway: root release
	scripts/install-tools cluster
	$(TARGET)/release/gateway-bench $(TARGET)/release $(BENCH_FLAGS)

# The hardware check, packed for a GPU host.
gpu-bundle: release
	tools/hardware-check/pack $(TARGET)/release

# The simulated driver and the real NVRTC, in one folder for LD_LIBRARY_PATH.
gpusim:
	scripts/install-tools build nvrtc
	tools/gpusim/install $(TARGET)/gpusim $(GPUSIM_LIBRARY)
	ln -sf $(TOOLS)/nvrtc/lib/libnvrtc.so.* $(TOOLS)/nvrtc/lib/libnvrtc-builtins.so.* $(TARGET)/gpusim/

# Naming a test makes cargo pick the same features as `cargo test` does, so that nothing is compiled twice.
programs:
	scripts/install-tools build
	cargo build --locked --workspace --lib --bins --test structure

release:
	scripts/install-tools build
	cargo build --locked --release --workspace

root:
	@test "$$(id -u)" = 0 || { echo 'This starts a local Kubernetes, which needs root. Run: sudo -E env "PATH=$$PATH" make $(MAKECMDGOALS)' >&2; exit 1; }
