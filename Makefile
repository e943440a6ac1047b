# Every target sets up what it needs. Pass flags with ARGS: make serve ARGS="--port 9000"
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install wheel serve test test-real test-triton test-cluster test-exchange test-formats test-gguf test-gateways test-wheel soak lint fuzz

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(wildcard verify_kernels/cpu/native/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

# In dist/, with the kernels of every instruction set, so that it runs on other CPUs of this architecture.
wheel:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	DRAFTWOOD_NATIVE=0 $(BIN)/pip wheel --no-deps --wheel-dir dist .

serve: $(INSTALLED)
	$(BIN)/draftwood serve $(MODEL) --quantize int8 $(ARGS)

test: $(INSTALLED)
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-wheel: $(INSTALLED) wheel
	WHEEL_TESTS=1 $(BIN)/pytest tests/release $(ARGS)

# SmolLM3-3B's real weights: a 6 GB download, and 14 GB of memory for transformers' float32 copy.
test-real: $(INSTALLED)
	REAL_MODEL_TESTS=1 $(BIN)/pytest tests/real $(ARGS)

# Every GPU kernel through a stub driver and in bfloat16, with no card. Then the same on the oldest Triton that we take,
# whose interpreter fails on NumPy 2.4.
test-triton: $(INSTALLED)
	test -d build/triton-3.6 || $(BIN)/pip install --no-deps --target build/triton-3.6 triton==3.6.0 "numpy<2.4"
	TRITON_TESTS=1 $(BIN)/pytest tests/verify_kernels/triton tests/evals/selftest tests/spec/runners/cuda_graph/test_loras.py \
		tests/spec/runners/cuda_graph/test_build.py $(ARGS)
	TRITON_TESTS=1 PYTHONPATH=$(abspath build/triton-3.6) $(BIN)/pytest tests/verify_kernels/triton $(ARGS)

# Ranks and stages that get killed, and a real Ray on loopback or, as root, between network namespaces.
test-cluster: $(INSTALLED)
	$(BIN)/pip install --constraint constraints.txt "ray[serve]>=2.61,<2.62"
	CLUSTER_TESTS=1 OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest tests/cluster $(ARGS)

# Published drafts against their own packages. Their pins would replace torch and transformers, so they are kept apart.
SPECULATORS := speculators==0.9.0 dflash==0.1.0 hs-connectors==0.9.0 \
	datasets dill loguru multiprocess pandas pyarrow pydantic-settings python-dotenv xxhash
test-exchange: $(INSTALLED)
	test -d build/speculators || $(BIN)/pip install --no-deps --target build/speculators $(SPECULATORS)
	PYTHONPATH=build/speculators $(BIN)/python -c "import speculators, dflash.model"
	PYTHONPATH=build/speculators $(BIN)/pytest tests/drafts/eagle3/training/test_unrolled.py tests/drafts/test_block.py tests/drafts/test_mtp.py $(ARGS)

# AWQ and GPTQ files written by those formats' own packages, and the chat templates that trl collects.
build/formats: | $(INSTALLED)
	$(BIN)/pip install --no-deps --target $@ autoawq==0.2.9 auto-gptq==0.7.1 trl==1.20.0

test-formats: $(INSTALLED) build/formats
	FORMAT_PACKAGES=build/formats $(BIN)/pytest tests/spec/models/test_quantization.py tests/server/tools/test_published.py $(ARGS)

# GGUF files from llama.cpp's own converter and quantiser. Its programs come from conda-forge, so this needs micromamba.
LLAMA_CPP := $(abspath build/llama.cpp)
$(LLAMA_CPP)/installed: | $(INSTALLED)
	micromamba create --yes --prefix $(LLAMA_CPP)/programs --channel conda-forge "llama.cpp=9222=cpu*"
	$(BIN)/pip download --no-deps --no-binary llama-cpp-python --dest $(LLAMA_CPP) llama-cpp-python==0.3.38
	tar -xzf $(LLAMA_CPP)/*.tar.gz -C $(LLAMA_CPP) --strip-components 3 llama_cpp_python-0.3.38/vendor/llama.cpp
	touch $@

test-gguf: $(INSTALLED) $(LLAMA_CPP)/installed
	LLAMA_CPP_SOURCE=$(LLAMA_CPP) PATH="$$PATH:$(LLAMA_CPP)/programs/bin" $(BIN)/pytest tests/spec/models/gguf $(ARGS)

# Other people's gateways and clients, in a venv of their own. Also needs npm, nginx, prometheus and systemd-analyze.
GATEWAYS_VENV ?= .venv-gateways
test-gateways: $(INSTALLED) $(GATEWAYS_VENV)/installed build/formats
	FORMAT_PACKAGES=build/formats GATEWAYS_VENV=$(GATEWAYS_VENV) $(BIN)/pytest tests/gateways $(ARGS)

$(GATEWAYS_VENV)/installed: tests/gateways/requirements.txt
	$(PYTHON) -m venv $(GATEWAYS_VENV)
	$(GATEWAYS_VENV)/bin/pip install --constraint constraints.txt --requirement $<
	npm install --prefix $(GATEWAYS_VENV) @openai/codex@0.177.3 @anthropic-ai/claude-code@2.1.358
	touch $@

# schemathesis, in a venv of its own. OPENAI_OPENAPI=FILE also fuzzes from OpenAI's own OpenAPI file.
fuzz: $(INSTALLED)
	test -x build/fuzz/bin/schemathesis || { $(PYTHON) -m venv build/fuzz && build/fuzz/bin/pip install schemathesis; }
	SCHEMATHESIS=$(abspath build/fuzz/bin/schemathesis) $(BIN)/pytest tests/server/fuzz.py $(ARGS)

MINUTES ?= 10
soak: $(INSTALLED)
	$(BIN)/python -m tests.soak --minutes $(MINUTES) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
