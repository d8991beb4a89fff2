.PHONY: fuzz

# To repeat one case: make fuzz FUZZ="--first 1234 --cases 1"
fuzz: $(VENV)/test.installed
	$(BIN)/python -m tests.fuzz $(FUZZ)
