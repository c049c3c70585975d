//! A container's variables, and the `$(VAR)` references to them.

use std::collections::BTreeMap;

use berth_fault::{Code, Fault};
use k8s_openapi::api::core::v1::{EnvVarSource, Service};

use super::downward::{self, Facts};
use crate::pod::{Inputs, Member, PodContext};
use crate::source::DataKind;
use crate::view::Name;

/// The kernel takes no longer string, so expansion stops here instead of filling memory.
const LONGEST_VALUE: usize = 128 << 10;

/// Nor does it take more than this of variables and arguments together.
const MOST_BYTES: usize = 6 << 20;

/// The variables that the pod gives a container. The image's own cannot be referred to.
#[derive(Clone, Default)]
pub struct Environment(pub BTreeMap<String, String>);

impl Environment {
    pub fn of_services<'a>(services: impl Iterator<Item = &'a Service>) -> Self {
        Self(services.filter_map(service_links).flatten().collect())
    }

    /// Replaces each `$(NAME)` that is defined, and `$$` with `$`. All else stays as it is.
    pub fn expand(&self, text: &str) -> String {
        let (mut expanded, mut rest) = (String::new(), text);
        while let Some((before, after)) =
            rest.split_once('$').filter(|_| expanded.len() <= LONGEST_VALUE)
        {
            expanded += before;
            rest = match after.strip_prefix('(').and_then(|inner| inner.split_once(')')) {
                Some((name, after)) => {
                    expanded += &self.0.get(name).cloned().unwrap_or_else(|| format!("$({name})"));
                    after
                }
                None => {
                    expanded.push('$');
                    after.strip_prefix('$').unwrap_or(after)
                }
            };
        }
        expanded + rest
    }

    /// Past what the kernel would take, words stay as they are.
    pub fn expand_all(&self, words: &[String]) -> Vec<String> {
        let mut bytes = 0;
        let expand = |word: &String| {
            let word = if bytes > MOST_BYTES { word.clone() } else { self.expand(word) };
            bytes += word.len();
            word
        };
        words.iter().map(expand).collect()
    }
}

pub async fn resolve(pod: &PodContext, member: &Member) -> Result<Environment, Fault> {
    let services = &pod.tenant.source.view().services;
    let api = services.get(&Name::new("default", "kubernetes"));
    let neighbours = match pod.desired.spec().enable_service_links {
        Some(false) => Vec::new(),
        _ => services.in_namespace(&pod.key.namespace),
    };
    let links = Environment::of_services(api.iter().chain(&neighbours).map(|service| &**service));
    complete(links, &Facts::of(pod), &pod.inputs, member).await
}

/// Later sources override earlier ones: what `environment` has, then `envFrom`, then `env`.
pub async fn complete(
    mut environment: Environment,
    pod: &Facts<'_>,
    inputs: &Inputs,
    member: &Member,
) -> Result<Environment, Fault> {
    let mut bytes = 0;
    let mut set = |environment: &mut Environment, name: String, value: String| {
        bytes += name.len() + value.len();
        environment.0.insert(name, value);
        (bytes <= MOST_BYTES).then_some(()).ok_or_else(|| {
            let summary = format!("its variables have more than {} MiB", MOST_BYTES >> 20);
            Fault::new(Code::LaunchFailed, summary).fix("mount large values as files")
        })
    };
    for source in member.spec.env_from.iter().flatten() {
        let (kind, name, optional) = match (&source.config_map_ref, &source.secret_ref) {
            (Some(map), _) => (DataKind::ConfigMap, &map.name, map.optional),
            (_, Some(secret)) => (DataKind::Secret, &secret.name, secret.optional),
            _ => continue,
        };
        let prefix = source.prefix.as_deref().unwrap_or_default();
        for (key, value) in
            inputs.get(kind, name, optional).await?.iter().flat_map(|data| &data.values)
        {
            set(&mut environment, format!("{prefix}{key}"), String::from_utf8_lossy(value).into())?;
        }
    }
    for variable in member.spec.env.iter().flatten() {
        let value = match &variable.value_from {
            Some(source) => value_from(pod, inputs, member, source).await?,
            None => Some(environment.expand(variable.value.as_deref().unwrap_or_default())),
        };
        if let Some(value) = value {
            set(&mut environment, variable.name.clone(), value)?;
        }
    }
    Ok(environment)
}

/// `None` for an optional value that is missing.
async fn value_from(
    pod: &Facts<'_>,
    inputs: &Inputs,
    member: &Member,
    source: &EnvVarSource,
) -> Result<Option<String>, Fault> {
    let (kind, name, key, optional) = match source {
        EnvVarSource { field_ref: Some(field), .. } => {
            return downward::field(pod, &field.field_path).map(Some);
        }
        EnvVarSource { resource_field_ref: Some(field), .. } => {
            return downward::resource(pod, field, member.name()).map(Some);
        }
        EnvVarSource { config_map_key_ref: Some(map), .. } => {
            (DataKind::ConfigMap, &map.name, &map.key, map.optional)
        }
        EnvVarSource { secret_key_ref: Some(secret), .. } => {
            (DataKind::Secret, &secret.name, &secret.key, secret.optional)
        }
        _ => return Ok(None),
    };
    let Some(data) = inputs.get(kind, name, optional).await? else { return Ok(None) };
    match data.values.get(key) {
        None if optional != Some(true) => Err(inputs.missing_key(kind, name, key, &data)),
        value => Ok(value.map(|value| String::from_utf8_lossy(value).into_owned())),
    }
}

/// The variables by which a Service can be found without DNS, with those of Docker's links.
fn service_links(service: &Service) -> Option<Vec<(String, String)>> {
    let spec = service.spec.as_ref()?;
    let address =
        spec.cluster_ip.as_ref().filter(|address| !matches!(address.as_str(), "" | "None"))?;
    let shout = |name: &str| name.to_uppercase().replace('-', "_");
    let (name, ports) = (shout(service.metadata.name.as_ref()?), spec.ports.as_ref()?);
    let host = if address.contains(':') { format!("[{address}]") } else { address.clone() };
    let mut links = vec![(format!("{name}_SERVICE_HOST"), address.clone())];
    for (index, port) in ports.iter().enumerate() {
        let (number, protocol) = (port.port.to_string(), port.protocol.as_deref().unwrap_or("TCP"));
        let url = format!("{}://{host}:{number}", protocol.to_lowercase());
        if index == 0 {
            links.extend([
                (format!("{name}_SERVICE_PORT"), number.clone()),
                (format!("{name}_PORT"), url.clone()),
            ]);
        }
        if let Some(label) = port.name.as_deref().filter(|label| !label.is_empty()) {
            links.push((format!("{name}_SERVICE_PORT_{}", shout(label)), number.clone()));
        }
        let link = format!("{name}_PORT_{number}_{protocol}");
        let parts = [
            ("", url),
            ("_PROTO", protocol.to_lowercase()),
            ("_PORT", number),
            ("_ADDR", address.clone()),
        ];
        links.extend(parts.map(|(suffix, value)| (format!("{link}{suffix}"), value)));
    }
    Some(links)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expands_as_kubernetes_does() {
        let environment =
            Environment([("A", "1"), ("REF", "$(A)")].map(|(k, v)| (k.into(), v.into())).into());
        let cases = [
            ("$(A)-$(A)", "1-1"),
            ("$(MISSING)", "$(MISSING)"),
            ("$$(A)", "$(A)"),
            ("$$$(A)", "$1"),
            ("$(REF)", "$(A)"),
            ("$A ${A} $", "$A ${A} $"),
            ("$(A", "$(A"),
            ("$(A$(A))", "$(A$(A))"),
            ("$() é$é", "$() é$é"),
        ];
        for (text, expected) in cases {
            assert_eq!(environment.expand(text), expected, "{text}");
        }
    }
}
