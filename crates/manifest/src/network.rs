//! The annotations by which a pod chooses its place in a VPC.

pub const VPC: &str = "mizar.com/vpc";
pub const SUBNET: &str = "mizar.com/subnet";
pub const ADDRESS: &str = "berth/address";
