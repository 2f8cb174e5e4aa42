PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
JOBS ?= 2
# An extra to install before the GPU tests. Data center GPUs need tensorrt-cu13 or tensorrt-cu12.
GPU_EXTRA ?=
# The seeds for random-programs.
FIRST ?= 0
COUNT ?= 2000
BIN := $(VENV)/bin
READY := $(VENV)/.installed

# The install compiles nothing, so without a cache every process that a test starts would compile torch again.
export PYTHONPYCACHEPREFIX := $(abspath $(VENV))/bytecode
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-slow lint format api test-gpu test-cuda test-oldest-torch libraries conformance sweep random-programs models detectors transformers accuracy perplexity checkpoints benchmark scaling memory

demo: $(READY)  ## Lower a pretrained ResNet-50 and compare it with eager
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal -m "not slow" $(PYTEST_ARGS)

test-quick: $(READY)  ## A few test files for each stage, in under 2 minutes
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal -m "not slow and not pretrained" @tests/quick.txt $(PYTEST_ARGS)

test-slow: $(READY)  ## The tests in tests/slow.txt, which `make test` leaves out
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal -m slow $(PYTEST_ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p fx2trt

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

api:  ## Regenerates docs/api.md from the docstrings
	$(PYTHON) tests/project/api_reference.py

test-gpu: $(READY)  ## Every test that needs a GPU; fails if engines can't run
	$(if $(GPU_EXTRA),$(BIN)/pip install --quiet --no-compile -c $(CONSTRAINTS) -e '.[$(GPU_EXTRA)]')
	$(BIN)/pytest -q -m "cuda or gpu" --require=gpu -rs $(PYTEST_ARGS)

test-cuda: $(READY)  ## The tests that need a GPU but run no engine on it; fails without a GPU
	$(BIN)/pytest -q -m "cuda and not gpu" --require=cuda -rs $(PYTEST_ARGS)

test-oldest-torch:
	$(MAKE) test VENV=.venv-oldest-torch CONSTRAINTS=constraints-oldest-torch.txt

libraries: $(READY)  ## `accelerate` on each library, with the slow cases and those that need more packages
	$(BIN)/pip install --quiet --no-compile -c $(CONSTRAINTS) -e '.[libraries]'
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal tests/libraries/test_*.py tests/libraries/extra $(PYTEST_ARGS)

conformance: $(READY)  ## ONNX's node cases against the reference evaluator
	$(BIN)/python -m tests.reference.conformance

sweep: $(READY)  ## All of PyTorch's op_db; rewrites docs/operators.md and the list of refusals
	$(BIN)/python -m tests.op_db.sweep --jobs $(JOBS) --write

random-programs: $(READY)  ## Random programs with attention, loops and conditionals, against eager
	$(BIN)/python -m tests.lowering.random_programs --first $(FIRST) --count $(COUNT)

models: $(READY)  ## Every model family at full size; rewrites the table in docs/models.md
	$(BIN)/python -m tests.models.table --write

detectors: $(READY)  ## torchvision's detectors and RT-DETR with their real backbones, against eager
	$(BIN)/python -m tests.models.detectors

transformers: $(READY)  ## Every text architecture of transformers, shrunk; rewrites their tables in docs/models.md
	$(BIN)/python -m tests.models.sweep --jobs $(JOBS) --write

accuracy: $(READY)  ## Pretrained models in each lower precision, against float32 eager
	$(BIN)/python -m benchmarks.accuracy $(MODELS)

perplexity: $(READY)  ## SmolLM2-135M with quantized weights, beside eager and torchao's INT4
	$(BIN)/python -m benchmarks.perplexity $(ROWS)

checkpoints: $(READY)  ## Plan sizes and kernels for models that torchao or ModelOpt has quantized
	$(BIN)/python -m benchmarks.checkpoints

benchmark: $(READY)  ## Lowering compared with the ONNX routes; rewrites the figures in docs/performance.md
	$(BIN)/python -m benchmarks.lowering --jobs $(JOBS) --write

scaling: $(READY)  ## Ten times the inputs, the writes to slices and the operands of cat
	$(BIN)/python -m benchmarks.scaling

memory: $(READY)  ## Peak host memory for a decoder of 1B parameters; needs 12 GB
	$(BIN)/python -m benchmarks.memory

$(READY): pyproject.toml setup.py $(CONSTRAINTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -c $(CONSTRAINTS) -e '.[dev]'
	touch $@
