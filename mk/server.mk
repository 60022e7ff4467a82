# `serve`, and the linter for all Python in the repository.

TEST_PACKAGES += python3-venv
TOOLS += ruff-tool
LINTS += lint-python

RUFF := $(MARCOT_FIXTURES)/venv/ruff/bin/ruff

ruff-tool:
	@scripts/venv ruff ruff==0.17.8

lint-python: ruff-tool
	$(RUFF) check --no-cache .
	$(RUFF) format --no-cache --check .
