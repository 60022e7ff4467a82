# `serve`, and the linter for all Python in the repository.

TEST_PACKAGES += chromium curl iproute2 python3-venv
TOOLS += ruff-tool server-tools
LINTS += lint-python
SUITES += test-http test-fuzz
LONG_SUITES += test-fuzz-long

RUFF := $(MARCOT_FIXTURES)/venv/ruff/bin/ruff
SERVER_PYTEST := $(MARCOT_FIXTURES)/venv/server/bin/python -B -m pytest -p no:cacheprovider -q

ruff-tool:
	@scripts/venv ruff ruff==0.17.8

server-tools:
	@scripts/venv server --requirement tests/clients/server.txt

lint-python: ruff-tool
	$(RUFF) check --no-cache .
	$(RUFF) format --no-cache --check .

test-http: server-tools
	$(SERVER_PYTEST) tests/clients/test_http.py tests/clients/test_page.py

test-fuzz-long: export MARCOT_EXAMPLES := 100
test-fuzz test-fuzz-long: server-tools
	unshare --net sh -ec 'ip link set lo up; $(SERVER_PYTEST) tests/clients/test_fuzz.py'

# Writes docs/openapi.json anew, and the Go client from it.
.PHONY: openapi
openapi: go-tool rust-examples
	$(MARCOT_DEBUG) serve --openapi >docs/openapi.json.new
	mv docs/openapi.json.new docs/openapi.json
	$(GO) -C sdk/go generate
