//! The keeper, the container launcher, cgroups and logs.

mod cgroup;
mod sys;

pub use cgroup::Cgroup;
