//! Certificates, upstream control planes and local clusters.
