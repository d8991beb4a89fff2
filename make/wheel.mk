.PHONY: wheel-check

# Builds the wheel, and uses it from outside the checkout. Dependencies come from the environment.
wheel-check: $(VENV)/base.installed
	set -e; python=$(abspath $(BIN))/python; folder=$$(mktemp -d); trap 'rm -r "$$folder"' EXIT; \
	$$python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$$folder" .; \
	$(PIP) --no-deps --target "$$folder/site" "$$folder"/*.whl; \
	cd "$$folder"; export PYTHONPATH="$$folder/site"; test -f site/samebits/py.typed; \
	$$python -c 'import os, samebits; assert "/site/" in samebits.__file__'; \
	$$python -m samebits demo -o .; \
	$$python -m samebits diff keywords.onnx keywords.tflite --html page.html; \
	$$python -m samebits compile keywords.tflite --target cortex-m4 -o library
