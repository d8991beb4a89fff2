.PHONY: bench-size

# For example: make bench-size BENCH="graphs --shapes ladder --commands inspect to-tflite"
bench-size: $(VENV)/test.installed
	$(BIN)/python -m benchmarks.model_size $(BENCH)
