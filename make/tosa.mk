.PHONY: conformance conformance-sample test-exports

TOSA_TOOLS := $(VENV)/tosa.installed $(VENV)/tosa.no-deps.installed
CONFORMANCE := $(BIN)/python -m tests.conformance
SUITE ?= build/conformance
BACKEND ?= cpu

test test-slow: $(TOSA_TOOLS)

# All of Arm's suite on the reference back end, and a sample on a compiled one.
conformance: $(SUITE)/all/generated
	$(CONFORMANCE) run $(<D)
	$(CONFORMANCE) run $(<D) --backend $(BACKEND) --sample 1500

conformance-sample: $(SUITE)/sample/generated
	$(CONFORMANCE) run $(<D)
	$(CONFORMANCE) run $(<D) --backend $(BACKEND)

$(SUITE)/%/generated: | $(TOSA_TOOLS)
	$(CONFORMANCE) generate $(@D) $(if $(filter sample,$*),--per-op 1)
	touch $@

# The corpus through Arm's reference model, IREE and Vela.
test-exports: $(VENV)/test.installed $(TOSA_TOOLS) $(VENV)/tosa-compilers.no-deps.installed
	$(BIN)/python -m pytest -n auto -m slow tests/tosa/test_corpus.py
