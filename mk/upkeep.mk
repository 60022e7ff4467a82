# `supervise` and `upgrade`.

TEST_PACKAGES += minisign systemd

.PHONY: next-build

# The tests of `upgrade` switch to a second build. With --examples it has the features of `cargo test --workspace`.
next-build:
	MARCOT_BUILD_VERSION=999.0.0 $(CARGO) build --workspace --bins --examples --locked
	strip -o $(MARCOT_FIXTURES)/marcot-next $(MARCOT_DEBUG)

test-rust: next-build
