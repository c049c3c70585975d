.PHONY: test-zun

test-zun: test-tools ## Run a virtual node on real Keystone and Zun's real API service
	$(AS_ROOT) scripts/install-test-tools python3-venv
	$(AS_ROOT) scripts/install-zun
	$(TEST) --test e2e -- --ignored virtual_nodes::zun
