# Every target installs what it needs. All use the release profile, so that libtorch's bindings
# are compiled once. CHECK_PROFILE gives the quick tests and the lints another one.

CHECK_PROFILE := release
CARGO_FLAGS := --release --workspace --locked
test test-samples test-storage test-dry-gpus test-slurm nccl-binary lint python: CARGO_FLAGS := --profile $(CHECK_PROFILE) --workspace --locked
SETUP := >/dev/null scripts/setup.sh
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/baton
TORCH := $(shell scripts/torch-version.sh)
PYTHON_TOOLS := $(CACHE)/python-tools-$(TORCH)
SLURM_PACKAGES := slurmctld slurmd slurm-client munge iproute2
# The oldest and the newest that Baton builds on, from conda-forge, and the one that is installed.
FFMPEG_VERSIONS := 4.4 system 9
# Without cached bytecode, each of the many starts of Python would compile torch anew.
WITH_SAMPLES := PYTHONDONTWRITEBYTECODE= BATON_SAMPLES="$(abspath $(BATON_SAMPLES))" BATON_ORACLE_PYTHON="$(PYTHON_TOOLS)/bin/python"

# Both are looked up when a recipe runs, which is after what they name has been installed.
NCCL = $(shell test -d "$$(sed -n "s/^LIBTORCH = '\(.*\)'/\1/p" .cargo/config.toml)/../nvidia/cu13/include/crt" && echo --features nccl)
WITH_NCCL_HEADERS = BATON_NVIDIA="$(shell echo "$(PYTHON_TOOLS)"/lib/python3*/site-packages/nvidia)"
# A program with NCCL starts only beside CUDA's libraries, so it must not replace the one of `make build`.
# These builds leave theirs in target/nccl, and still share all that is compiled.
BUILD_WITH_NCCL = $(WITH_NCCL_HEADERS) CARGO_BUILD_BUILD_DIR=target cargo build $(CARGO_FLAGS) --target-dir target/nccl

.PHONY: python test-python bench-python bench-search gpu-bundle test-gpu build demo dist test test-install test-samples test-storage test-dry-gpus test-slurm test-ffmpeg nccl-binary test-full bench bench-full bench-loader lint setup test-setup python-tools samples

# The targets share one build folder, and cargo uses all cores.
.NOTPARALLEL:

build: setup
	cargo build $(CARGO_FLAGS) $(NCCL)

demo: build
	target/release/baton demo

# A package in target/python, for PYTHONPATH. It has a copy of the command, and itself links no FFmpeg.
python: setup
	cargo build $(CARGO_FLAGS) --lib --bin baton --features baton-python/extension $(NCCL)
	rm -rf target/python && mkdir target/python && cp -r python/baton target/python
	cp target/$(CHECK_PROFILE)/libbaton_python.so target/python/baton/_native.abi3.so
	cp target/$(CHECK_PROFILE)/baton target/python/baton

# A wheel in target/dist. It depends on torch with CUDA, so it always has NCCL.
DIST := target/dist
dist: setup python-tools
	$(BUILD_WITH_NCCL) --features nccl --bin baton
	$(WITH_NCCL_HEADERS) PATH="$(PYTHON_TOOLS)/bin:$$PATH" packaging/wheel.sh target/nccl/release/baton "$(DIST)"

# A build, test or benchmark against the newest torch, as in `make newest-dist` or `make newest-test`.
newest-%:
	scripts/newest-torch.sh $(MAKE) $* DIST="$(abspath $(DIST))" BATON_SAMPLES="$(abspath $(BATON_SAMPLES))"

# Each wheel in a fresh Debian root, which needs root, and `cargo install` from a clone that is then deleted.
test-install: dist newest-dist
	@$(SETUP) debootstrap
	packaging/try-wheels.sh $(DIST)/baton-*+torch*.whl
	packaging/try-cargo-install.sh

test: test-setup
	cargo test $(CARGO_FLAGS)

# Checks against published configs, real clips, and other programs.
test-samples: samples test-setup nccl-binary
	@$(SETUP) chromium
	$(WITH_SAMPLES) cargo test $(CARGO_FLAGS) --tests -- --ignored --skip full_size

# The Python package, on a few models. PYTEST has options: `-m full` runs the rest, and needs BATON_SAMPLES.
test-python: python python-tools
	$(WITH_SAMPLES) PYTHONPATH=target/python "$(PYTHON_TOOLS)/bin/pytest" $(PYTEST)

# The part of test-samples that needs no samples: runs with their data and checkpoints on a local S3 server.
test-storage: test-setup python-tools
	$(WITH_SAMPLES) cargo test $(CARGO_FLAGS) --tests -- --ignored storage::

# Another part that needs none: the CUDA path, on GPUs that compute nothing.
test-dry-gpus: test-setup nccl-binary
	$(WITH_SAMPLES) cargo test $(CARGO_FLAGS) --test integration -- --ignored dry_gpus:: --skip full_size

# For ranks on dry GPUs. Only Baton's own crates are compiled again, and without optimisation.
nccl-binary: setup python-tools
	$(BUILD_WITH_NCCL) --features nccl --bin baton \
		$(foreach crate,torch-ext runtime stages trainer cli,--config profile.$(CHECK_PROFILE).package.baton-$(crate).opt-level=0)
	cp target/nccl/$(CHECK_PROFILE)/baton target/$(CHECK_PROFILE)/baton-nccl

# The script for Slurm, under a Slurm that the tests start. It needs root, and is part of test-full.
test-slurm: test-setup
	@$(SETUP) $(SLURM_PACKAGES)
	cargo test $(CARGO_FLAGS) --test integration -- --ignored --test-threads 1 slurm::

# The data crate's tests on each FFmpeg. The system's ffmpeg program makes the files and the expected frames.
test-ffmpeg:
	$(foreach version,$(FFMPEG_VERSIONS),$(MAKE) test-ffmpeg-$(version) &&) true

TEST_VIDEO = cargo test --profile ci --locked --no-fail-fast --target-dir target/ffmpeg -p baton-data --no-default-features --features video --tests

test-ffmpeg-system: test-setup
	env -u FFMPEG_DIR $(TEST_VIDEO)

test-ffmpeg-%: test-setup $(CACHE)/ffmpeg-%/bin/ffmpeg
	FFMPEG_DIR="$(CACHE)/ffmpeg-$*" $(TEST_VIDEO)

.PRECIOUS: $(CACHE)/ffmpeg-%/bin/ffmpeg
$(CACHE)/ffmpeg-%/bin/ffmpeg:
	@command -v micromamba >/dev/null || { echo "FFmpeg $* is fetched with micromamba; see https://mamba.readthedocs.io" >&2; exit 1; }
	micromamba create --quiet --yes --prefix "$(CACHE)/ffmpeg-$*" --override-channels --channel conda-forge ffmpeg=$*

test-full: test test-samples test-python test-ffmpeg test-install newest-test newest-test-samples newest-test-python newest-build
	@$(SETUP) $(SLURM_PACKAGES)
	$(WITH_SAMPLES) BATON_NEWEST="$(abspath target/newest/target/release/baton)" \
		cargo test $(CARGO_FLAGS) --tests -- --ignored --test-threads 1 --nocapture full_size
	$(MAKE) test-python PYTEST="-m full"

# Baton beside PyTorch. BENCH has options for the script, as in `make bench BENCH=--compile`.
bench: build python-tools
	"$(PYTHON_TOOLS)/bin/python" benchmarks/compare.py $(BENCH)

bench-full: build test-setup python-tools
	"$(PYTHON_TOOLS)/bin/python" benchmarks/compare.py --full $(BENCH)

# A Llama of transformers under baton.Pipeline, beside torch.distributed.pipelining.
bench-python: python python-tools
	PYTHONPATH=target/python "$(PYTHON_TOOLS)/bin/python" benchmarks/llama.py $(BENCH)

# Indexing and fine-tuning SigLIP beside transformers, and the time of a query.
bench-search: build test-setup python-tools
	"$(PYTHON_TOOLS)/bin/python" benchmarks/search.py $(BENCH)

# The loader beside PyAV, on generated clips and on their prepared shards.
bench-loader: test-setup python-tools
	cargo build $(CARGO_FLAGS) $(NCCL) --bin baton --example load_clips
	"$(PYTHON_TOOLS)/bin/python" benchmarks/loader.py

# GPU has the bundle's sections and options, as in `make test-gpu GPU="ranks speed"`.
test-gpu:
	@nvidia-smi -L 2>/dev/null || { echo "There is no GPU to check: nvidia-smi shows none" >&2; exit 1; }
	$(MAKE) gpu-bundle
	"$(PYTHON_TOOLS)/bin/python" target/gpu-bundle --out target/gpu-results $(GPU)

# A folder that needs only Python and torch with CUDA, so it can be built here and run elsewhere.
gpu-bundle: setup python-tools
	@$(SETUP) patchelf
	$(BUILD_WITH_NCCL) --features nccl,baton-python/extension --lib --bin baton --example gpu-check
	"$(PYTHON_TOOLS)/bin/python" packaging/gpu_bundle.py target/nccl/release target/gpu-bundle

lint: setup python-tools
	scripts/newest-torch.sh cargo update --quiet --workspace --locked
	cargo fmt --all --check
	rustfmt --check --edition 2024 examples/*/src/main.rs
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	$(WITH_NCCL_HEADERS) cargo clippy $(CARGO_FLAGS) --all-targets --no-default-features --features nccl,baton-python/extension -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc $(CARGO_FLAGS) --no-deps
	"$(PYTHON_TOOLS)/bin/ruff" check .
	"$(PYTHON_TOOLS)/bin/ruff" format --check .
	"$(PYTHON_TOOLS)/bin/mypy" $$(git ls-files '*.py')

setup:
	@$(SETUP)

# The tests make their videos with the ffmpeg program, and read peak memory from GNU time.
test-setup:
	@$(SETUP) ffmpeg time

python-tools:
	@$(SETUP) python3-venv
	@python3 -c 'import sys; sys.exit("This target needs Python 3.11 or newer as python3" if sys.version_info < (3, 11) else 0)'
	@test -x "$(PYTHON_TOOLS)/bin/pip" || python3 -m venv "$(PYTHON_TOOLS)"
	@"$(PYTHON_TOOLS)/bin/pip" install --quiet --no-compile -r scripts/python-tools.txt -c scripts/torch-$(TORCH).txt

samples:
	@test -d "$(BATON_SAMPLES)/clips" || { echo "Set BATON_SAMPLES to the folder of samples; see docs/testing.md" >&2; exit 1; }
