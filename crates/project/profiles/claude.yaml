# Claude Code. `claude setup-token` makes the token of a subscription.
image: node:22-bookworm
package: "@anthropic-ai/claude-code"
program: claude
credentials: [ANTHROPIC_API_KEY, CLAUDE_CODE_OAUTH_TOKEN]
hosts: [api.anthropic.com]
bedrock:
  credential: AWS_BEARER_TOKEN_BEDROCK
  hosts: ["bedrock-runtime.{region}.amazonaws.com", "bedrock.{region}.amazonaws.com"]
  env: {CLAUDE_CODE_USE_BEDROCK: "1", AWS_REGION: "{region}"}
options:
  memory: 4g
  idle_timeout: 30m
  env:
    # Without this it refuses to skip its prompts for root.
    IS_SANDBOX: 1
    CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: 1
# Answers the questions of a first start, one of which would try to log in.
before: |
  [ -e ~/.claude.json ] || printf '{"hasCompletedOnboarding": true, "bypassPermissionsModeAccepted": true,
    "projects": {"%s": {"hasTrustDialogAccepted": true}}, "customApiKeyResponses": {"approved": ["%s"]}}\n' \
    "$PWD" "$(printf %s "${ANTHROPIC_API_KEY-}" | tail -c 20)" > ~/.claude.json
start:
  prompt: [--dangerously-skip-permissions, --print, --]
  interactive: [--dangerously-skip-permissions]
resume:
  prompt: [--dangerously-skip-permissions, --continue, --print, --]
  interactive: [--dangerously-skip-permissions, --continue]
