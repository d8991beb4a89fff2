# Every target sets up what it needs in .venv, so a new machine needs only Python and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUN := $(BIN)/python -m
PIP := $(RUN) pip install --quiet --disable-pip-version-check
export ORT_DISABLE_TELEMETRY := 1
# Tests start many Python processes side by side, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
test test-slow: export OPENBLAS_NUM_THREADS := 1

BASE := $(VENV)/base.installed
TEST := $(VENV)/test.installed
CLUSTER := $(VENV)/cluster.installed
TORCH := $(VENV)/torch.installed
MODEL_ZOOS := $(TORCH) $(VENV)/architectures.installed $(VENV)/architectures.no-deps.installed
JAX := $(VENV)/jax.installed
TOSA_TOOLS := $(VENV)/tosa.installed $(VENV)/tosa.no-deps.installed
TOSA_COMPILERS := $(VENV)/tosa-compilers.no-deps.installed
# The last release that ships the node tests as files. Only those files are used.
ONNX_1_21 := $(VENV)/onnx-1.21
ORT_WEB := $(VENV)/onnxruntime-web
SUITE ?= build/conformance
BACKEND ?= cpu
PAIRS_FOLDER ?= build/pairs
# The tools that make the pairs pin other versions than ours, and onnx2tf needs a newer Python.
PAIRS_VENV ?= $(VENV)/pairs
export ONNX2TF_VENV ?= $(abspath $(VENV))/onnx2tf
ONNX2TF_PYTHON ?= PYENV_VERSION=3.12 python3.12

.DEFAULT_GOAL := demo
# A target with a "##" comment is a command, and `make help` lists it.
.PHONY: $(shell sed -n 's/^\([a-z-]*\):.*\#\#.*/\1/p' Makefile)

##@ Every day

help: ## List these targets
	@awk -F ':.*## ' '/^##@/ {print "\n" substr($$0, 5)} /^[a-z-]+:.*## / {printf "  %-26s %s\n", $$1, $$2}' Makefile

demo: $(BASE) ## A conversion goes wrong: the diagnosis, the cure, the same bits and the speed
	$(BIN)/samebits demo

test: setup ## The tests
	$(RUN) pytest -n auto --dist worksteal

lint: $(TEST) $(CLUSTER) ## Style, types and the layering of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(TEST) ## Format the code, and fix what ruff can
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

operators-page: $(BASE) ## Write docs/operators.md from the readers
	$(RUN) tests.support.operators_page

##@ Long checks

test-slow: $(TEST) $(MODEL_ZOOS) $(JAX) $(VENV)/jax-models.installed $(CLUSTER) $(TOSA_TOOLS) $(TOSA_COMPILERS) ## The tests that `make test` leaves out
	$(RUN) pytest -n auto -m slow

generated: $(TEST) emulators ## Generated graphs on every target. GENERATED="--chains 500 --on wasm gpu"
	$(RUN) tests.generated $(GENERATED)

generated-sizes: $(TEST) ## Generated models at many sizes. GENERATED="--first 17 --models 1"
	$(RUN) tests.generated.sizes $(GENERATED)

generated-sizes-elsewhere: $(TEST) emulators ## The same on Arm64, wasm and the GPU. GENERATED="--on wasm --models 5"
	$(RUN) tests.generated.sizes_elsewhere $(GENERATED)

targets: $(TEST) emulators ## Real models on every target. TARGETS="--small --on cortex-m4", or TARGETS=--costs
	$(RUN) tests.tools.compile.table $(TARGETS)

fuzz: $(TEST) $(TORCH) $(JAX) $(ONNX_1_21) ## Damaged model files. FUZZ="--first 1234 --cases 1"
	$(RUN) tests.fuzz $(FUZZ)

pairs: $(BASE) pairs-build ## `diff` on files from other people's tools. PAIRS="'mnist.*'" SCORE="--run failed"
	$(RUN) tests.tools.diagnose.pairs.score --folder $(PAIRS_FOLDER) $(SCORE) $(PAIRS)

pairs-build: $(PAIRS_VENV)/installed $(ONNX2TF_VENV)/installed ## Only make those files, in PAIRS_FOLDER
	$(PAIRS_VENV)/bin/python -m tests.tools.diagnose.pairs.build --folder $(PAIRS_FOLDER) $(PAIRS)
	$(PAIRS_VENV)/bin/python -m tests.tools.diagnose.pairs.faults --folder $(PAIRS_FOLDER) $(PAIRS)

architectures: $(TEST) $(MODEL_ZOOS) ## Real PyTorch models from .pt2 files. ARCHITECTURES="bert --again all"
	$(RUN) tests.formats.pytorch.suite $(ARCHITECTURES)

onnx-nodes: $(TEST) $(ONNX_1_21) ## ONNX's node tests. NODES="--backend cpu"
	$(RUN) tests.formats.onnx.node_suite --data $(ONNX_1_21)/onnx/backend/test/data/node $(NODES)
	$(RUN) tests.formats.onnx.node_suite $(NODES)

stablehlo-testdata: $(TEST) $(JAX) ## StableHLO's own cases. TESTDATA=".../stablehlo/testdata 'sort_*'"
	$(RUN) tests.formats.stablehlo.testdata $(TESTDATA)

conformance: $(SUITE)/all/generated ## Arm's TOSA suite on `reference`, and a sample of it on BACKEND
	$(RUN) tests.conformance run $(<D)
	$(RUN) tests.conformance run $(<D) --backend $(BACKEND) --sample 1500

conformance-sample: $(SUITE)/sample/generated ## A few of its tests for each operator
	$(RUN) tests.conformance run $(<D)
	$(RUN) tests.conformance run $(<D) --backend $(BACKEND)

gpu-check: $(BASE) ## Bits and speed on this machine's GPU. GPU_CHECK="--floats portable kws_int8"
	$(RUN) benchmarks.gpu $(GPU_CHECK)

portable-floats: $(TEST) emulators ## Portable floats: the float models on the GPU, and generated graphs everywhere
	$(RUN) pytest -m "slow or not slow" tests/test_portable_floats.py
	$(RUN) tests.generated --floats portable --chains 500 --layers 100 $(GENERATED)

plugins: $(TEST) ## The corpus inside LiteRT and ONNX Runtime: bytes and speed. PLUGINS="kws_int8"
	$(RUN) benchmarks.plugins $(PLUGINS)

release-check: $(TEST) emulators ## The released manual's examples give the same results. PAGES=running.md
	$(RUN) tests.release $(PAGES)

wheel-check: $(BASE) ## Install the wheel in a new environment, and use it
	$(RUN) tests.install wheel

install-check: $(TEST) ## The same from git, with extras, and with the oldest dependencies. INSTALL_CHECK="--python python3.14"
	$(RUN) tests.install git --versions newest --extras $(INSTALL_CHECK)
	$(RUN) tests.install wheel --extras
	$(RUN) tests.install wheel --versions oldest

##@ Parts of test-slow, which runs them too

random-models: $(TEST) $(TOSA_TOOLS) ## Random ONNX models through every back end and export
	$(RUN) pytest -n auto -m "slow or not slow" tests/test_random_models.py

conversions: $(TEST) $(TOSA_TOOLS) ## The corpus to every format, and integer models to ONNX and back
	$(RUN) pytest -n auto -m slow tests/tools/convert/test_matrix.py

test-exports: $(TEST) $(TOSA_TOOLS) $(TOSA_COMPILERS) ## The corpus through Arm's reference model, IREE and Vela
	$(RUN) pytest -n auto -m slow tests/formats/tosa/test_corpus.py

##@ Benchmarks, which take options in BENCH

bench: $(TEST) $(VENV)/bench.no-deps.installed ## Speed against other runtimes. BENCH="--threads 2 kws_int8"
	$(RUN) benchmarks.corpus $(BENCH)

bench-wasm: $(TEST) $(ORT_WEB) ## WebAssembly in Node, against onnxruntime-web. BENCH="--floats default"
	$(RUN) benchmarks.wasm --packages $(ORT_WEB) $(BENCH)

bench-arm: $(TEST) ## Arm64's inner loops, modelled by llvm-mca. BENCH="--mca llvm-mca-20"
	$(RUN) benchmarks.arm $(BENCH)

bench-scaling: $(TEST) ## Threads and batches
	$(RUN) benchmarks.scaling $(BENCH)

bench-operators: $(TEST) ## Lone operators against ONNX Runtime. BENCH="CumSum Softmax"
	$(RUN) benchmarks.operators $(BENCH)

bench-start: $(TEST) $(VENV)/bench.no-deps.installed ## The first result of a new process, against OpenVINO. BENCH="--against CHECKOUT"
	$(RUN) benchmarks.first_result $(BENCH)

bench-varying: $(TEST) ## Sizes that vary, against fixed shapes and ONNX Runtime. BENCH="FOLDER minilm"
	$(RUN) benchmarks.sizes $(BENCH)

bench-generate: $(TEST) $(VENV)/genai.no-deps.installed ## A language model against its peers. BENCH="FOLDER LLAMA_BENCH"
	$(RUN) benchmarks.generation $(BENCH)

bench-size: $(TEST) ## Long graphs and large weights. BENCH="graphs --shapes ladder --commands inspect"
	$(RUN) benchmarks.model_size $(BENCH)

bench-conversion: $(TEST) ## The time to convert, and the speed of the converted file
	$(RUN) benchmarks.conversion

bench-converters: $(TEST) $(ONNX2TF_VENV)/installed ## Our files beside onnx2tf's, for the ONNX models in FOLDER
	$(RUN) benchmarks.conversion $(FOLDER)

bench-quantize: $(TEST) ## Accuracy against ONNX Runtime's quantiser, and the cost of more data
	$(RUN) benchmarks.quantizers $(BENCH)
	$(RUN) benchmarks.data_size

##@ Setting up

setup: $(TEST) $(TORCH) $(JAX) $(CLUSTER) $(TOSA_TOOLS) $(ONNX_1_21) ## Install the Python packages that the tests need

emulators: ## Install QEMU and the other Debian packages that run libraries
	.ci/install-packages .ci/packages/targets.txt

$(BASE): pyproject.toml requirements/base.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements/base.txt --editable .
	touch $@

# A list named *.no-deps.txt is for tools whose own pins would hold the product back.
$(VENV)/%.installed: requirements/%.txt $(BASE)
	$(PIP) $(if $(findstring .no-deps,$*),--no-deps) -c requirements/base.txt -r $<
	touch $@

$(PAIRS_VENV)/installed: requirements/pairs.txt
$(ONNX2TF_VENV)/installed: requirements/onnx2tf.txt
$(ONNX2TF_VENV)/installed: override PYTHON := $(ONNX2TF_PYTHON)
$(PAIRS_VENV)/installed $(ONNX2TF_VENV)/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

$(ONNX_1_21): | $(BASE)
	$(PIP) --no-deps --target $@ onnx==1.21.0

$(ORT_WEB): | $(BASE)
	npm install --silent --ignore-scripts --prefix $@ onnxruntime-web@1.31.1

$(SUITE)/%/generated: | $(TOSA_TOOLS)
	$(RUN) tests.conformance generate $(@D) $(if $(filter sample,$*),--per-op 1)
	touch $@
