//! Reads Kubernetes manifests as the API server would.
