# The E2B packages against `serve`, with no route to E2B's own service.

TEST_PACKAGES += iproute2 python3-venv
TOOLS += e2b-tools
SUITES += test-e2b
LONG_SUITES += test-e2b-long

E2B_PYTEST = scripts/offline $(MARCOT_FIXTURES)/venv/$(1)/bin/python -B -m pytest -q -p no:cacheprovider
E2B_NODE := $(MARCOT_FIXTURES)/e2b-node

e2b-tools:
	@scripts/venv e2b e2b==2.68.0 e2b-code-interpreter==2.11.15 pytest==9.2.0
	@scripts/venv e2b-2.31 e2b==2.31.0 pytest==9.2.0
	@scripts/interpreter-base
	@npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(E2B_NODE) \
		e2b@2.52.0 @e2b/code-interpreter@2.8.0

# On `vm`, CI runs only the tests of what differs there.
E2B_QUICK := namespace or (not interpreter and (pause or outlives or forks or reached))

test-e2b:
	$(call E2B_PYTEST,e2b) tests/clients/test_e2b*.py -k '$(E2B_QUICK)'
	$(call E2B_PYTEST,e2b-2.31) tests/clients/test_e2b.py -k namespace

test-e2b-long:
	$(call E2B_PYTEST,e2b) tests/clients/test_e2b*.py -k 'not ($(E2B_QUICK))'
	$(call E2B_PYTEST,e2b-2.31) tests/clients/test_e2b.py -k 'not namespace'
