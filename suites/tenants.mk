.PHONY: test-tenants

test-tenants: export PATH := $(PATH):$(BERTH_TEST_CACHE)/helm/bin
test-tenants: test-tools helm ## Tenants' restarts and deletion; Helm, an Ingress and a VM in one; ten cold starts
	$(TEST) --test e2e -- --ignored tenants::tenants_outlast tenants::flood tenants::cold_starts::a_tenant
	for run in 1 2 3 4 5 6 7 8 9 10; do \
		$(TEST) --test e2e -- --ignored tenants::cold_starts::no_pod || exit; \
	done
