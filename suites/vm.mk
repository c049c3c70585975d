.PHONY: test-vm

test-vm: build ## Check berth on cgroup v2 with systemd, in an emulated guest
	$(AS_ROOT) scripts/install-test-tools debian-archive-keyring debootstrap e2fsprogs iproute2 \
		qemu-system-x86
	$(AS_ROOT) suites/vm/build-guest
	$(AS_ROOT) crates/rig/seal suites/vm/boot $(TARGET)/release/berth
