//! Where the cloud is and who we are there: from `clouds.yaml`, or from `OS_*` variables.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use berth_manifest::{Document, FieldPath, did_you_mean, quoted, read_settings};
use reqwest::Url;
use serde_json::{Value, json};

#[cfg(test)]
mod tests;

/// No `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub struct Settings {
    /// Keystone's `/v3`.
    pub(super) keystone: Url,
    /// The body of a request for a token.
    pub(super) login: Value,
    /// For messages: where these settings are from.
    pub(super) origin: String,
    pub(super) region: Option<String>,
    pub(super) interface: String,
    pub(super) zun: Option<Url>,
    pub(super) authority: Option<PathBuf>,
    /// A client certificate and its key.
    pub(super) identity: Vec<PathBuf>,
    pub(super) is_insecure: bool,
}

impl Settings {
    /// The entry `cloud` of `clouds.yaml` or, with none named, the `OS_*` among `variables`.
    pub fn find(
        cloud: Option<&str>,
        variables: &BTreeMap<String, String>,
        home: &Path,
    ) -> Result<Self, String> {
        let Some(cloud) = cloud else { return Source::Variables(variables).settings() };
        let folders = [".".into(), home.join(".config/openstack"), "/etc/openstack".into()];
        let find = |variable: &str, stem: &str| {
            let files = folders.iter().flat_map(|folder: &PathBuf| {
                ["yaml", "yml", "json"].map(|extension| folder.join(format!("{stem}.{extension}")))
            });
            let named = variables.get(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
            named.or_else(|| files.into_iter().find(|file| file.exists()))
        };
        let clouds = find("OS_CLIENT_CONFIG_FILE", "clouds").ok_or_else(|| {
            let folders = folders.each_ref().map(|folder| folder.display().to_string()).join(", ");
            format!("there is no clouds.yaml in {folders}: set OS_CLIENT_CONFIG_FILE")
        })?;
        let mut files = Vec::new();
        for file in find("OS_CLIENT_SECURE_FILE", "secure").iter().chain([&clouds]) {
            files.extend(read_settings(file).map_err(|error| error.to_string())?);
        }
        let entries = files.iter().filter_map(|file| file.value["clouds"].as_object());
        let names: Vec<_> =
            entries.flat_map(|entries| entries.keys()).map(String::as_str).collect();
        if !names.contains(&cloud) {
            let hint = did_you_mean(cloud, names.iter().copied());
            let (file, cloud, names) = (clouds.display(), quoted(cloud), names.join(" "));
            return Err(format!("{file} has no cloud {cloud} among [{names}]{hint}"));
        }
        Source::Files { files, cloud, clouds }.settings()
    }
}

enum Source<'a> {
    Variables(&'a BTreeMap<String, String>),
    /// The first of `files` that has a setting gives it.
    Files {
        files: Vec<Document>,
        cloud: &'a str,
        clouds: PathBuf,
    },
}

impl Source<'_> {
    fn settings(&self) -> Result<Settings, String> {
        let mut keystone = self.url("auth_url")?.ok_or_else(|| self.missing("auth_url"))?;
        let path = keystone.path().trim_end_matches('/').to_owned();
        if path.ends_with("/v2.0") {
            return Err(format!("{} is Keystone v2: end it in /v3", self.name("auth_url")));
        }
        keystone.set_path(&format!("{}/v3", path.strip_suffix("/v3").unwrap_or(&path)));
        let interface = self.any(&["interface", "endpoint_type"])?.unwrap_or("public".into());
        let path = |key| Ok::<_, String>(self.get(key)?.map(PathBuf::from));
        Ok(Settings {
            keystone,
            login: json!({"auth": self.login()?}),
            origin: self.origin(),
            region: self.get("region_name")?,
            interface: interface.trim_end_matches("URL").into(),
            zun: self.url("container_endpoint_override")?,
            authority: path("cacert")?,
            identity: path("cert")?.into_iter().chain(path("key")?).collect(),
            is_insecure: self.flag("insecure")? == Some(true)
                || self.flag("verify")? == Some(false),
        })
    }

    fn login(&self) -> Result<Value, String> {
        let secret = "application_credential_secret";
        let usual = if self.get(secret)?.is_some() { "applicationcredential" } else { "password" };
        let kind = self.get("auth_type")?.unwrap_or(usual.into());
        match kind.trim_start_matches("v3") {
            "password" => {
                let mut user = self.user()?;
                user["password"] = self.required(&["password"])?.into();
                let project = match self.any(&["project_id", "tenant_id"])? {
                    Some(id) => json!({"id": id}),
                    None => json!({
                        "name": self.required(&["project_name", "tenant_name"])?,
                        "domain": self.domain("project")?,
                    }),
                };
                let identity = json!({"methods": ["password"], "password": {"user": user}});
                Ok(json!({"identity": identity, "scope": {"project": project}}))
            }
            "applicationcredential" => {
                let mut credential = match self.get("application_credential_name")? {
                    Some(name) => json!({"name": name, "user": self.user()?}),
                    None => json!({"id": self.required(&["application_credential_id"])?}),
                };
                credential["secret"] = self.required(&[secret])?.into();
                let method = "application_credential";
                Ok(json!({"identity": {"methods": [method], method: credential}}))
            }
            _ => Err(format!(
                "{} is {}, and berth logs in only by password or v3applicationcredential",
                self.name("auth_type"),
                quoted(&kind)
            )),
        }
    }

    fn user(&self) -> Result<Value, String> {
        Ok(match self.get("user_id")? {
            Some(id) => json!({"id": id}),
            None => json!({"name": self.required(&["username"])?, "domain": self.domain("user")?}),
        })
    }

    fn domain(&self, of: &str) -> Result<Value, String> {
        let own = [("id", format!("{of}_domain_id")), ("name", format!("{of}_domain_name"))];
        let shared = [("id", "domain_id"), ("name", "domain_name"), ("id", "default_domain")];
        for (field, key) in own.into_iter().chain(shared.map(|(field, key)| (field, key.into()))) {
            if let Some(value) = self.get(&key)? {
                return Ok(json!({field: value}));
            }
        }
        Ok(json!({"id": "default"}))
    }

    fn url(&self, key: &str) -> Result<Option<Url>, String> {
        let Some(text) = self.get(key)? else { return Ok(None) };
        let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let bad = || format!("{} is {}, and no http or https URL", self.name(key), quoted(&text));
        url.map(Some).ok_or_else(bad)
    }

    fn flag(&self, key: &str) -> Result<Option<bool>, String> {
        let Some(text) = self.get(key)? else { return Ok(None) };
        match text.to_lowercase().as_str() {
            "true" | "yes" | "1" => Ok(Some(true)),
            "false" | "no" | "0" => Ok(Some(false)),
            _ => Err(format!("{} is {}, and not true or false", self.name(key), quoted(&text))),
        }
    }

    fn required(&self, keys: &[&str]) -> Result<String, String> {
        self.any(keys)?.ok_or_else(|| self.missing(keys[0]))
    }

    fn any(&self, keys: &[&str]) -> Result<Option<String>, String> {
        keys.iter().find_map(|key| self.get(key).transpose()).transpose()
    }

    fn get(&self, key: &str) -> Result<Option<String>, String> {
        let (files, cloud) = match self {
            Self::Variables(variables) => {
                return Ok(variables.get(&self.name(key)).filter(|text| !text.is_empty()).cloned());
            }
            Self::Files { files, cloud, .. } => (files, *cloud),
        };
        // OpenStack's own client takes either spelling, in either place.
        let dashed = key.replace('_', "-");
        let places = [key, &dashed].map(|key| [vec!["auth", key], vec![key]]);
        for (file, keys) in
            files.iter().flat_map(|file| places.iter().flatten().map(move |it| (file, it)))
        {
            let keys = ["clouds", cloud].into_iter().chain(keys.iter().copied());
            let (value, path) = keys
                .fold((&file.value, FieldPath::default()), |(value, path), key| {
                    (&value[key], path.key(key))
                });
            match value {
                Value::Null => {}
                Value::String(text) if text.is_empty() => {}
                Value::String(text) => return Ok(Some(text.clone())),
                Value::Bool(flag) if matches!(key, "verify" | "insecure") => {
                    return Ok(Some(flag.to_string()));
                }
                // YAML has already made 83 of 0123.
                _ => return Err(file.error(path, "expected text: put it in quotes").to_string()),
            }
        }
        Ok(None)
    }

    fn name(&self, key: &str) -> String {
        match self {
            Self::Variables(_) => format!("OS_{}", key.to_uppercase()),
            Self::Files { .. } => format!("{key} of {}", self.origin()),
        }
    }

    fn missing(&self, key: &str) -> String {
        let hint = match self {
            Self::Variables(_) => ": source your project's openrc file, or give --os-cloud",
            Self::Files { .. } => "",
        };
        format!("{} is not set{hint}", self.name(key))
    }

    fn origin(&self) -> String {
        match self {
            Self::Variables(_) => "the OS_* variables".into(),
            Self::Files { cloud, clouds, .. } => {
                format!("the cloud {} in {}", quoted(cloud), clouds.display())
            }
        }
    }
}
