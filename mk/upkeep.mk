# `supervise` and `upgrade`.

TEST_PACKAGES += systemd
