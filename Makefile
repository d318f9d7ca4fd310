PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
TORCH := .cache/torch
LOWEST := .cache/lowest
UPGRADE ?= --upgrade
PIN := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate $(UPGRADE)
LOWEST_TESTS ?= $(addprefix tests/, decode/avro decode/envelope decode/example decode/json decode/protobuf \
	decode/test_framings.py decode/test_glue.py decode/test_registry.py \
	check cli config delivery/test_command.py delivery/test_other_clouds.py features kafka \
	drift init joins maintenance readers/test_arrow.py readers/test_vocabulary.py shards/parquet steps \
	monitor/test_metrics.py produce released shards/test_credentials.py shards/test_store_answers.py \
	shards/test_stores.py training/test_kafka_dataset.py training/test_resume.py training/test_shard_dataset.py)

.PHONY: demo test test-frameworks lint bench chaos fuzz pins lowest

demo: $(INSTALLED)
	$(BIN)/headrace demo

# Tests start hundreds of processes, and uv compiles no bytecode, so Python must be free to keep it.
test test-frameworks: export PYTHONDONTWRITEBYTECODE =

# Many tests wait for a server, so there are more workers than the two cores that the rest assumes.
# Numba checks no bounds, so the tests of kernels run a second time with its checks on.
test: $(INSTALLED)
	$(BIN)/pytest -n 3 --dist loadfile --ignore tests/frameworks
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -n 2 --dist loadfile --ignore tests/frameworks -m kernels
	$(MAKE) test-frameworks

test-frameworks: $(TORCH)/installed
	$(TORCH)/bin/pytest -n 2 --dist loadfile tests/frameworks

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

chaos: $(INSTALLED)
	$(BIN)/python -m tests.delivery.chaos

fuzz: $(INSTALLED)
	$(BIN)/python -m tests.fuzz --seconds 900

# Pins whatever is newest within the ranges of pyproject.toml and requirements/*.in.
# `make pins UPGRADE=` adds new packages and keeps the other pins.
pins: $(INSTALLED)
	$(PIN) pyproject.toml --extra aws requirements/dev.in -o requirements/dev.txt
	$(PIN) pyproject.toml --extra torch requirements/torch.in -c requirements/dev.txt \
		--no-emit-package triton -o requirements/torch.txt

# Tests the oldest version of each dependency that pyproject.toml allows. The bounds are pinned, because uv's
# --resolution lowest-direct passes over one that the newest version of another package does not allow.
lowest: $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	sed -En 's/.*"([a-z0-9-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' pyproject.toml > $(LOWEST)/bounds.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --reinstall-package headrace \
		-c $(LOWEST)/bounds.txt --build-constraints $(LOWEST)/bounds.txt \
		'.[aws,tensorflow,torch]' 'confluent-kafka[avro,json]' flask flask-cors hypothesis 'moto[glue]' \
		pandas playwright polars psutil pytest pytest-timeout torchdata
	$(LOWEST)/bin/pytest $(LOWEST_TESTS)
	$(LOWEST)/bin/pytest tests/frameworks/test_torch.py

$(INSTALLED): pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/dev.txt -e .
	touch $@

# PyTorch and JAX have an environment of their own, without TensorFlow. They take 5 GB, which the demo does not
# need, and Keras would import JAX in every other test. Triton, a compiler for GPUs, is left out.
$(TORCH)/installed: $(INSTALLED) requirements/torch.txt
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(TORCH)
	$(BIN)/uv pip install --quiet --python $(TORCH) --no-deps -r requirements/torch.txt -e .
	touch $@
