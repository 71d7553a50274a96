# Each target installs what it needs. The hosts cannot share an environment, so each has its own under .envs.
PYTHON ?= python3
HOSTS := llamafactory swift
BENCHMARKS ?= defaults throughput video balancing planning start indexing fitting packing memory optimizer latency trainers trainers
ON_PREVIOUS := parity resume fitting prefix videos overflow packing preferences kto reading accounting compare differential releases
KERNELS := vlm_data_plugin/media/kernels.c
FUZZ_SECONDS ?= 1800
UV := .envs/uv/bin/uv
TOOLS := .envs/llamafactory/bin
IN_PARALLEL := $(MAKE) --jobs=2 --keep-going --output-sync=target --no-print-directory

# Without bytecode, importing a host takes three times as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-unit test-slow test-gpu test-oldest test-previous test-integrations fuzz-kernels
.PHONY: bench lint demo smolvlm environments
.PRECIOUS: .envs/%/ready

test: environments lint
	$(IN_PARALLEL) $(HOSTS:%=quick-%) test-unit

test-unit: .envs/unit/ready
	.envs/unit/bin/python -m pytest -q -n 2 -m "not slow" tests/unit

test-slow: environments
	$(IN_PARALLEL) $(HOSTS:%=slow-%)

test-gpu: environments
	$(MAKE) --keep-going --no-print-directory $(HOSTS:%=gpu-%)

test-oldest: .envs/oldest/ready
	.envs/oldest/bin/python -m pytest -q -m "not slow" tests/unit

test-previous: $(UV)
	$(IN_PARALLEL) $(HOSTS:%=previous-%)

previous-%: .envs/%-previous/ready
	.envs/$*-previous/bin/python -m pytest -q -m "not slow" $(ON_PREVIOUS:%=tests/hosts/test_%.py)

test-integrations: integration-angelslim integration-ray integration-trl

integration-%: .envs/%/ready
	.envs/$*/bin/python -m pytest -q tests/integrations/test_$*.py

quick-%: .envs/%/ready
	.envs/$*/bin/python -m pytest -q -m "not slow and not gpu" --ignore=tests/unit

slow-%: .envs/%/ready
	UV=$(CURDIR)/$(UV) .envs/$*/bin/python -m pytest -q -m slow

gpu-%: .envs/%/ready
	.envs/$*/bin/python -m pytest -q -rfEs -m gpu tests/gpu

# Python is not built with the sanitizers, so their runtime is preloaded, and what Python leaks is not reported.
fuzz-kernels: .envs/unit/ready
	mkdir -p .cache
	gcc -std=c11 -O2 -g -ffp-contract=off -shared -fPIC -Wall -Wextra -Werror -fno-sanitize-recover=all \
		-fsanitize=address,undefined,float-cast-overflow,float-divide-by-zero $(KERNELS) -o .cache/sanitized.so -lm
	LD_PRELOAD=$$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 \
		.envs/unit/bin/python -m scripts.fuzz_kernels $(FUZZ_SECONDS) .cache/sanitized.so

bench: environments
	$(IN_PARALLEL) $(HOSTS:%=bench-%)

bench-%: .envs/%/ready
	.envs/$*/bin/python -m compileall -qq .envs/$*/lib || true  # or the first run would pay for it
	status=0; for name in $(BENCHMARKS); do .envs/$*/bin/python -m benchmarks.$$name || status=1; done; exit $$status

lint: .envs/llamafactory/ready
	$(TOOLS)/ruff check .
	$(TOOLS)/ruff format --check .
	$(TOOLS)/mypy
	$(TOOLS)/lint-imports

demo: .envs/llamafactory/ready
	$(TOOLS)/python -m tests.support.tiny_models output/models qwen2_5_vl
	$(TOOLS)/python examples/shapes.py output/shapes
	HF_HUB_OFFLINE=1 $(TOOLS)/llamafactory-cli train examples/demo.yaml

smolvlm: .envs/llamafactory/ready
	$(TOOLS)/python examples/shapes.py output/shapes
	$(TOOLS)/python examples/smolvlm/train.py examples/smolvlm/lora.yaml

environments: $(UV)
	$(IN_PARALLEL) $(HOSTS:%=.envs/%/ready)

$(UV):
	$(PYTHON) -m venv .envs/uv
	.envs/uv/bin/pip install --quiet uv

.envs/%/ready: environments/%.txt environments/common.txt pyproject.toml hatch_build.py $(KERNELS) | $(UV)
	$(UV) venv --quiet --allow-existing --python .envs/uv/bin/python .envs/$*
	$(UV) pip install --quiet --python .envs/$* --requirements $< --editable . --reinstall-package vlm-data-plugin
	touch $@
