//! Prometheus' text format.

use std::fmt::{Display, Write};

use axum::http::header;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;

use crate::counters::Histogram;

#[derive(Default)]
pub struct Page {
    text: String,
    /// The family that samples now belong to.
    family: String,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Counter,
    Gauge,
    Histogram,
}

/// Labels as they are written, braces included.
#[derive(Clone, Default)]
pub struct Labels(String);

impl Labels {
    /// The values are Kubernetes names and words of ours, which need no escaping.
    pub fn new(pairs: &[(&str, &str)]) -> Self {
        let pairs: Vec<_> = pairs.iter().map(|(name, value)| format!("{name}={value:?}")).collect();
        Self(format!("{{{}}}", pairs.join(",")))
    }
}

impl Page {
    pub fn family(&mut self, name: &str, kind: Kind, help: &str) {
        let kind = format!("{kind:?}").to_lowercase();
        _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        self.family = name.into();
    }

    pub fn sample(&mut self, labels: &Labels, value: impl Display) {
        _ = writeln!(self.text, "{}{} {value}", self.family, labels.0);
    }

    pub fn sample_at(&mut self, labels: &Labels, value: impl Display, time: Timestamp) {
        self.sample(labels, format_args!("{value} {}", time.as_millisecond()));
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, Kind::Gauge, help);
        self.sample(&Labels::default(), value);
    }

    pub fn counter(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, Kind::Counter, help);
        self.sample(&Labels::default(), value);
    }

    pub fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        let Histogram { within, count, sum } = histogram;
        self.family(name, Kind::Histogram, help);
        for (bound, within) in Histogram::BOUNDS.iter().zip(within) {
            _ = writeln!(self.text, "{name}_bucket{{le=\"{bound}\"}} {within}");
        }
        _ = writeln!(self.text, "{name}_bucket{{le=\"+Inf\"}} {count}");
        _ = writeln!(self.text, "{name}_sum {}\n{name}_count {count}", sum.as_secs_f64());
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        let kind = "text/plain; version=0.0.4; charset=utf-8";
        ([(header::CONTENT_TYPE, kind)], self.text).into_response()
    }
}
