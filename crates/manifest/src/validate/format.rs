//! The forms that names, keys and paths must have. The node builds file paths from many of them.

use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Clone, Copy)]
pub(crate) struct Format {
    test: fn(&str) -> bool,
    /// Completes "it must be ...".
    pub description: &'static str,
}

impl Format {
    pub fn accepts(self, text: &str) -> bool {
        (self.test)(text)
    }
}

pub(super) const DNS_LABEL: Format = Format {
    test: |text| text.len() <= 63 && is_dns_word(text),
    description: "at most 63 of a-z, 0-9 and '-', with a letter or digit at each end",
};

pub(super) const SERVICE_NAME: Format = Format {
    test: |text| DNS_LABEL.accepts(text) && text.starts_with(|c: char| c.is_ascii_lowercase()),
    description: "at most 63 of a-z, 0-9 and '-', from a letter to a letter or digit",
};

pub(crate) const DNS_SUBDOMAIN: Format = Format {
    test: |text| text.len() <= 253 && text.split('.').all(is_dns_word),
    description: "at most 253 of a-z, 0-9, '-' and '.', with a letter or digit at each end and \
        beside each '.'",
};

pub(super) const SEARCH_DOMAIN: Format = Format {
    test: |text| {
        let domain = text.strip_suffix('.').unwrap_or(text);
        let is_word =
            |word: &str| is_dns_word(&word.strip_prefix('_').unwrap_or(word).replace('_', "-"));
        text == "." || domain.len() <= 253 && domain.split('.').all(is_word)
    },
    description: "a domain name",
};

pub(crate) const QUALIFIED_NAME: Format = Format {
    test: |text| match text.split_once('/') {
        Some((prefix, name)) => DNS_SUBDOMAIN.accepts(prefix) && is_label_word(name),
        None => is_label_word(text),
    },
    description: "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each \
        end, after an optional prefix such as example.com/",
};

pub(super) const ANNOTATION_KEY: Format = Format {
    test: |text| QUALIFIED_NAME.accepts(&text.to_ascii_lowercase()),
    description: QUALIFIED_NAME.description,
};

pub(crate) const LABEL_VALUE: Format = Format {
    test: |text| text.is_empty() || is_label_word(text),
    description: "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end",
};

pub(super) const DATA_KEY: Format = Format {
    test: |text| {
        (1..=253).contains(&text.len())
            && is_made_of(text, "-_.")
            && text != "."
            && !text.starts_with("..")
    },
    description: "a file name of at most 253 letters, digits, '-', '_' and '.', not starting \
        with '..'",
};

pub(super) const ENV_NAME: Format = Format {
    test: |text| text.bytes().all(|byte| (b' '..=b'~').contains(&byte) && byte != b'='),
    description: "printable ASCII without '='",
};

pub(super) const PORT_NAME: Format = Format {
    test: |text| {
        text.len() <= 15
            && is_dns_word(text)
            && !text.contains("--")
            && text.bytes().any(|byte| byte.is_ascii_lowercase())
    },
    description: "a port name: at most 15 of a-z, 0-9 and single inner '-', with a letter",
};

pub(super) const HEADER_NAME: Format =
    Format { test: |text| is_made_of(text, "-"), description: "letters, digits and '-'" };

pub(super) const SYSCTL_NAME: Format = Format {
    test: |text| {
        let is_word = |word: &str| is_dns_word(&word.replace('_', "-"));
        text.len() <= 253 && text.split(['.', '/']).all(is_word)
    },
    description: "a name such as net.ipv4.ip_forward",
};

pub(super) const IP_ADDRESS: Format =
    Format { test: |text| text.parse::<IpAddr>().is_ok(), description: "an IP address" };

/// Traffic is sent to such an address, or taken over from it.
pub(super) const ROUTABLE_ADDRESS: Format = Format {
    test: |text| match text.parse() {
        Ok(IpAddr::V4(address)) => {
            let is_local_group = matches!(address.octets(), [224, 0, 0, _]);
            !(address.is_unspecified()
                || address.is_loopback()
                || address.is_link_local()
                || is_local_group)
        }
        Ok(IpAddr::V6(address)) => {
            !(address.is_unspecified() || address.is_loopback() || address.is_unicast_link_local())
        }
        Err(_) => false,
    },
    description: "an IP address that is not loopback, link-local or all zeros",
};

pub(super) const CIDR: Format = Format {
    test: |text| text.parse::<IpNet>().is_ok(),
    description: "a range such as 10.0.0.0/8",
};

pub(super) const HOST_PATH: Format =
    Format { test: |text| !steps_up(text), description: "a path without '..'" };

pub(super) const SUB_PATH: Format = Format {
    test: |text| !text.starts_with('/') && !steps_up(text),
    description: "a relative path without '..'",
};

/// A volume keeps the names that start with `..` for swapping its files in atomically.
pub(super) const FILE_PATH: Format = Format {
    test: |text| SUB_PATH.accepts(text) && !text.starts_with(".."),
    description: "a relative path that has no '..' step and does not start with '..'",
};

fn is_made_of(text: &str, punctuation: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn is_word(text: &str, punctuation: &str) -> bool {
    let is_end = |c: char| c.is_ascii_alphanumeric();
    is_made_of(text, punctuation) && text.starts_with(is_end) && text.ends_with(is_end)
}

fn is_dns_word(text: &str) -> bool {
    is_word(text, "-") && !text.bytes().any(|byte| byte.is_ascii_uppercase())
}

fn is_label_word(text: &str) -> bool {
    text.len() <= 63 && is_word(text, "-_.")
}

fn steps_up(path: &str) -> bool {
    path.split('/').any(|part| part == "..")
}
