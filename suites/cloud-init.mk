.PHONY: test-cloud-init

test-cloud-init: test-tools ## Boot Debian with real cloud-init as VM pods, from a disk that is built first
	$(AS_ROOT) scripts/build-test-guest debian
	$(TEST) --test e2e -- --ignored vms::debian::
