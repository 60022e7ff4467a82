TEST_PACKAGES += openssh-client rsync
