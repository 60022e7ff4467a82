# The sandbox for Inspect AI and the environment for Harbor, which needs Python 3.12. Their tests have no route out.

TEST_PACKAGES += iproute2
TOOLS += harness-tools
LINTS += lint-harness
SUITES += test-harness

HARNESS := $(MARCOT_FIXTURES)/venv/harness/bin

harness-tools:
	@scripts/conda python312 python=3.12 pip
	@PATH=$(MARCOT_FIXTURES)/conda/python312/bin:$$PATH \
		scripts/venv harness harbor==0.26.0 inspect-ai==0.3.298 mypy==2.5.0 pytest==9.2.0

lint-harness: harness-tools
	$(HARNESS)/mypy --strict --cache-dir $(TARGET)/harness/mypy --follow-untyped-imports \
		$(addprefix sdk/python/marcot/,inspect_ai.py harbor.py)

test-harness: sdk-packages
	PYTHONPATH=$(SDK_PYTHON) scripts/offline $(HARNESS)/python -B -m pytest -q -p no:cacheprovider \
		tests/clients/test_inspect.py tests/clients/test_harbor.py
