//! Which images this machine can run.

use std::fmt;

use berth_fault::program::Machine;
use berth_fault::{Code, Fault};
use serde::{Deserialize, Serialize};

/// An operating system and a CPU, in Go's words.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    variant: Option<String>,
}

impl Platform {
    pub fn host() -> Self {
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "x86" => "386",
            "aarch64" => "arm64",
            "powerpc64" => "ppc64le",
            "loongarch64" => "loong64",
            same => same,
        };
        Self { os: "linux".into(), architecture: architecture.into(), variant: None }
    }

    /// How well `image` suits this platform, lowest best, or `None` if it cannot run here.
    pub fn distance(&self, image: &Self) -> Option<u8> {
        if !image.os.is_empty() && image.os != self.os {
            return None;
        }
        let variant = image.variant.as_deref().unwrap_or_default();
        match (self.architecture.as_str(), image.architecture.as_str(), variant) {
            // The baseline of a family runs on all of it; a later variant only may.
            ("amd64", "amd64", "v1") | ("arm64", "arm64", "v8") | ("arm", "arm", "v7") => Some(0),
            (ours, theirs, "") if ours == theirs => Some(0),
            (ours, theirs, _) if ours == theirs => Some(1),
            ("amd64", "386", _) | ("arm64", "arm", "v7" | "") => Some(2),
            ("arm64", "arm", _) => Some(3),
            (_, "", _) => Some(4),
            _ => None,
        }
    }

    /// How well this platform suits this machine, on which an emulator is the last resort.
    pub fn distance_here(&self) -> Option<u8> {
        let host = Self::host();
        host.distance(self).or_else(|| {
            let is_emulated = Machine::this().emulated().contains(&&*self.architecture);
            let emulated = Self { architecture: self.architecture.clone(), ..host };
            Some(5 + emulated.distance(self).filter(|_| is_emulated)?)
        })
    }

    /// The fault for an image that is built only for `offered`.
    pub fn mismatch<'a>(&self, offered: impl IntoIterator<Item = &'a Self>) -> Fault {
        // Attestations sit in an index under the platform unknown/unknown.
        let real = offered.into_iter().filter(|platform| platform.os != "unknown");
        let offered: Vec<_> = real.map(Self::to_string).collect();
        let offered = if offered.is_empty() { "no platform".into() } else { offered.join(", ") };
        Fault::new(Code::WrongArchitectureImage, format!("the image is not built for {self}"))
            .evidence(format!("this machine is {self}; the image offers {offered}"))
            .evidence("/proc/sys/fs/binfmt_misc shows no emulator that would run it")
            .fix(format!("build it with `--platform {self}`, choose a tag that has it, or install qemu-user-static"))
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)?;
        self.variant.as_ref().map_or(Ok(()), |variant| write!(f, "/{variant}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn platform(text: &str) -> Platform {
        let mut parts = text.split('/').map(String::from);
        let (os, architecture) = (parts.next().unwrap(), parts.next().unwrap());
        Platform { os, architecture, variant: parts.next() }
    }

    fn best<'a>(host: &str, offered: &'a str) -> Option<&'a str> {
        let distance = |text| Some((platform(host).distance(&platform(text))?, text));
        offered.split(' ').filter_map(distance).min().map(|(_, text)| text)
    }

    #[test]
    fn the_baseline_of_this_cpu_is_preferred() {
        let amd64 = "linux/amd64";
        assert_eq!(best(amd64, "linux/386 linux/amd64/v3 linux/amd64"), Some(amd64));
        assert_eq!(best(amd64, "windows/amd64 linux/386"), Some("linux/386"));
        assert_eq!(best(amd64, "windows/amd64 linux/arm64 unknown/unknown"), None);
        assert_eq!(best("linux/arm64", "linux/arm/v7 linux/arm64/v8"), Some("linux/arm64/v8"));
        assert_eq!(best("linux/arm64", "linux/arm/v6 linux/arm/v7"), Some("linux/arm/v7"));
    }
}
