# Clusters of several machines: failover, snapshots, renewal, tenants, kubeadm, images and archives.

KUBEADM_HOME := $(BERTH_TEST_CACHE)/kubeadm

.PHONY: test-machines kubeadm

test-machines: export PATH := $(PATH):$(KUBEADM_HOME)/bin
test-machines: test-tools kubeadm ## Kill servers, restore snapshots, let certificates expire, and join kubeadm
	$(AS_ROOT) scripts/install-test-tools faketime
	$(TEST) --test e2e -- --ignored machines:: --test-threads=1

kubeadm:
	@command -v kubeadm >/dev/null || test -x $(KUBEADM_HOME)/bin/kubeadm || { \
		command -v micromamba >/dev/null || { \
			echo "make test-machines needs kubeadm on the PATH, or micromamba to install it" >&2; exit 1; }; \
		$(AS_ROOT) micromamba create --yes --prefix $(KUBEADM_HOME) --channel conda-forge \
			--no-deps kubernetes-node=1.34.3; }
