//! Registries, archives and the layer store.
