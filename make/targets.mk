.PHONY: targets emulators

# For example: make targets TARGETS="--small --on cortex-m4", or TARGETS=--costs
targets: $(VENV)/test.installed emulators
	$(BIN)/python -m tests.library.table $(TARGETS)

EMULATORS := $(shell cat .ci/packages/targets.txt)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

emulators:
	@if command -v apt-get >/dev/null && ! dpkg -s $(EMULATORS) >/dev/null 2>&1; then \
	  $(AS_ROOT) apt-get update -qq && $(AS_ROOT) env DEBIAN_FRONTEND=noninteractive \
	    apt-get install -qq -y --no-install-recommends $(EMULATORS); \
	fi
