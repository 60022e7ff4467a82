TEST_PACKAGES += nginx-light
TOOLS += tools-secrets

tools-secrets:
	@scripts/conda vault vault=2.0.1
