# Each target does all the set-up that it needs: system packages, a virtual environment, the build.

PYTHON ?= python3
WERROR ?= OFF
CLANG ?= 22
JOBS ?= $(shell nproc)
FUZZERS ?= cluster frames checkpoint
FUZZ_S ?= 600
SEEDS ?= 1-4
NEMESIS_S ?= 300
AT_ONCE ?= 4

# VERSIONS=NAME gives a target the Python and the packages of tests/versions/NAME.txt, in an
# environment and a build directory of their own.
ifdef VERSIONS
export PIP_CONSTRAINT := $(CURDIR)/tests/versions/$(VERSIONS).txt
$(if $(wildcard $(PIP_CONSTRAINT)),,$(error There is no tests/versions/$(VERSIONS).txt))
PYTHON = "$$(scripts/find-python $(VERSIONS))"
VENV := build/venvs/$(VERSIONS)
BUILD := build/$(VERSIONS)
else
VENV := .venv
BUILD := build/release
endif
# The build directories then share their objects.
export CCACHE_BASEDIR := $(CURDIR)
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

PIP := $(VENV)/bin/python -m pip install --quiet
SOURCE_DIRS := benchmarks cli client common examples kernels proto python server tests
PACKAGE_ONLY := TARGETS='_native zerod zeroctl'
# The files of tests/python whose subject is how zerod works with PyTorch and Hugging Face.
CORE_TESTS := checkpoint/checkpoints checkpoint/export client/accelerator \
  engine/changed_parameters engine/loader engine/misuse engine/parity engine/plain_loops engine/precision \
  engine/resume engine/step engine/tied hf/hf hf/hf_checkpoints hf/hf_precision hf/hf_pretrained \
  launch/private_daemon model/kept_in_fp32 model/zero_init optim/loss_scaler optim/optimizer \
  optim/optimizer_state optim/rules optim/schedule parallel/teams parallel/tensor_parallel weights/overlap \
  weights/stage3 weights/stage3_aliases weights/stage3_trainers weights/weights

# $(call install,EXTRA,BUILD_TESTS). The build directory stays, so the next build is incremental.
# TARGETS names what CMake builds, by default everything.
define install
@echo "Installing zerod[$(1)] into $(VENV); the first time takes some minutes."
$(PIP) --no-build-isolation '.[$(1)]' -C build-dir=$(BUILD) $(TARGETS:%=-C build.targets=%) \
  -C cmake.define.ZEROD_BUILD_TESTS=$(2) -C cmake.define.ZEROD_WERROR=$(WERROR)
endef

.PHONY: demo demo-elastic test test-emulated test-gpu-versions test-core test-oldest test-frameworks nemesis bench bench-long wheel check-wheel deb gpu-bundle lint format sanitize sanitize-build fuzz install-dev tools clean
.NOTPARALLEL:

demo: tools
	$(call install,demo,OFF)
	$(VENV)/bin/python examples/demo.py $(if $(TEXT),--text '$(TEXT)') $(if $(STEPS),--steps $(STEPS))

demo-elastic: tools
	$(call install,demo,OFF)
	$(VENV)/bin/python examples/elastic.py --plot build/elastic.png

test: install-dev
	scripts/install-system-packages iproute2 openssl
	scripts/install-deploy-tools
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --progress
	BUILD_DIR=$(BUILD) $(VENV)/bin/python -m pytest -q -rfEs

test-emulated: install-dev
	@test -d $(BUILD)/emulated || { echo "The GPU emulator needs nvcc and nccl.h." >&2; exit 1; }
	cmake --build $(BUILD) --target emulated
	PYTHONPATH=$(CURDIR)/$(BUILD)/emulated ZEROD_EMULATE_GPU=1 \
	  $(VENV)/bin/python -m pytest -q -rfEs -m '$(MARK)' tests/gpu

test-gpu-versions:
	$(MAKE) VERSIONS=gpu-machine $(PACKAGE_ONLY) test-emulated

test-core: install-dev
	$(VENV)/bin/python -m pytest -q -rfEs -k '$(SELECT)' $(patsubst %,tests/python/%.py,$(subst /,/test_,$(CORE_TESTS)))

# Six cases cannot pass there, for reasons outside zerod. In PyTorch 2.6, SequentialLR warns of its
# own call, which four cases forbid, and it loses a rate that is a tensor. Two cases need tied
# weights, which transformers 5.0 does not tie on the meta device.
test-oldest:
	$(MAKE) VERSIONS=oldest $(PACKAGE_ONLY) test-core \
	  SELECT='not (halfway and sequential) and not (what_transformers_saved and lambda)'

# LLaMA-Factory pins its own versions of the other libraries, so it gets an environment of its own.
test-frameworks: PINNED = build/venvs/llama-factory
test-frameworks: install-dev
	test -x $(PINNED)/bin/pip || $(PYTHON) -m venv $(PINNED)
	wheel=$$(BUILD=$(BUILD) PYTHON=$(PYTHON) scripts/build-wheel) && \
	  $(PINNED)/bin/pip install --quiet llamafactory==0.9.5 deepspeed "$$wheel" && \
	  $(PINNED)/bin/pip install --quiet --force-reinstall --no-deps "$$wheel"
	LLAMA_FACTORY=$(CURDIR)/$(PINNED) $(VENV)/bin/python -m pytest -q -rfEs -m '' \
	  tests/python/compat/test_frameworks.py tests/python/compat/test_trainer_restarts.py

nemesis: install-dev
	scripts/install-deploy-tools
	PYTHONPATH=tests/python/helpers $(VENV)/bin/python -m nemesis $(SEEDS) \
	  --seconds $(NEMESIS_S) --at-once $(AT_ONCE) --logs build/nemesis

bench: tools
	scripts/install-system-packages fio libaio-dev
	scripts/install-deploy-tools
	$(call install,bench,ON)
	$(VENV)/bin/python benchmarks/optimizer_step.py --binary $(BUILD)/bin/optimizer_step_bench
	$(VENV)/bin/python benchmarks/optimizer_rules.py --binary $(BUILD)/bin/optimizer_step_bench
	$(VENV)/bin/python benchmarks/optimizer_states.py --binary $(BUILD)/bin/optimizer_step_bench
	$(VENV)/bin/python benchmarks/training_step.py --rounds 3 --chart docs/ratios.png
	for name in plain_loop trainer_step common_uses lean_state overlap fixed_costs scale storage recovery failover; do \
	  PATH=$$PATH:$(BUILD)/bin:build/deploy-tools/bin $(VENV)/bin/python benchmarks/$$name.py || exit; done

bench-long: tools
	$(call install,bench,OFF)
	$(VENV)/bin/python benchmarks/at_scale.py
	$(VENV)/bin/python benchmarks/soak.py
	$(VENV)/bin/python benchmarks/state_quality.py

wheel:
	BUILD=$(BUILD) PYTHON=$(PYTHON) scripts/build-wheel

check-wheel:
	wheel=$$(BUILD=$(BUILD) PYTHON=$(PYTHON) scripts/build-wheel) && scripts/check-wheel "$$wheel"

deb:
	scripts/install-system-packages dpkg-dev file
	cmake -S . -B build/deb -G Ninja
	cmake --build build/deb --target zerod zeroctl
	cpack --config build/deb/CPackConfig.cmake -B dist

gpu-bundle:
	scripts/install-system-packages patchelf pigz
	WERROR=$(WERROR) JOBS=$(JOBS) scripts/gpu-bundle

# clang-tidy reads each file alone, so it needs the commands of a build that does. Without nvcc
# there are no CUDA headers for it, and without nccl.h no emulator.
lint: UNLESS_CUDA = $$(for part in common/gpu/cuda_runtime.cc tests/cpp/kernels/nccl_ tests/cpp/kernels/ptx_ tests/emulator; do \
  grep -q $$part build/lint/compile_commands.json || echo ! -regex "$$part.*"; done)
lint: install-dev
	scripts/install-system-packages clang-format clang-tidy-$(CLANG)
	find $(SOURCE_DIRS) -name '*.cc' -o -name '*.cu' -o -name '*.h' -o -name '*.proto' | xargs clang-format --dry-run -Werror
	$(VENV)/bin/python scripts/check-includes
	PYTHONPATH=python $(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	cmake -S . -B build/lint -G Ninja --log-level=WARNING -DZEROD_UNITY=OFF -DZEROD_BUILD_TESTS=ON \
	  -DSKBUILD=ON -DSKBUILD_SCRIPTS_DIR=bin -DPython_EXECUTABLE=$(CURDIR)/$(VENV)/bin/python
	find $(SOURCE_DIRS) -name '*.cc' $(UNLESS_CUDA) | xargs -n 1 -P $(JOBS) \
	  clang-tidy-$(CLANG) --quiet -p build/lint --extra-arg=-isystem$(CURDIR)/$(BUILD)/proto

format: install-dev
	scripts/install-system-packages clang-format
	find $(SOURCE_DIRS) -name '*.cc' -o -name '*.cu' -o -name '*.h' -o -name '*.proto' | xargs clang-format -i
	$(VENV)/bin/ruff format

sanitize: sanitize-build
	scripts/install-deploy-tools
	ctest --test-dir build/sanitize --output-on-failure --no-tests=error --progress -j $(JOBS) -E '^package$$'

sanitize-build:
	scripts/install-system-packages clang-$(CLANG) libclang-rt-$(CLANG)-dev
	cmake -S . -B build/sanitize -G Ninja -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_C_COMPILER=clang-$(CLANG) -DCMAKE_CXX_COMPILER=clang++-$(CLANG) \
	  -DZEROD_BUILD_TESTS=ON -DZEROD_SANITIZE=address,undefined
	cmake --build build/sanitize -j $(JOBS) \
	  --target cuda_kernels_test fuzzers gpu_doubles_test kernels_test zerod_test

# Without LLVM's symbolizer, a report names no functions.
fuzz: sanitize-build
	scripts/install-system-packages llvm-$(CLANG)
	for name in $(FUZZERS); do mkdir -p build/fuzz/$$name && build/sanitize/bin/$${name}_fuzzer \
	  -max_total_time=$(FUZZ_S) -artifact_prefix=build/fuzz/$$name- build/fuzz/$$name || exit; done

install-dev: tools
	$(call install,dev,ON)

# DeepSpeed comes as source, and without build isolation needs a setuptools that can make wheels.
tools:
	@scripts/install-system-packages
	@test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	@$(PIP) 'pip>=23.1' 'scikit-build-core>=0.10' 'nanobind>=2.4' 'setuptools>=70.1'

clean:
	rm -rf build
