.PHONY: wheel-check install-check

INSTALL := $(BIN)/python -m tests.install

wheel-check: $(VENV)/base.installed
	$(INSTALL) wheel

# For another Python: make install-check INSTALL_CHECK="--python python3.14"
install-check: $(VENV)/base.installed
	$(INSTALL) git --versions newest $(INSTALL_CHECK)
	$(INSTALL) wheel --versions oldest
