# The behaviour cases of crates/berth/tests/cases, with a line for each. BERTH_CASES picks some.
.PHONY: test-cases test-stock test-doctor

# Sealed from outside, because a test that seals itself shows its output only when it fails.
test-cases: test-tools ## Run the behaviour cases on berth
	BERTH_SEALED_TEST=cases $(CARGO) test --locked --workspace --test e2e \
		--config 'target."cfg(all())".runner = "$(if $(SUDO),$(CURDIR)/scripts/as-root) $(CURDIR)/crates/rig/seal"' \
		-- cases::on_berth --exact --nocapture

test-stock: test-tools ## Run the same cases on the stock node
	$(AS_ROOT) bench/reference-node install
	$(TEST) --test e2e -- cases::on_the_stock_node --exact --ignored --nocapture

test-doctor: test-tools ## Break the stock node in many ways, and ask the doctor each time
	$(AS_ROOT) bench/reference-node install
	$(TEST) --test e2e -- doctor::stock --ignored
