.PHONY: gpu-check

# For example: make gpu-check GPU_CHECK="--generated 0 mobilenet_v2_224_float"
gpu-check: $(VENV)/base.installed
	$(BIN)/python -m benchmarks.gpu $(GPU_CHECK)
