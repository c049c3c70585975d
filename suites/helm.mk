# Real software under real controllers: a Helm chart, Jobs and a CronJob.

HELM_HOME := $(BERTH_TEST_CACHE)/helm

.PHONY: test-helm helm

test-helm: export PATH := $(PATH):$(HELM_HOME)/bin
test-helm: test-tools helm ## Install, upgrade and roll back a chart, and run Jobs
	$(TEST) --test e2e -- --ignored helm::

helm:
	@command -v helm >/dev/null || test -x $(HELM_HOME)/bin/helm || { \
		command -v micromamba >/dev/null || { \
			echo "make test-helm needs helm on the PATH, or micromamba to install it" >&2; exit 1; }; \
		$(AS_ROOT) micromamba create --yes --prefix $(HELM_HOME) --channel conda-forge kubernetes-helm; }
