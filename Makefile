# `make demo` shows marcot at work, `make test` is what CI runs, and `make bench` measures it beside its peers.
# Each installs the Debian or Ubuntu packages that it lacks.

CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
export MARCOT_FIXTURES ?= $(abspath $(TARGET))/fixtures

RUN_PACKAGES := build-essential busybox-static ca-certificates e2fsprogs qemu-system-x86 uidmap
TEST_PACKAGES := $(RUN_PACKAGES) apache2-utils attr debian-archive-keyring debootstrap docker-registry \
	erofs-utils git libcap2-bin mount openssl podman skopeo umoci util-linux xz-utils zstd
BENCH_PACKAGES := $(RUN_PACKAGES) bubblewrap debian-archive-keyring debootstrap podman runc umoci

.PHONY: build demo test lint bench

build:
	$(CARGO) build --release --locked

demo:
	@scripts/packages $(RUN_PACKAGES)
	@$(MAKE) --no-print-directory build
	@scripts/demo $(TARGET)/release/marcot

test:
	@scripts/packages $(TEST_PACKAGES)
	@scripts/fixtures $(MARCOT_FIXTURES)
	@$(MAKE) --no-print-directory lint
	$(CARGO) test --workspace --locked --no-fail-fast

lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets --locked -- --deny warnings

# PARTS picks some of: start import streams history space machine
bench:
	@scripts/packages $(BENCH_PACKAGES)
	@scripts/fixtures $(MARCOT_FIXTURES)
	$(CARGO) build --release --locked --bins --examples
	$(TARGET)/release/examples/bench $(PARTS)
