.PHONY: targets emulators

# For example: make targets TARGETS="--small --on cortex-m4", or TARGETS=--costs
targets: $(VENV)/test.installed emulators
	$(BIN)/python -m tests.library.table $(TARGETS)

emulators:
	.ci/install-packages .ci/packages/targets.txt
