//! Addresses, links and firewall rules for pods.
