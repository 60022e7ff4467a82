# OpenAI's Codex.
image: node:22-bookworm
package: "@openai/codex"
program: codex
credentials: [OPENAI_API_KEY, CODEX_API_KEY]
hosts: [api.openai.com]
bedrock:
  credential: OPENAI_API_KEY
  hosts: ["bedrock-mantle.{region}.api.aws"]
  env: {CODEX_BASE_URL: "https://bedrock-mantle.{region}.api.aws/openai/v1", CODEX_MODEL: openai.gpt-5.5}
options:
  memory: 2g
  idle_timeout: 30m
# It takes its key from a login, which stores the placeholder and makes no request.
before: |
  mkdir -p ~/.codex
  [ -e ~/.codex/config.toml ] || printf '%s\n' 'check_for_update_on_startup = false' \
    "${CODEX_BASE_URL:+openai_base_url = '$CODEX_BASE_URL'}" "${CODEX_MODEL:+model = '$CODEX_MODEL'}" \
    '[analytics]' 'enabled = false' \
    "[projects.\"$PWD\"]" 'trust_level = "trusted"' > ~/.codex/config.toml
  printf %s "${OPENAI_API_KEY-$CODEX_API_KEY}" | codex login --with-api-key > /dev/null 2>&1
start:
  prompt: [exec, --dangerously-bypass-approvals-and-sandbox, --skip-git-repo-check, --]
  interactive: [--dangerously-bypass-approvals-and-sandbox]
resume:
  prompt: [exec, --dangerously-bypass-approvals-and-sandbox, --skip-git-repo-check, resume, --last, --]
  interactive: [resume, --last, --dangerously-bypass-approvals-and-sandbox]
