# Run it:          marcot run -f marcot.yaml -- "Write a haiku to haiku.txt, and count its letters"
# Keep its work:   add --name NAME, and then see `marcot log NAME`, `marcot diff NAME` and `marcot undo NAME`
# On a repository: add --repo PATH --name NAME, and then `marcot apply NAME`
image: python:3.13-slim
entrypoint: [python3, -B, /agent/agent.py]
workdir: /workspace
copy:
  - agent.py:/agent/
  - chat.py:/agent/
