# The Rust, Python and Node SDKs. Their tests run on the packages that `make dist PROFILE=dev` builds.

TOOLS += sdk-tools
LINTS += lint-sdk
SUITES += test-sdk

SDK_VENV := $(MARCOT_FIXTURES)/venv/sdk/bin
# The wheel, unpacked: after `sdk-packages`, with this as PYTHONPATH any Python can import marcot.
SDK_PYTHON := $(abspath $(TARGET))/sdk/python
SDK_DIST := $(abspath $(TARGET))/sdk/dist
NODE_BIN := sdk/node/node_modules/.bin
GENERATE = $(TARGET)/debug/examples/schemas | $(SDK_VENV)/python -B sdk/generate --ruff $(RUFF)

.PHONY: rust-examples sdk-generate sdk-packages sdk-release

sdk-tools: sdk/node/node_modules/.package-lock.json
	@scripts/venv sdk maturin==1.16.0 mypy==2.5.0 pytest==9.2.0

sdk/node/node_modules/.package-lock.json: sdk/node/package-lock.json
	cd sdk/node && npm ci --no-audit --no-fund

# With the features of `cargo test --workspace`, so that either reuses the other's build.
rust-examples:
	$(CARGO) build --workspace --bins --examples --locked

sdk-generate: rust-examples sdk-tools ruff-tool
	$(GENERATE)

lint-sdk: sdk-tools
	$(SDK_VENV)/mypy --strict --python-version 3.10 --cache-dir $(TARGET)/sdk/mypy \
		--exclude 'marcot/(inspect_ai|harbor|_evals|_compose)\.py' \
		sdk/python/marcot sdk/python/build_backend.py sdk/generate examples bench/sdk.py
	$(NODE_BIN)/tsc --project sdk/node
	$(NODE_BIN)/tsc --project sdk/node/test
	$(NODE_BIN)/eslint --config sdk/node/eslint.config.js .

sdk-packages: PROFILE = dev
sdk-packages:
	@$(MAKE) --no-print-directory dist PROFILE=$(PROFILE) DIST=$(SDK_DIST)
	rm -rf $(SDK_PYTHON)
	$(SDK_VENV)/pip install --quiet --no-index --target $(SDK_PYTHON) $(SDK_DIST)/*.whl

test-sdk: rust-examples sdk-packages ruff-tool
	$(GENERATE) --check
	$(NODE_BIN)/tsc --project sdk/node/test
	PYTHONPATH=$(SDK_PYTHON) $(SDK_VENV)/python -B -m pytest -q -p no:cacheprovider tests/clients/test_sdk_*.py

ifneq ($(if $(PARTS),$(filter sdk,$(PARTS)),all),)
bench: sdk-release
bench: export PYTHONPATH := $(SDK_PYTHON)
endif

sdk-release:
	@$(MAKE) --no-print-directory sdk-packages PROFILE=release
