# `make dist` builds the packages, and `make test-install` installs them as users would.

TEST_PACKAGES += dpkg-dev
SUITES += test-install

PROFILE ?= release
DIST ?= dist

.PHONY: dist

dist:
	@scripts/packages $(RUN_PACKAGES) dpkg-dev python3-venv
	@$(MAKE) --no-print-directory sdk-tools
	PATH=$(SDK_VENV):$$PATH CARGO=$(CARGO) scripts/dist $(PROFILE) $(DIST)

test-install: rust-examples sdk-packages
	CARGO_TARGET_DIR=$(abspath $(TARGET)) MARCOT_DIST=$(SDK_DIST) \
		$(SDK_VENV)/python -B -m pytest -q -p no:cacheprovider tests/clients/test_install.py
