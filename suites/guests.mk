# The release in emulated machines, as in `make test-guests PROFILE=dev`. docs/release.md has the rest.

.PHONY: test-guests test-guest-aarch64 test-guest-x86_64

test-guests: test-guest-aarch64 test-guest-x86_64 ## Try the .deb files on aarch64, and on x86_64 with systemd

test-guest-aarch64: release
	$(AS_ROOT) scripts/install-test-tools busybox-static curl debian-archive-keyring debootstrap \
		docker-registry e2fsprogs jq qemu-system-arm skopeo umoci
	$(AS_ROOT) suites/guests/aarch64/build
	$(AS_ROOT) env SEAL_LIFETIME=1200 crates/rig/seal suites/guests/aarch64/run $(DIST)

# cargo hands the tests' executable to its runner, with the arguments after it.
test-guest-x86_64: release test-tools
	$(AS_ROOT) scripts/install-test-tools kmod
	$(AS_ROOT) suites/vm/build-guest
	$(AS_ROOT) suites/guests/x86_64/build
	SEAL_LIFETIME=7200 $(CARGO) test --locked --workspace --test e2e --config \
		'target."cfg(all())".runner = "$(if $(SUDO),$(CURDIR)/scripts/as-root) $(CURDIR)/crates/rig/seal $(CURDIR)/suites/guests/x86_64/run $(abspath $(DIST))"' \
		-- $(STAGES)
