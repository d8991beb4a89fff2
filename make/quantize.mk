.PHONY: bench-quantize

test test-slow lint: $(VENV)/cluster.installed

bench-quantize: $(VENV)/test.installed
	$(BIN)/python -m benchmarks.quantizers $(BENCH)
	$(BIN)/python -m benchmarks.data_size
