# Each target installs what it needs. Those that start a cluster need root.
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
TOOLS := $(shell scripts/install-tools path)
SIMULATED := LD_LIBRARY_PATH=$(TARGET)/gpusim GPUSIM_DEVICES=1xA10G
SHELL_SCRIPTS = $(shell grep -rlE '^\#!.*(ba)?sh$$' .ci images scripts tests)

.PHONY: demo test test-full test-gpu lint gpusim programs root
.NOTPARALLEL:

# A local cluster and the chart: a rejection, and then an answer from a running pod.
demo: root
	scripts/install-tools build cluster
	cargo build --locked --release --workspace
	scripts/demo $(TARGET)/release

test: root programs gpusim
	scripts/install-tools cluster
	$(SIMULATED) cargo test --locked --workspace $(TEST_FLAGS)

# Also the slow tests, and a build of both images.
test-full: TEST_FLAGS = -- --include-ignored
test-full: test
	scripts/install-tools images
	images/check

# Needs a real GPU, and cuBLAS on the library path.
test-gpu:
	scripts/install-tools build nvrtc
	LD_LIBRARY_PATH=$(TOOLS)/nvrtc/lib:$$LD_LIBRARY_PATH cargo test --locked -p shardwright-kernels

lint:
	scripts/install-tools build lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	shellcheck $(SHELL_SCRIPTS)
	$(TOOLS)/python/bin/ruff check --no-cache --line-length 120 tests
	$(TOOLS)/python/bin/mypy --strict --ignore-missing-imports --cache-dir $(TARGET)/mypy tests/reference

# The simulated driver and the real NVRTC, in one folder for LD_LIBRARY_PATH.
gpusim:
	scripts/install-tools build nvrtc
	tests/gpusim/install
	ln -sf $(TOOLS)/nvrtc/lib/libnvrtc.so.* $(TOOLS)/nvrtc/lib/libnvrtc-builtins.so.* $(TARGET)/gpusim/

programs:
	scripts/install-tools build
	cargo build --locked --workspace

root:
	@test "$$(id -u)" = 0 || { echo 'This starts a local Kubernetes, which needs root. Run: sudo -E env "PATH=$$PATH" make $(MAKECMDGOALS)' >&2; exit 1; }
