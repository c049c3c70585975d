//! The API's types as data: which fields each has, and what each field holds.
//!
//! Strict checking, defaults and validation all walk a JSON value beside its [`Shape`].

mod conform;
mod probe;

use std::sync::LazyLock;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::NetworkPolicy;

pub(crate) use conform::conform;

use crate::Kind;

#[derive(Debug, Default)]
pub(crate) enum Shape {
    /// A type of the API, by its upstream name: `Container`, `PodSpec`.
    Struct(&'static str, Vec<(&'static str, Shape)>),
    List(Box<Shape>),
    Map(Box<Shape>),
    String,
    Bool,
    Int32,
    Int64,
    IntOrString,
    Quantity,
    Base64,
    Time,
    #[default]
    Any,
}

impl Shape {
    pub fn of(kind: Kind) -> &'static Self {
        static POD: LazyLock<Shape> = LazyLock::new(probe::shape::<Pod>);
        static DEPLOYMENT: LazyLock<Shape> = LazyLock::new(probe::shape::<Deployment>);
        static CONFIG_MAP: LazyLock<Shape> = LazyLock::new(probe::shape::<ConfigMap>);
        static SECRET: LazyLock<Shape> = LazyLock::new(probe::shape::<Secret>);
        static SERVICE: LazyLock<Shape> = LazyLock::new(probe::shape::<Service>);
        static SLICE: LazyLock<Shape> = LazyLock::new(probe::shape::<EndpointSlice>);
        static POLICY: LazyLock<Shape> = LazyLock::new(probe::shape::<NetworkPolicy>);
        static NAMESPACE: LazyLock<Shape> = LazyLock::new(probe::shape::<Namespace>);
        match kind {
            Kind::Pod => &POD,
            Kind::Deployment => &DEPLOYMENT,
            Kind::ConfigMap => &CONFIG_MAP,
            Kind::Secret => &SECRET,
            Kind::Service => &SERVICE,
            Kind::EndpointSlice => &SLICE,
            Kind::NetworkPolicy => &POLICY,
            Kind::Namespace => &NAMESPACE,
        }
    }

    /// The fields of a struct. Anything else has none.
    pub fn fields(&self) -> &[(&'static str, Self)] {
        match self {
            Self::Struct(_, fields) => fields,
            _ => &[],
        }
    }

    pub fn field(&self, name: &str) -> Option<&Self> {
        self.fields().iter().find(|(known, _)| *known == name).map(|(_, shape)| shape)
    }

    /// What a list or a map holds. Anything else stands for itself.
    pub fn element(&self) -> &Self {
        match self {
            Self::List(element) | Self::Map(element) => element,
            _ => self,
        }
    }
}
