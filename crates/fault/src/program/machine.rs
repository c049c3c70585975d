//! Which CPUs' programs this kernel runs: its own, its 32-bit sibling's, and binfmt_misc's.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use object::elf;

use super::root::Root;

/// A CPU as an ELF header names it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Cpu {
    pub machine: u16,
    pub wide: bool,
    pub big_endian: bool,
}

/// Names as in `uname -m`, the name that images use, and Debian's folder for the libraries.
const CPUS: [(Cpu, &str, &str, &str); 10] = [
    (Cpu::little(elf::EM_X86_64, true), "x86_64", "amd64", "x86_64-linux-gnu"),
    (Cpu::little(elf::EM_386, false), "i686", "386", "i386-linux-gnu"),
    (Cpu::little(elf::EM_AARCH64, true), "aarch64", "arm64", "aarch64-linux-gnu"),
    (Cpu::little(elf::EM_ARM, false), "arm", "32-bit", "arm-linux-gnueabihf"),
    (Cpu::little(elf::EM_RISCV, true), "riscv64", "", "riscv64-linux-gnu"),
    (Cpu::little(elf::EM_PPC64, true), "ppc64le", "", "powerpc64le-linux-gnu"),
    (Cpu::little(elf::EM_MIPS, true), "mips64", "mips64le", "mips64el-linux-gnuabi64"),
    (Cpu::little(elf::EM_LOONGARCH, true), "loongarch64", "loong64", "loongarch64-linux-gnu"),
    (Cpu::big(elf::EM_PPC64), "ppc64", "", "powerpc64-linux-gnu"),
    (Cpu::big(elf::EM_S390), "s390x", "", "s390x-linux-gnu"),
];

impl Cpu {
    const fn little(machine: u16, wide: bool) -> Self {
        Self { machine, wide, big_endian: false }
    }

    const fn big(machine: u16) -> Self {
        Self { machine, wide: true, big_endian: true }
    }

    /// How a program for this CPU begins.
    fn header(self) -> Vec<u8> {
        let bytes = if self.big_endian { u16::to_be_bytes } else { u16::to_le_bytes };
        let identity = [1 + u8::from(self.wide), 1 + u8::from(self.big_endian), 1];
        [&b"\x7fELF"[..], &identity, &[0; 9], &bytes(elf::ET_EXEC), &bytes(self.machine)].concat()
    }

    pub fn multiarch_folder(self) -> Option<&'static str> {
        CPUS.iter().find(|row| row.0 == self).map(|row| row.3)
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = CPUS.iter().find(|row| row.0 == *self);
        match (known, CPUS.iter().find(|row| row.0.machine == self.machine)) {
            (Some((_, name, "", _)), _) => f.write_str(name),
            (Some((_, name, alias, _)), _) => write!(f, "{name} ({alias})"),
            (None, Some((_, name, ..))) => write!(f, "a variant of {name}"),
            (None, None) => write!(f, "ELF machine {}", self.machine),
        }
    }
}

/// What a kernel can execute.
pub struct Machine {
    name: String,
    /// Its own first. Empty for a CPU that we do not know, of which we assume nothing.
    cpus: Vec<Cpu>,
    handlers: Vec<Handler>,
}

impl Machine {
    pub fn this() -> Self {
        Self::new(&rustix::system::uname().machine().to_string_lossy(), Path::new("/proc/sys"))
    }

    /// The machine that `uname -m` calls `name`, whose `/proc/sys` is at `sysctls`.
    pub fn new(name: &str, sysctls: &Path) -> Self {
        let own = CPUS.iter().find(|row| name.starts_with(row.1));
        // These settings exist only in a kernel that is built to run 32-bit programs.
        let sibling = match name {
            "x86_64" => Some((elf::EM_386, "abi/vsyscall32")),
            "aarch64" => Some((elf::EM_ARM, "abi/cp15_barrier")),
            _ => None,
        };
        let sibling = sibling.filter(|(_, setting)| sysctls.join(setting).exists());
        let sibling = sibling.map(|(machine, _)| Cpu::little(machine, false));
        let binfmt = sysctls.join("fs/binfmt_misc");
        let enabled = fs::read(binfmt.join("status")).is_ok_and(|text| text == b"enabled\n");
        let entries = fs::read_dir(binfmt).into_iter().filter(|_| enabled).flatten().flatten();
        Self {
            name: own.map_or_else(|| name.into(), |row| row.0.to_string()),
            cpus: own.map(|row| row.0).into_iter().chain(sibling).collect(),
            handlers: entries
                .filter_map(|entry| Handler::parse(&fs::read_to_string(entry.path()).ok()?))
                .collect(),
        }
    }

    /// Its CPU, such as `x86_64 (amd64)`.
    pub fn cpu(&self) -> &str {
        &self.name
    }

    /// The CPUs that binfmt_misc has an emulator for, as images name them.
    pub fn emulated(&self) -> Vec<&'static str> {
        let is_emulated = |cpu: Cpu| {
            let mut by_magic = self.handlers.iter().filter(|handler| handler.extension.is_none());
            by_magic.any(|handler| handler.matches(Path::new(""), &cpu.header()))
        };
        let name = |&(_, name, alias, _): &(Cpu, &'static str, &'static str, &str)| match alias {
            "" | "32-bit" => name,
            alias => alias,
        };
        CPUS.iter().filter(|row| is_emulated(row.0)).map(name).collect()
    }

    pub(super) fn runs(&self, cpu: Cpu) -> bool {
        self.cpus.is_empty() || self.cpus.contains(&cpu)
    }

    /// Whether binfmt_misc would run the file `name`, which begins with `head`.
    pub(super) fn emulates(&self, name: &Path, head: &[u8], root: &Root) -> bool {
        self.handlers.iter().filter(|handler| handler.matches(name, head)).any(|handler| {
            handler.preloaded || root.file(&handler.interpreter).is_ok_and(|file| file.is_some())
        })
    }
}

/// An enabled entry of binfmt_misc.
struct Handler {
    interpreter: PathBuf,
    /// The flag F: the kernel holds the interpreter open, so no root needs a copy.
    preloaded: bool,
    extension: Option<String>,
    offset: usize,
    magic: Vec<u8>,
    mask: Vec<u8>,
}

impl Handler {
    fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix("enabled\n")?;
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name));
        let bytes = |name| {
            let pairs = field(name).unwrap_or_default().as_bytes().chunks(2);
            pairs.filter_map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok())
        };
        Some(Self {
            interpreter: field("interpreter ")?.into(),
            preloaded: field("flags:").is_some_and(|flags| flags.contains('F')),
            extension: field("extension .").map(String::from),
            offset: field("offset ").and_then(|offset| offset.parse().ok()).unwrap_or(0),
            magic: bytes("magic ").collect(),
            mask: bytes("mask ").collect(),
        })
    }

    fn matches(&self, name: &Path, head: &[u8]) -> bool {
        match &self.extension {
            Some(extension) => name.extension() == Some(extension.as_ref()),
            None => self.magic.iter().enumerate().all(|(at, wanted)| {
                let byte = head.get(self.offset + at).unwrap_or(&0);
                (byte ^ wanted) & self.mask.get(at).unwrap_or(&0xff) == 0
            }),
        }
    }
}
