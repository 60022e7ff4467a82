# `--on lambda`, against a stand-in. `make aarch64` builds the program for MicroVMs on ARM.

TEST_PACKAGES += iproute2 python3-venv
TOOLS += lambda-tools
SUITES += test-lambda

.PHONY: aarch64

lambda-tools:
	@scripts/venv lambda aws-bedrock-token-generator==1.1.0 botocore==1.45.8 pytest==9.2.0

test-lambda:
	scripts/offline $(MARCOT_FIXTURES)/venv/lambda/bin/python -B -m pytest -q -p no:cacheprovider $(PYTEST_FLAGS) \
		tests/clients/test_lambda.py

# It needs Rust's standard library for the target (`rustup target add aarch64-unknown-linux-gnu`), and root for the rest.
aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER := aarch64-linux-gnu-gcc
aarch64:
	@dpkg --print-foreign-architectures | grep -qx arm64 || { dpkg --add-architecture arm64 && apt-get update -qq; }
	@scripts/packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross libcap-ng-dev:arm64
	$(CARGO) build --locked --profile $(PROFILE) --target aarch64-unknown-linux-gnu --no-default-features --features s3 $(CARGO_FLAGS)
