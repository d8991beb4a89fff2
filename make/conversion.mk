.PHONY: bench-conversion

bench-conversion: $(VENV)/test.installed
	$(BIN)/python -m benchmarks.conversion

test-slow: $(VENV)/conversion.no-deps.installed
