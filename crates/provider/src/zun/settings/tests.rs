use super::*;

const CLOUDS: &str = "\
clouds:
  lab:
    auth:
      auth_url: https://cloud.test:5000
      username: ada
      project-name: research
      user_domain_name: Staff
    region_name: north
    verify: false
";

fn from_files(cloud: &str, clouds: &[u8], secure: &str) -> Result<Settings, String> {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join(".config/openstack");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("clouds.yaml"), clouds).unwrap();
    std::fs::write(folder.join("secure.yml"), secure).unwrap();
    Settings::find(Some(cloud), &BTreeMap::new(), home.path())
}

fn from_variables(text: &str) -> Result<Settings, String> {
    let pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
    let variables = pairs.map(|(name, value)| (format!("OS_{name}"), value.into())).collect();
    Settings::find(None, &variables, Path::new("/"))
}

#[test]
fn clouds_yaml_takes_its_password_from_secure_yaml_however_it_was_saved() {
    let windows = format!("\u{feff}{}", CLOUDS.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for clouds in [CLOUDS.as_bytes(), windows.as_bytes(), &utf16] {
        let settings =
            from_files("lab", clouds, "clouds: {lab: {auth: {password: '0123'}}}").unwrap();
        let auth = &settings.login["auth"];
        assert_eq!(
            auth["identity"]["password"]["user"],
            json!({"name": "ada", "domain": {"name": "Staff"}, "password": "0123"})
        );
        assert_eq!(
            auth["scope"]["project"],
            json!({"name": "research", "domain": {"id": "default"}})
        );
        assert_eq!(settings.keystone.as_str(), "https://cloud.test:5000/v3");
        assert_eq!((settings.region.as_deref(), settings.is_insecure), (Some("north"), true));
    }
}

#[test]
fn an_application_credential_has_no_scope() {
    let variables = "AUTH_URL=http://a/identity/v3/ APPLICATION_CREDENTIAL_ID=i APPLICATION_CREDENTIAL_SECRET=s PROJECT_NAME=p";
    let settings = from_variables(variables).unwrap();
    assert_eq!(settings.keystone.as_str(), "http://a/identity/v3");
    assert_eq!(settings.login["auth"].get("scope"), None);
    let credential = &settings.login["auth"]["identity"]["application_credential"];
    assert_eq!(credential, &json!({"id": "i", "secret": "s"}));
}

#[test]
fn a_mistake_is_named() {
    let clouds = CLOUDS.as_bytes();
    let cases = [
        (from_files("lob", clouds, ""), r#"has no cloud "lob" among [lab]"#),
        (from_files("lab", clouds, ""), r#"password of the cloud "lab" in "#),
        (
            from_files("lab", clouds, "clouds:\n  lab:\n    auth: {password: 0123}"),
            "secure.yml:3: clouds.lab.auth.password: expected text: put it in quotes",
        ),
        (from_variables(""), "OS_AUTH_URL is not set"),
        (from_variables("AUTH_URL=cloud:5000"), "no http or https URL"),
        (from_variables("AUTH_URL=http://a/v2.0"), "OS_AUTH_URL is Keystone v2"),
        (from_variables("AUTH_URL=http://a AUTH_TYPE=v3oidcpassword"), "OS_AUTH_TYPE is"),
        (from_variables("AUTH_URL=http://a USERNAME=u PASSWORD=p"), "OS_PROJECT_NAME is not set"),
    ];
    for (found, expected) in cases {
        let error = found.err().unwrap();
        assert!(error.contains(expected), "{error}");
    }
}
