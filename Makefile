PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest
CUDA := $(VENV)-cuda
RAY := $(VENV)-ray
NO_EXTRAS := not parity and not official and not cluster and not kernels

.PHONY: demo test test-all test-oldest test-cluster test-ray test-kernels parity test-official lint docs bench bench-compiled gpu-report

demo: $(VENV)/.base
	$(BIN)/mivolo predict examples/astronaut.jpg --boxes examples/astronaut.csv --model starter --draw runs/demo
	@echo "The annotated image is runs/demo/astronaut.jpg"

test: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and $(NO_EXTRAS)"

# CI runs `make test` first, and then passes ONLY="slow and" to select the remaining tests.
test-all: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist worksteal -m "$(ONLY) $(NO_EXTRAS)"

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -n 2 --dist worksteal

test-cluster: $(VENV)/.cluster
	$(BIN)/pytest -m cluster -rs tests/cluster --ignore tests/cluster/test_ray.py

test-ray: $(RAY)/.installed
	$(RAY)/bin/pytest -m cluster -rs tests/cluster/test_ray.py

test-kernels: $(CUDA)/.installed
	JAX_PLATFORMS=cpu TRITON_INTERPRET=1 $(CUDA)/bin/pytest -n 2 --dist worksteal -m kernels tests/kernels
	JAX_PLATFORMS=cpu $(CUDA)/bin/python -m benchmarks.compiled.kernels --quiet

parity: $(VENV)/.parity
	XLA_FLAGS= $(BIN)/pytest -n 2 --dist worksteal -m parity tests/parity tests/models/test_reference.py

test-official: $(VENV)/.parity
	XLA_FLAGS= $(BIN)/pytest -m official -rs tests/parity/test_official.py

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/python docs/site/build.py
	@echo "The site is build/docs/site/index.html"

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-compiled: $(CUDA)/.installed
	$(CUDA)/bin/python -m benchmarks.compiled $(ARGS)

gpu-report: $(VENV)/.bench
	$(BIN)/python -m benchmarks.gpu_report $(ARGS)

extras_test := [test,video]
extras_cluster := [test,cluster-test]
extras_parity := [test,torch,onnx,bench]
extras_lint := [lint]
extras_docs := [docs]
extras_bench := [torch,onnx,bench$(if $(shell command -v nvidia-smi),$(shell echo ,cuda))]

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(addprefix $(VENV)/.,base test cluster parity lint docs bench): $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(extras_$*)"
	@touch $@

# Every "name>=version" of pyproject.toml becomes name==version.
$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	grep -oE '"[a-z][^"]*>=[^"]*"' pyproject.toml | sed -E 's/"|\[.*\]//g; s/>=/==/' > $(OLDEST)/minimums.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/minimums.txt --editable ".$(extras_test)"
	@touch $@

$(RAY)/.installed: pyproject.toml
	$(PYTHON) -m venv $(RAY)
	$(RAY)/bin/python -m pip install --quiet --editable ".[test,ray-test]"
	@touch $@

# A separate environment, because the commands do not fall back to the CPU once a GPU plugin is
# installed. cuDNN is pinned because later versions need a GPU.
$(CUDA)/.installed: pyproject.toml
	$(PYTHON) -m venv $(CUDA)
	$(CUDA)/bin/python -m pip install --quiet --editable ".[cuda,test]" nvidia-cudnn-cu13==9.19.1.2
	@touch $@
