TEST_PACKAGES += buildah
