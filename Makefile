# berth changes networks, mounts and cgroups, so whatever runs it goes through sudo.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)

# What the tests download or build once, and keep.
export BERTH_TEST_CACHE ?= /var/cache/berth-test
AS_ROOT := $(if $(SUDO),$(SUDO) --preserve-env env "PATH=$(PATH):/usr/sbin:/sbin")
TEST := BERTH_CACHE_DIR=$(BERTH_TEST_CACHE) $(CARGO) test --locked --workspace \
	$(if $(SUDO),--config 'target."cfg(all())".runner = "$(CURDIR)/scripts/as-root"')

.PHONY: build demo test test-tools lint bench

build: ## Build target/release/berth
	$(CARGO) build --locked --release -p berth

# Unoptimised, because that builds in a quarter of the time.
demo: ## Run examples/hello.yaml, and clean up
	$(CARGO) build --locked -p berth
	@$(SUDO) scripts/demo $(TARGET)/debug/berth

test: test-tools ## Install what the tests need, and run them
	$(TEST)

test-tools:
	$(AS_ROOT) scripts/install-test-tools
	$(AS_ROOT) scripts/build-test-images
	$(AS_ROOT) scripts/build-test-guest
	$(TEST) --no-run
	$(AS_ROOT) env BERTH_CACHE_DIR=$(BERTH_TEST_CACHE) $(TARGET)/debug/berth cluster download

lint: ## Check formatting, and run clippy, shellcheck, ruff and mypy
	scripts/lint

bench: build ## Time berth and the stock node in turn
	$(AS_ROOT) bench/run $(TARGET)/release/berth
	$(AS_ROOT) env BERTH_CACHE_DIR=$(BERTH_TEST_CACHE) bench/cluster $(TARGET)/release/berth
	$(AS_ROOT) env BERTH_CACHE_DIR=$(BERTH_TEST_CACHE) bench/tenants $(TARGET)/release/berth
	$(AS_ROOT) env BERTH_CACHE_DIR=$(BERTH_TEST_CACHE) bench/simulated $(TARGET)/release/berth
	bench/doctor $(TARGET)/release/berth
	$(AS_ROOT) env BERTH_CACHE_DIR=$(BERTH_TEST_CACHE) bench/faults $(TARGET)/release/berth

# The slower suites, one file each.
-include suites/*.mk
