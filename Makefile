PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
COMMA := ,
# The extra for this machine's GPU, if it has one. CUDA 13 needs driver 580 and capability 7.5.
GPU_EXTRA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '$$1 + 0 { extra = $$1 + 0 < 580 || $$2 + 0 < 7.5 || extra == 12 ? 12 : 13 } END { if (extra) print "cuda" extra }')
# The extra that the tests compile and run CUDA kernels with.
CUDA ?= $(or $(GPU_EXTRA),$(if $(filter Linux,$(shell uname -s)),nvrtc))
# gpu-report installs nothing. It takes PYTHON if that is given, or else what `make test` has set up.
REPORT_PYTHON := $(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(VENV)/.test)),$(BIN)/python,$(PYTHON))
GPU_PYTHON ?= 3.12
DEVICE ?= cuda:0
REPORT ?= build/gpu-report
# A newer generator would raise every user's floors for grpcio and protobuf. It needs an
# older protobuf than the tests should run on, so it has an environment of its own.
PROTOC_VENV := .venv-protoc
PACKAGES_protoc := grpcio-tools==1.81.1 mypy-protobuf==5.1.0
PACKAGES_ray := 'ray[client]==2.61.*' numpy
PACKAGES_triton := nvidia-pytriton==0.7.0
HAS_HAPROXY := PATH="$$PATH:/usr/sbin" command -v haproxy >/dev/null
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test test-kernels test-torch test-models test-slow test-deploy soak bench bench-peers
.PHONY: cluster-env test-cluster gpu-report gpu-packages bytecode wheels lint format generate clean

demo: $(VENV)/.base $(addprefix $(VENV)/.,$(GPU_EXTRA))  ## Compute and decode a real CTC batch on the best device
	$(BIN)/python examples/speech.py

test: $(VENV)/.test bytecode  ## Run the tests. THOROUGH=1 triples the random cases
	$(BIN)/python -m pytest --numprocesses 4 --dist loadfile

test-kernels: $(VENV)/.test bytecode  ## Test compiled kernels and GPU workers. SAMPLE=0/5 runs a fifth of the sweeps
	$(BIN)/python -m pytest --numprocesses 3 -m 'kernels or sweep'

test-torch: $(VENV)/.test $(VENV)/.bench  ## Test the torch device, and ops against torch's. SAMPLE shortens op_db
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 -m torch

test-models: $(VENV)/.test $(VENV)/.models  ## Download published models, run them and check their shapes, and run the examples
	$(BIN)/python -m pytest --numprocesses 2 -m models

test-slow: $(VENV)/.test $(addprefix $(VENV)/.,$(CUDA:nvrtc=cuda13))  ## Install from wheels, load CUDA's libraries, move 2 GiB, and run long loops
	$(BIN)/python -m pytest --numprocesses 2 -m slow

test-deploy: $(VENV)/.test $(VENV)/.deploy  ## Build the images and use them, with Docker or podman
	$(BIN)/python -m pytest -m deploy

cluster-env: $(VENV)/.test $(VENV)/.cluster bytecode  ## Install Ray, and HAProxy from Debian's packages
	$(HAS_HAPROXY) || { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq haproxy; }

test-cluster:  ## Use a real Ray cluster and HAProxy, with no network. Needs cluster-env first
	@test -e $(VENV)/.cluster && $(HAS_HAPROXY) || { echo "Run make cluster-env first."; exit 1; }
	$(BIN)/python scripts/isolated.py $(BIN)/python -m pytest -m cluster

soak: $(VENV)/.test bytecode  ## Clients and faults for SOAK_SECONDS (300), then FUZZ_MESSAGES (100,000) bad messages
	$(BIN)/python -m pytest -s -m soak

gpu-report:  ## Check, test and time a GPU in 9 minutes, with no network. DEVICE=cpu is a short form
	$(REPORT_PYTHON) scripts/gpu_report.py --device '$(DEVICE)' --out '$(REPORT)'

gpu-packages:  ## Download the gRPC packages for gpu-report on another machine, with Python GPU_PYTHON
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --upgrade --no-deps --no-compile \
		--only-binary=:all: --python-version $(GPU_PYTHON) --target build/gpu-packages-$(GPU_PYTHON) \
		googleapis-common-protos grpcio grpcio-health-checking grpcio-reflection protobuf

wheels: $(VENV)/.base  ## Build opwire and opwire-client into dist/
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist . ./client

bench: $(VENV)/.bench $(VENV)/.cluster bytecode bench-peers  ## Time calls, ops, load and shapes beside their peers
	$(BIN)/python benchmarks/run.py

# Each needs an environment of its own, and is left out of the tables if it cannot be installed.
bench-peers:
	-$(MAKE) --keep-going .venv-ray/.ready .venv-triton/.ready

# Where Python may not write its bytecode, each new process would compile the sources again.
bytecode: $(VENV)/.base
	$(BIN)/python -m compileall -q client kernels ops protos server shape_service

lint: $(VENV)/.lint $(PROTOC_VENV)/.ready  ## Check style, types, layers, protos and stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(PROTOC_VENV)/bin/python scripts/generate_stubs.py --check
	$(BIN)/python scripts/generate_from_ops.py --check

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

generate: $(VENV)/.lint $(PROTOC_VENV)/.ready  ## Rewrite the stubs, op functions and op reference
	$(PROTOC_VENV)/bin/python scripts/generate_stubs.py
	$(BIN)/python scripts/generate_from_ops.py

clean:
	rm -rf $(VENV) $(PROTOC_VENV) .venv-ray .venv-triton build dist

$(VENV)/.base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "opwire needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(INSTALL) --editable '.[test$(addprefix $(COMMA),$(CUDA))]'
	touch $@

$(addprefix $(VENV)/.,lint cluster deploy models bench cuda12 cuda13): $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --editable '.[$*]'
	touch $@

.venv-%/.ready: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(PACKAGES_$*)
	touch $@
