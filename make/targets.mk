.PHONY: generated targets emulators

# For example: make targets TARGETS="--small --on cortex-m4", or TARGETS=--costs
targets: $(VENV)/test.installed emulators
	$(BIN)/python -m tests.library.table $(TARGETS)

# For example: make generated GENERATED="--chains 500 --on wasm gpu", or GENERATED=chain:17
generated: $(VENV)/test.installed emulators
	$(BIN)/python -m tests.generated $(GENERATED)

emulators:
	.ci/install-packages .ci/packages/targets.txt
