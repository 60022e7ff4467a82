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
