# Release builds, as in `make release PROFILE=dev CPUS=x86_64`. docs/release.md has the rest.

PROFILE ?= release
CPUS ?= x86_64 aarch64
DIST := $(TARGET)/dist

.PHONY: release

release: ## Build static binaries and a .deb for each CPU, with checksums, in target/dist
	$(AS_ROOT) scripts/install-test-tools binutils iproute2 $(shell packaging/build-static --needs $(CPUS))
	SUDO='$(AS_ROOT)' scripts/release $(DIST) $(PROFILE) $(CPUS)
