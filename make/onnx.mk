.PHONY: onnx-nodes operators-page

# The last release that ships the node tests as files. Only those files are used.
ONNX_1_21 := $(VENV)/onnx-1.21
NODE_SUITE := $(BIN)/python -m tests.onnx.node_suite

# For example: make onnx-nodes NODES="--backend cpu"
onnx-nodes: $(VENV)/test.installed $(ONNX_1_21)
	$(NODE_SUITE) --data $(ONNX_1_21)/onnx/backend/test/data/node $(NODES)
	$(NODE_SUITE) $(NODES)

test: $(ONNX_1_21)

$(ONNX_1_21): | $(VENV)/base.installed
	$(PIP) --no-deps --target $@ onnx==1.21.0

operators-page: $(VENV)/base.installed
	$(BIN)/python -m tests.support.operators_page
