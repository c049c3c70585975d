//! The bounds on input. Each is far above real use, and keeps a wrong file from using up the machine.

/// Bytes in one file or in standard input, and bytes of text in it once aliases are expanded.
pub const INPUT_BYTES: usize = 32 << 20;

/// Scalars, lists and mappings in one file, once aliases are expanded.
pub const VALUES: usize = 1_000_000;

/// Lists and mappings inside one another.
pub const DEPTH: usize = 100;

/// Pods of one Deployment.
pub const REPLICAS: i32 = 1000;

/// Bytes in the values of one ConfigMap or Secret. This is the API server's limit.
pub const DATA_BYTES: usize = 1 << 20;

/// Errors reported at once.
pub const ERRORS: usize = 50;

/// The ports that a Service may have on the node.
pub const NODE_PORTS: std::ops::RangeInclusive<u16> = 30000..=32767;
