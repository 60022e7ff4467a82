TOOLS += tools-secrets

# Vault is a source, and also the client written in Go. Python 3.13 is the first to check certificates strictly.
tools-secrets:
	@scripts/conda vault vault=2.0.1
	@scripts/conda secrets nodejs=22 python=3.13 pip requests
