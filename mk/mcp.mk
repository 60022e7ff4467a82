# The MCP server, with the official Python client.

TEST_PACKAGES += iproute2 python3-venv
TOOLS += mcp-tools
SUITES += test-mcp

mcp-tools:
	@scripts/venv mcp mcp==2.4.1 pytest==9.2.0

test-mcp:
	scripts/offline $(MARCOT_FIXTURES)/venv/mcp/bin/python -B -m pytest -q -p no:cacheprovider tests/clients/test_mcp.py
