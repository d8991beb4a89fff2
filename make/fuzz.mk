.PHONY: fuzz random-models

# To repeat one case: make fuzz FUZZ="--first 1234 --cases 1"
fuzz: $(VENV)/test.installed $(VENV)/onnx-1.21
	$(BIN)/python -m tests.fuzz $(FUZZ)

random-models: $(VENV)/test.installed $(VENV)/tosa.installed $(VENV)/tosa.no-deps.installed
	$(BIN)/python -m pytest -n auto -m "slow or not slow" tests/test_random_models.py
