//! A machine, and the command line that makes QEMU build it. Pure.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::disk::Format;

/// A monitor serves one client at a time, so there is one for whoever watches the machine, and one
/// for commands that take long.
pub const WATCH_SOCKET: &str = "watch.sock";
pub const COMMAND_SOCKET: &str = "command.sock";

/// QEMU's name for the first drive.
pub(crate) const ROOT_NODE: &str = "drive0";

/// The most that QEMU needs beside the guest's memory, half of it for translated code.
pub const OVERHEAD: i64 = 256 << 20;

/// virtio keeps no more of a serial number.
const SERIAL_LENGTH: usize = 20;

/// Paths are as QEMU sees them.
#[derive(Clone, Debug)]
pub struct Machine {
    pub uuid: Option<String>,
    pub cpus: u32,
    pub mebibytes: u64,
    /// Whether to try KVM before software emulation.
    pub kvm: bool,
    /// Whether emulation, too, should offer every feature that it can.
    pub host_model: bool,
    /// Whether the guest waits to be resumed before its first instruction.
    pub paused: bool,
    pub bus: Bus,
    /// It boots from the first.
    pub drives: Vec<Drive>,
    pub tap: String,
    pub mac: [u8; 6],
    pub mtu: u32,
    /// The folder for its monitors.
    pub sockets: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bus {
    Scsi,
    Virtio,
}

#[derive(Clone, Debug)]
pub struct Drive {
    pub serial: String,
    pub medium: Medium,
    /// What a qcow2 medium is an overlay of. Whatever its own header names is never opened.
    pub backing: Option<Medium>,
    pub access: Access,
}

#[derive(Clone, Debug)]
pub struct Medium {
    pub path: PathBuf,
    pub format: Format,
    pub is_device: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Writable,
    ReadOnly,
    /// A CD-ROM, where the bus has those.
    Disc,
}

impl Machine {
    pub fn arguments(&self) -> Vec<String> {
        let mut all = vec!["-nodefaults".to_owned(), "-no-user-config".into()];
        all.extend(self.paused.then(|| "-S".into()));
        let mut add = |flag: &str, value: &str| all.extend([flag.into(), value.into()]);
        add("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny");
        add("-machine", "q35,sata=off,smbus=off,vmport=off,dump-guest-core=off");
        if self.kvm {
            add("-accel", "kvm");
        }
        add("-accel", &format!("tcg,tb-size={}", (OVERHEAD >> 20) / 2));
        // `max` is the host's CPU under KVM. The other is x86-64-v2, which is quicker to emulate.
        let modest = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt";
        add("-cpu", if self.kvm || self.host_model { "max" } else { modest });
        add("-smp", &self.cpus.to_string());
        add("-m", &self.mebibytes.to_string());
        if let Some(uuid) = &self.uuid {
            add("-uuid", uuid);
        }
        // Nothing would wake it.
        add("-global", "ICH9-LPC.disable_s3=1");
        // With nothing to boot it resets, which can be seen, instead of waiting for ever.
        add("-boot", "strict=on,reboot-timeout=0");
        add("-action", "panic=pause");
        add("-device", "pvpanic");
        add("-device", "virtio-rng-pci");
        // Nobody sees it, but the GRUB of some cloud images will not boot without one.
        add("-device", "VGA,vgamem_mb=4");
        add("-display", "none");
        add("-chardev", "stdio,id=console,signal=off");
        add("-serial", "chardev:console");
        for socket in [WATCH_SOCKET, COMMAND_SOCKET] {
            let path = escape(&self.sockets.join(socket).to_string_lossy());
            add("-qmp", &format!("unix:{path},server=on,wait=off"));
        }

        let (tap, mtu) = (escape(&self.tap), self.mtu);
        let mac = self.mac.map(|byte| format!("{byte:02x}")).join(":");
        add("-netdev", &format!("tap,id=net,ifname={tap},script=no,downscript=no"));
        add("-device", &format!("virtio-net-pci,netdev=net,mac={mac},host_mtu={mtu},romfile="));

        if self.bus == Bus::Scsi {
            add("-device", "virtio-scsi-pci");
        }
        for (index, drive) in self.drives.iter().enumerate() {
            let node = format!("drive{index}");
            add("-blockdev", &drive.node(&node).to_string());
            let kind = match (self.bus, drive.access) {
                (Bus::Virtio, _) => "virtio-blk-pci",
                (Bus::Scsi, Access::Disc) => "scsi-cd",
                (Bus::Scsi, _) => "scsi-hd",
            };
            let serial = escape(&String::from_iter(drive.serial.chars().take(SERIAL_LENGTH)));
            let boot = if node == ROOT_NODE { ",bootindex=1" } else { "" };
            add("-device", &format!("{kind},drive={node},serial={serial}{boot}"));
        }
        all
    }
}

impl Drive {
    fn node(&self, name: &str) -> Value {
        let backing = self.backing.as_ref().map(|backing| backing.node(true, None));
        let mut node = self.medium.node(self.access != Access::Writable, backing);
        node["node-name"] = name.into();
        node
    }
}

impl Medium {
    pub fn file(path: impl AsRef<Path>, format: Format) -> Self {
        Self { path: path.as_ref().into(), format, is_device: false }
    }

    fn node(&self, read_only: bool, backing: Option<Value>) -> Value {
        let driver = if self.is_device { "host_device" } else { "file" };
        let file = json!({"driver": driver, "filename": self.path.to_string_lossy()});
        let mut node = match self.format {
            Format::Raw => json!({"driver": "raw", "file": file}),
            Format::Qcow2 => json!({"driver": "qcow2", "file": file, "backing": backing}),
        };
        node["read-only"] = read_only.into();
        node["discard"] = "unmap".into();
        node
    }
}

/// In QEMU's options a comma begins the next, unless it is doubled.
fn escape(text: &str) -> String {
    text.replace(',', ",,")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(machine: &Machine, flag: &str) -> Vec<String> {
        let all = machine.arguments();
        all.windows(2).filter(|pair| pair[0] == flag).map(|pair| pair[1].clone()).collect()
    }

    fn machine() -> Machine {
        let medium = Medium::file("/disk", Format::Qcow2);
        let drive =
            Drive { serial: "a,b=c".into(), medium, backing: None, access: Access::Writable };
        Machine {
            uuid: None,
            cpus: 1,
            mebibytes: 128,
            kvm: false,
            host_model: false,
            paused: false,
            bus: Bus::Virtio,
            drives: vec![drive],
            tap: "tap0".into(),
            mac: [2; 6],
            mtu: 1500,
            sockets: "/run".into(),
        }
    }

    #[test]
    fn kvm_falls_back_to_emulation_with_a_cpu_that_both_have() {
        let with_kvm = Machine { kvm: true, ..machine() };
        assert_eq!(values(&with_kvm, "-accel"), ["kvm", "tcg,tb-size=128"]);
        assert_eq!(values(&with_kvm, "-cpu"), ["max"]);
        assert_eq!(values(&machine(), "-accel"), ["tcg,tb-size=128"]);
        assert_eq!(values(&Machine { host_model: true, ..machine() }, "-cpu"), ["max"]);
    }

    #[test]
    fn a_disk_adds_no_option_and_opens_no_other_file() {
        let device = values(&machine(), "-device").pop().unwrap();
        assert_eq!(device, "virtio-blk-pci,drive=drive0,serial=a,,b=c,bootindex=1");
        let node: Value = serde_json::from_str(&values(&machine(), "-blockdev")[0]).unwrap();
        assert_eq!(node.get("backing"), Some(&Value::Null));
    }
}
