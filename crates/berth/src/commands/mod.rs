//! One module for each command: its arguments, and what it prints.

pub mod apply;
pub mod check;
pub mod cluster;
pub mod controller;
pub mod convert;
pub mod doctor;
pub mod exec;
pub mod get;
pub mod image;
pub mod ingress;
pub mod logs;
pub mod machine;
pub mod node;
pub mod probe;
pub mod run;
pub mod tenant;
pub mod virtual_node;
pub mod vm;
