.PHONY: test-postgres

test-postgres: test-tools ## Run PostgreSQL as a StatefulSet, in an image that is built first
	$(AS_ROOT) scripts/build-test-images postgres
	$(TEST) --test e2e -- --ignored postgres::
