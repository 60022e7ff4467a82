# `make dist` builds the packages, and `make test-install` installs them as users would.

TEST_PACKAGES += dpkg-dev

PROFILE ?= release
DIST ?= dist

.PHONY: dist test-install

dist:
	@scripts/packages $(RUN_PACKAGES) dpkg-dev python3-venv
	@$(MAKE) --no-print-directory sdk-tools
	PATH=$(SDK_VENV):$$PATH CARGO=$(CARGO) scripts/dist $(PROFILE) $(DIST)

# It runs last, since `cargo install` replaces the program in the target directory.
test-install: export MARCOT_BIN ?= $(MARCOT_DEBUG)
test-install: rust-examples sdk-packages
	CARGO_TARGET_DIR=$(abspath $(TARGET)) MARCOT_DIST=$(SDK_DIST) \
		$(SDK_VENV)/python -B -m pytest -q -p no:cacheprovider tests/clients/test_install.py
