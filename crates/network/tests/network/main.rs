//! Real packets between namespaces, each test on a sealed host of its own.

mod guards;
mod host;
mod lan;
mod pods;
mod policy;
mod services;
mod world;
