//! What the kernel and the loader read from an ELF file. Like them, we ignore its sections.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use object::elf::{self, FileHeader32, FileHeader64, Verdaux, Verdef, Vernaux, Verneed};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{Endianness, ReadCache, ReadRef};

use super::as_path;
use super::machine::Cpu;

/// The kernel's own limit on the program headers. It suits the dynamic table too.
const MAX_TABLE: u64 = 65536;
/// For all the names of libraries and versions in one file.
const MAX_NAME_BYTES: usize = 32 * 1024;
const CUT_SHORT: &str = "it is truncated: its headers point past the end of the file";
const GARBLED: &str = "its ELF headers make no sense";

pub struct Elf {
    pub cpu: Cpu,
    /// Whether it has an entry point, which most libraries and all object files lack.
    pub starts: bool,
    pub interpreter: Option<PathBuf>,
    pub soname: Option<String>,
    pub needed: Vec<String>,
    pub rpath: Option<String>,
    pub runpath: Option<String>,
    /// Each symbol version that it cannot do without, after the library that must define it.
    pub versions_needed: Vec<(String, String)>,
    pub versions_defined: Vec<String>,
}

/// The CPU that `file` is for, if it begins like an ELF file.
pub fn cpu(file: &File) -> Option<Cpu> {
    let mut head = [0; 20];
    file.read_exact_at(&mut head, 0).ok()?;
    let [0x7f, b'E', b'L', b'F', class @ 1..=2, order @ 1..=2, .., first, second] = head else {
        return None;
    };
    let big_endian = order == elf::ELFDATA2MSB;
    let number = if big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
    Some(Cpu { machine: number([first, second]), wide: class == elf::ELFCLASS64, big_endian })
}

impl Elf {
    /// The error says how the file is damaged.
    pub fn read(file: &File) -> Result<Self, &'static str> {
        let data = ReadCache::new(file);
        if (&data).len().is_ok_and(|length| length < 64) {
            return Err(CUT_SHORT);
        }
        match cpu(file).ok_or(GARBLED)? {
            cpu if cpu.wide => Self::parse::<FileHeader64<Endianness>>(cpu, &data),
            cpu => Self::parse::<FileHeader32<Endianness>>(cpu, &data),
        }
    }

    fn parse<'a, H: FileHeader<Endian = Endianness>>(
        cpu: Cpu,
        data: impl ReadRef<'a>,
    ) -> Result<Self, &'static str> {
        let header = H::parse(data).or(Err(GARBLED))?;
        let endian = header.endian().or(Err(GARBLED))?;
        if u64::from(header.e_phnum(endian)) * u64::from(header.e_phentsize(endian)) > MAX_TABLE {
            return Err(GARBLED);
        }
        let segments = header.program_headers(endian, data).or(Err(CUT_SHORT))?;
        let of_type = |kind| segments.iter().filter(move |segment| segment.p_type(endian) == kind);
        let length = data.len().or(Err(CUT_SHORT))?;
        let mut ranges = of_type(elf::PT_LOAD).map(|segment| segment.file_range(endian));
        if ranges.any(|(offset, size)| size > 0 && offset.saturating_add(size) > length) {
            return Err(CUT_SHORT);
        }
        let table = |kind| match of_type(kind).next() {
            Some(segment) if segment.file_range(endian).1 > MAX_TABLE => Err(GARBLED),
            segment => Ok(segment),
        };
        let interpreter = match table(elf::PT_INTERP)? {
            Some(segment) => segment.interpreter(endian, data).or(Err(GARBLED))?,
            None => None,
        };
        let entries = match table(elf::PT_DYNAMIC)? {
            Some(segment) => segment.dynamic(endian, data).or(Err(GARBLED))?.unwrap_or_default(),
            None => &[],
        };
        let values = |tag| {
            (entries.iter().take_while(|entry| entry.tag(endian) != elf::DT_NULL))
                .filter(move |entry| entry.tag(endian) == tag)
                .map(|entry| entry.val(endian))
        };
        // The dynamic table gives addresses in memory.
        let offset_of = |tag| {
            let address = values(tag).next()?;
            of_type(elf::PT_LOAD).find_map(|segment| {
                let within = address.checked_sub(segment.p_vaddr(endian).into())?;
                let (offset, size) = segment.file_range(endian);
                (within < size).then(|| offset + within)
            })
        };
        let strings = offset_of(elf::DT_STRTAB).unwrap_or(length)..length;
        let mut names = Names { data, endian, strings, room: MAX_NAME_BYTES };
        let mut all = |tag| values(tag).map(|at| names.get(at)).collect::<Option<Vec<_>>>();
        Ok(Self {
            cpu,
            starts: matches!(header.e_type(endian), elf::ET_EXEC | elf::ET_DYN)
                && header.e_entry(endian).into() != 0,
            interpreter: interpreter.map(|path| as_path(path).into()),
            soname: all(elf::DT_SONAME).ok_or(GARBLED)?.pop(),
            needed: all(elf::DT_NEEDED).ok_or(GARBLED)?,
            rpath: all(elf::DT_RPATH).ok_or(GARBLED)?.pop(),
            runpath: all(elf::DT_RUNPATH).ok_or(GARBLED)?.pop(),
            versions_needed: names.needed(offset_of(elf::DT_VERNEED)).ok_or(GARBLED)?,
            versions_defined: names.defined(offset_of(elf::DT_VERDEF)).ok_or(GARBLED)?,
        })
    }
}

/// Reads names until its room is used up, which also ends an endless list.
struct Names<R> {
    data: R,
    endian: Endianness,
    strings: Range<u64>,
    room: usize,
}

impl<'a, R: ReadRef<'a>> Names<R> {
    fn get(&mut self, at: impl Into<u64>) -> Option<String> {
        let start = self.strings.start.checked_add(at.into())?;
        let name = self.data.read_bytes_at_until(start..self.strings.end, 0).ok()?;
        self.room = self.room.checked_sub(name.len() + 16)?;
        Some(String::from_utf8_lossy(name).into_owned())
    }

    fn needed(&mut self, mut next: Option<u64>) -> Option<Vec<(String, String)>> {
        let mut versions = Vec::new();
        while let Some(at) = next {
            let library: &Verneed<Endianness> = self.data.read_at(at).ok()?;
            next = follow(at, library.vn_next.get(self.endian));
            let mut next_version = Some(at + u64::from(library.vn_aux.get(self.endian)));
            while let Some(at) = next_version {
                let version: &Vernaux<Endianness> = self.data.read_at(at).ok()?;
                next_version = follow(at, version.vna_next.get(self.endian));
                let file = self.get(library.vn_file.get(self.endian))?;
                let name = self.get(version.vna_name.get(self.endian))?;
                if version.vna_flags.get(self.endian) & elf::VER_FLG_WEAK == 0 {
                    versions.push((file, name));
                }
            }
        }
        Some(versions)
    }

    fn defined(&mut self, mut next: Option<u64>) -> Option<Vec<String>> {
        let mut versions = Vec::new();
        while let Some(at) = next {
            let version: &Verdef<Endianness> = self.data.read_at(at).ok()?;
            next = follow(at, version.vd_next.get(self.endian));
            let name: &Verdaux<Endianness> =
                self.data.read_at(at + u64::from(version.vd_aux.get(self.endian))).ok()?;
            versions.push(self.get(name.vda_name.get(self.endian))?);
        }
        Some(versions)
    }
}

fn follow(at: u64, distance: u32) -> Option<u64> {
    (distance != 0).then(|| at + u64::from(distance))
}
