//! The kubeconfig of a control plane that a tenant brings.

use kube::config::Kubeconfig;

/// The current context of the kubeconfig `text`, alone. It is used as root on the operator's
/// machine, so it is refused if it names a program, a file or a proxy.
pub fn portable(text: &str) -> Result<Kubeconfig, String> {
    let mut all = Kubeconfig::from_yaml(text).map_err(|error| berth_fault::chain(&error))?;
    all.contexts.retain(|it| Some(&it.name) == all.current_context.as_ref());
    let context = all.contexts.first().and_then(|it| it.context.clone());
    let context = context.ok_or("it has no current context")?;
    all.clusters.retain(|it| it.name == context.cluster);
    all.auth_infos.retain(|it| Some(&it.name) == context.user.as_ref());
    let ([cluster], [user]) = (&all.clusters[..], &all.auth_infos[..]) else {
        return Err("its current context must name one cluster and one user".into());
    };
    let (cluster, user) =
        (cluster.cluster.clone().unwrap_or_default(), user.auth_info.clone().unwrap_or_default());
    let files = [
        &cluster.certificate_authority,
        &user.client_certificate,
        &user.client_key,
        &user.token_file,
    ];
    let objection = if user.exec.is_some() || user.auth_provider.is_some() {
        "it gets its credentials from a program: give it a certificate or a token"
    } else if files.iter().any(|file| file.is_some()) {
        "it names other files: use `kubectl config view --flatten --minify`"
    } else if cluster.proxy_url.is_some() {
        "it names a proxy, which nodes do not use"
    } else if cluster.certificate_authority_data.is_none() {
        "it has no certificate-authority-data"
    } else {
        return Ok(all);
    };
    Err(objection.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_stands_alone_is_taken() {
        let with = |user: &str| {
            portable(&format!(
                "current-context: a
contexts: [{{name: a, context: {{cluster: a, user: a}}}}, {{name: b, context: {{cluster: a, user: b}}}}]
clusters: [{{name: a, cluster: {{server: 'https://192.0.2.1', certificate-authority-data: eA==}}}}]
users: [{{name: a, user: {user}}}, {{name: b, user: {{exec: {{command: other}}}}}}]"
            ))
        };
        assert_eq!(with("{token: t}").unwrap().auth_infos.len(), 1);
        assert!(with("{exec: {command: sh}}").unwrap_err().contains("from a program"));
        assert!(with("{tokenFile: /etc/token}").unwrap_err().contains("--flatten"));
    }
}
