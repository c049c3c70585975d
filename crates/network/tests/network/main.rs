//! Real packets between namespaces, each test on a sealed host of its own.

mod guards;
mod host;
mod lan;
mod nodes;
mod obstacles;
mod pods;
mod policy;
mod repair;
mod services;
mod tenants;
mod world;
