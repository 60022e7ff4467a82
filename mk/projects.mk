# `marcot agent`, with the real Claude Code and Codex.

TEST_PACKAGES += iproute2 python3
TOOLS += agent-tools
LONG_SUITES += test-agents-vm

CLAUDE := 2.1.358
CODEX := 0.177.3
NPM_ARCH := $(subst x86_64,x64,$(subst aarch64,arm64,$(shell uname -m)))

agent-tools:
	@scripts/agent-fixtures @anthropic-ai/claude-code@$(CLAUDE) @anthropic-ai/claude-code-linux-$(NPM_ARCH)@$(CLAUDE) \
		@openai/codex@$(CODEX) @openai/codex@$(CODEX)-linux-$(NPM_ARCH)

test-agents-vm:
	$(CARGO) test --workspace --locked --test behaviour -- --ignored vm::agents::
