.PHONY: bench bench-scaling

# For example: make bench BENCH="--threads 2 kws_int8"
bench: $(VENV)/test.installed $(VENV)/bench.no-deps.installed
	$(BIN)/python -m benchmarks.corpus $(BENCH)

bench-scaling: $(VENV)/test.installed
	$(BIN)/python -m benchmarks.scaling $(BENCH)
