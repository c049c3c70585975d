.PHONY: test-tenants

test-tenants: export PATH := $(PATH):$(BERTH_TEST_CACHE)/helm/bin
test-tenants: test-tools helm ## Ten cold starts of two tenants by two pools; Helm, an Ingress and a VM in a tenant
	$(TEST) --test e2e -- --ignored tenants::cold_starts::a_tenant
	for run in 1 2 3 4 5 6 7 8 9 10; do \
		$(TEST) --test e2e -- --ignored tenants::cold_starts::no_pod || exit; \
	done
