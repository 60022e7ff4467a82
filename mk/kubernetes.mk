# `--on kubernetes`. `make image` builds the image of its Pods, and `make test-kubernetes` tries all on a real cluster.

LONG_SUITES += test-kubernetes

IMAGE ?= marcot
BUILDER ?= docker
POD_IMAGE := $(MARCOT_FIXTURES)/pod-image.tar
PODMAN := podman --root $(MARCOT_FIXTURES)/podman --runroot $(MARCOT_FIXTURES)/podman/run --cgroup-manager cgroupfs
CLUSTER_PYTHON := scripts/cluster $(POD_IMAGE) $(MARCOT_FIXTURES)/venv/kubernetes/bin/python -B

.PHONY: image kubernetes-tools

image: build
	scripts/image $(TARGET)/release/marcot $(BUILDER) build --tag $(IMAGE)

kubernetes-tools: s3-server $(MARCOT_FIXTURES)/containerd
	@scripts/packages busybox-static curl iproute2 openssl podman python3-venv
	@scripts/conda kubernetes kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd
	@scripts/venv kubernetes pytest==9.2.0

# Unpacked and not installed, which would start a service or displace Docker's.
$(MARCOT_FIXTURES)/containerd:
	rm -rf $@.new && mkdir -p $@.new
	cd $@.new && apt-get download -qq containerd containernetworking-plugins runc && \
		for package in *.deb; do dpkg-deb --extract $$package . && rm $$package; done
	mv $@.new $@

# The real recipe, on the tests' Debian root.
$(POD_IMAGE): $(or $(MARCOT_BIN),$(MARCOT_DEBUG)) $(wildcard deploy/image/*) | kubernetes-tools
	$(PODMAN) image exists base || $(PODMAN) import --quiet $(MARCOT_FIXTURES)/debian.tar base
	scripts/image $< $(PODMAN) build --quiet --layers --isolation chroot --build-arg BASE=base --tag marcot:test
	rm -f $@ && $(PODMAN) save --quiet --output $@ marcot:test
	$(PODMAN) image prune --force >/dev/null

test-kubernetes: $(POD_IMAGE)
	$(CLUSTER_PYTHON) -m pytest -p no:cacheprovider -q $(PYTEST_FLAGS) tests/clients/test_kubernetes.py

# The costs in docs/scaling.md.
.PHONY: bench-kubernetes
bench-kubernetes: export MARCOT_BIN ?= $(abspath $(TARGET))/release/marcot
bench-kubernetes:
	$(MAKE) $(POD_IMAGE)
	PYTHONPATH=tests/clients $(CLUSTER_PYTHON) bench/kubernetes.py
