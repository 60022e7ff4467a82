# `kernel build`. CI tries it on a made-up source; `make test-kernel-build` compiles Linux, and runs guests on it.

KERNEL_PACKAGES := bc bison flex libelf-dev
TEST_PACKAGES += $(KERNEL_PACKAGES) runc
BENCH_PACKAGES += $(KERNEL_PACKAGES)
LONG_SUITES += test-kernel-build

BUILT_KERNEL := $(MARCOT_FIXTURES)/built-vmlinux
# Which tests run on it, besides that of containers.
KERNEL_TESTS ?= vm::

$(BUILT_KERNEL): crates/kernel/src/guest.config
	rm -rf $@.home
	MARCOT_HOME=$@.home $(CARGO) run --locked --quiet -- kernel build
	cp $@.home/kernels/current/vmlinux $@ && rm -rf $@.home

test-kernel-build: export MARCOT_TEST_KERNEL := $(BUILT_KERNEL)
test-kernel-build: tools $(BUILT_KERNEL)
	$(CARGO) test --workspace --locked --test behaviour -- --ignored kernels::long_
	$(CARGO) test --workspace --locked --test behaviour -- $(KERNEL_TESTS)

ifneq ($(if $(PARTS),$(filter kernel,$(PARTS)),all),)
bench: $(BUILT_KERNEL)
endif
