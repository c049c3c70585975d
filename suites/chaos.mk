# Long runs under faults and churn, as in `make test-chaos SEED=7 ROUNDS=100`. docs/recovery.md has the rest.

SEED ?= 1
ROUNDS ?= 1000
FROM ?= main

.PHONY: test-chaos test-endurance test-upgrade

# Sealed from outside, so that each round shows as it happens.
LONG_TEST = SEAL_LIFETIME=14400 BERTH_SEALED_TEST=long $(CARGO) test --locked --workspace --test e2e \
	--config 'target."cfg(all())".runner = "$(if $(SUDO),$(CURDIR)/scripts/as-root) $(CURDIR)/crates/rig/seal"' \
	-- --ignored --nocapture

test-chaos: test-tools ## Strike a cluster with seeded faults, round after round
	BERTH_CHAOS_SEED=$(SEED) BERTH_CHAOS_ROUNDS=$(ROUNDS) $(LONG_TEST) chaos::random

test-endurance: test-tools ## Run 10,000 pods, and check that memory and descriptors stay flat
	$(LONG_TEST) endurance::

test-upgrade: test-tools ## Upgrade under running pods, from a build of the commit FROM
	rm -rf $(TARGET)/earlier && mkdir $(TARGET)/earlier
	git archive $(FROM) | tar -xm -C $(TARGET)/earlier
	cd $(TARGET)/earlier && $(CARGO) build --locked -p berth --target-dir ../earlier-build
	BERTH_EARLIER=$(abspath $(TARGET))/earlier-build/debug/berth $(TEST) --test e2e -- releases::an_upgrade
