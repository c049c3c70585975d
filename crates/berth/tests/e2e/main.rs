//! End-to-end tests: the real binary and the real kubectl, each test on a sealed host of its own.

mod cases;
mod cluster_lifecycle;
mod clusters;
mod dns;
mod doctor;
mod download;
mod fabric;
mod footprint;
mod helm;
mod host;
mod ingress;
mod isolation;
mod join;
mod kube;
mod kubectl;
mod policy;
mod postgres;
mod recovery;
mod registries;
mod resources;
mod run;
mod runtime;
mod security;
mod services;
mod storage;
mod streams;
