# make run | test | test-gpu | test-integrations | soak | test-sanitizers | memcheck | benchmark | cost-model | wheel | clean
# Whatever is missing but a C++20 compiler and Python goes into build/ and .venv/.

BUILD ?= build/release
CMAKE_FLAGS ?=
ARGS ?=
JOBS ?= $(shell nproc)
PYTHON ?= .venv/bin/python

# The system's CMake if it is new enough, and otherwise PyPI's.
SYSTEM_CMAKE := $(shell cmake --version 2>/dev/null | grep -Eq 'version (3\.(2[5-9]|[3-9][0-9])|[4-9])' && echo cmake)
CMAKE := $(or $(SYSTEM_CMAKE),.venv/bin/cmake)
NEEDS_CMAKE := $(if $(SYSTEM_CMAKE),,.venv/bin/cmake)
NEEDS_PACKAGES := $(if $(filter .venv/%,$(PYTHON)),.venv/packages)
GENERATOR := $(if $(shell command -v ninja),-G Ninja)

export SAMEBITS_BUILD := $(abspath $(BUILD))
WITH_PACKAGE := PYTHONPATH=$(SAMEBITS_BUILD)/python $(PYTHON)

# $(call compile,directory,flags,targets)
define compile
	@test -f $(1)/build.ninja -o -f $(1)/Makefile || $(CMAKE) -S . -B $(1) $(GENERATOR) $(2) $(CMAKE_FLAGS) >&2
	@$(CMAKE) -S . -B $(1) $(2) $(CMAKE_FLAGS) >/dev/null
	@$(CMAKE) --build $(1) --parallel $(JOBS) --target $(3) >&2
endef

.PHONY: run command tests test test-gpu test-integrations soak test-sanitizers test-asan test-tsan
.PHONY: test-vllm test-sglang memcheck benchmark cost-model wheel clean
.NOTPARALLEL:

run: command
	@$(BUILD)/bin/samebits run $(ARGS)

command: $(NEEDS_CMAKE)
	$(call compile,$(BUILD),,samebits_command)

WITH_TORCH = -DSAMEBITS_BUILD_TORCH=ON -DPython_EXECUTABLE=$(shell $(PYTHON) -c 'import sys; print(sys.executable)')
tests: $(NEEDS_CMAKE) $(NEEDS_PACKAGES)
	$(call compile,$(BUILD),-DSAMEBITS_BUILD_TESTS=ON $(WITH_TORCH),all)

test: tests
	$(BUILD)/bin/samebits_tests --gtest_brief=1
	$(WITH_PACKAGE) -m pytest -q $(ARGS)

# Here a test that finds no GPU fails. Ranks that are processes spin on the GPU while they wait for
# their turns at it, and would slow every other test, so they run apart.
IN_PARALLEL := OMP_NUM_THREADS=2 $(WITH_PACKAGE) -m pytest -q -n auto --maxprocesses 8 --dist loadgroup
# These run again on the kernels of GPUs other than Hopper.
PORTABLE_TESTS := $(wildcard tests/python/test_*attention*.py) $(patsubst %,tests/python/test_%.py,experts soak transformers)
test-gpu memcheck: export SAMEBITS_REQUIRE_GPU := 1
test-gpu: tests
	$(BUILD)/bin/samebits_tests --gtest_brief=1 --gtest_filter='*/cuda' & \
	  $(IN_PARALLEL) -m 'gpu and not processes' $(ARGS); status=$$?; wait $$! && exit $$status
	$(IN_PARALLEL) -m 'gpu and processes' $(ARGS)
	SAMEBITS_PORTABLE=1 $(IN_PARALLEL) -m 'gpu and not processes' $(PORTABLE_TESTS) $(ARGS)
	$(WITH_PACKAGE) tests/soak/soak.py --seconds 15
	SAMEBITS_PORTABLE=1 $(WITH_PACKAGE) tests/soak/soak.py --seconds 10

# vLLM and SGLang pin different PyTorches, so each has an environment, into which the wheel goes as a
# user's would. With a GPU, the cases that need one run too.
ENGINES := .venv-engines
SGLANG := .venv-sglang
test-integrations: test-vllm test-sglang

# $(call install,environment,extras)
define install
	@test -d $(1) || python3 -m venv --without-pip $(1)
	$(ENGINES)/bin/uv pip install --quiet --python $(1) --reinstall-package samebits \
	  "$$(echo dist/samebits-*.whl)[$(2)]" -r tests/integrations/requirements.txt
endef

test-vllm: tests wheel $(ENGINES)/bin/uv
	$(call install,$(ENGINES),trl$(COMMA)vllm)
	$(ENGINES)/bin/python -m pytest -q tests/integrations --ignore-glob='*/test_sglang_*' $(ARGS)

test-sglang: tests wheel $(ENGINES)/bin/uv
	$(call install,$(SGLANG),sglang)
	$(SGLANG)/bin/python -m pytest -q tests/integrations/test_sglang_*.py $(ARGS)

$(ENGINES)/bin/uv:
	python3 -m venv $(ENGINES)
	$(ENGINES)/bin/python -m pip install --quiet uv

soak: tests
	$(WITH_PACKAGE) tests/soak/soak.py $(ARGS)
	SAMEBITS_PORTABLE=1 $(WITH_PACKAGE) tests/soak/soak.py --seconds 60 $(ARGS)

# One test asks for more memory than there is, which would be reported.
memcheck: tests
	compute-sanitizer --tool memcheck --error-exitcode 1 \
	  $(BUILD)/bin/samebits_tests --gtest_brief=1 --gtest_filter='*/cuda:-*BeyondMemory*'

# Threads share the same things on every instruction set, so TSan gets only this processor's.
SANITIZED := -DSAMEBITS_BUILD_TESTS=ON -DSAMEBITS_CUDA=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O1
ONE_TARGET := -DCMAKE_CXX_FLAGS='-march=native -DHWY_COMPILE_ONLY_STATIC'
COMMA := ,
test-sanitizers: test-asan test-tsan

test-asan: $(NEEDS_CMAKE)
	$(call compile,build/asan,$(SANITIZED) -DSAMEBITS_SANITIZE=address$(COMMA)undefined,samebits_tests samebits_command)
	build/asan/bin/samebits_tests --gtest_brief=1 --gtest_filter='-*/cuda'
	build/asan/bin/samebits check

test-tsan: $(NEEDS_CMAKE)
	$(call compile,build/tsan,$(SANITIZED) $(ONE_TARGET) -DSAMEBITS_SANITIZE=thread,samebits_tests)
	setarch -R build/tsan/bin/samebits_tests --gtest_brief=1 --gtest_filter='-*/cuda'

benchmark: tests
	$(WITH_PACKAGE) benchmarks/gpu_linear.py $(ARGS)
	$(WITH_PACKAGE) benchmarks/quantized_linear.py $(ARGS)
	$(WITH_PACKAGE) benchmarks/attention.py
	$(WITH_PACKAGE) benchmarks/attention_variants.py
	SAMEBITS_PORTABLE=1 $(WITH_PACKAGE) benchmarks/attention_variants.py
	$(WITH_PACKAGE) benchmarks/experts.py
	$(WITH_PACKAGE) benchmarks/delta_rule.py
	$(WITH_PACKAGE) benchmarks/model.py
	$(WITH_PACKAGE) benchmarks/training.py
	$(WITH_PACKAGE) benchmarks/tracing.py
	$(WITH_PACKAGE) benchmarks/row_kernels.py
	$(WITH_PACKAGE) benchmarks/operators.py
	$(WITH_PACKAGE) benchmarks/cpu_linear.py
	$(WITH_PACKAGE) benchmarks/shared_gpu_collectives.py
	$(WITH_PACKAGE) benchmarks/shared_gpu_linear.py
	$(WITH_PACKAGE) benchmarks/shared_gpu_fp8_sums.py
	$(WITH_PACKAGE) -m torch.distributed.run --standalone --nproc-per-node 2 benchmarks/collectives.py

cost-model: tests
	@$(BUILD)/bin/samebits_cost_model $(ARGS)

# scikit-build-core works in $(BUILD) too, so the wheel holds the libraries that the tests run on.
# The install carries all that they need but libtorch, which is the user's. So auditwheel has only
# to check and tag the wheel, and without a patcher it fails if a library is missing.
wheel: $(NEEDS_CMAKE) $(NEEDS_PACKAGES)
	$(call compile,$(BUILD),$(WITH_TORCH),all)
	@rm -f $(BUILD)/samebits-*.whl dist/samebits-*.whl
	SKBUILD_BUILD_DIR=$(SAMEBITS_BUILD) CMAKE_EXECUTABLE=$$(realpath -s $$(command -v $(CMAKE))) \
	  CMAKE_GENERATOR=$$(sed -n 's/^CMAKE_GENERATOR:INTERNAL=//p' $(BUILD)/CMakeCache.txt) \
	  $(PYTHON) -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir $(BUILD) .
	$(PYTHON) -m auditwheel repair --patcher none --exclude libtorch_cpu.so --wheel-dir dist \
	  $(BUILD)/samebits-*.whl

.venv/bin/python:
	python3 -m venv .venv

.venv/bin/cmake: | .venv/bin/python
	.venv/bin/python -m pip install --quiet cmake

.venv/packages: tests/requirements.txt | .venv/bin/python
	.venv/bin/python -m pip install --quiet --no-compile -r $<
	@touch $@

clean:
	rm -rf build
