//! ISO 9660 with Rock Ridge names, the one filesystem that every cloud-init reads.
//!
//! After 16 unused sectors come the volume descriptor, a terminator, the two path tables, the
//! folders and the files.

use std::collections::{BTreeMap, VecDeque};

const SECTOR: usize = 2048;
const PATH_TABLES: usize = 18;
/// Drives read ahead, and fail at the very end of a disc.
const PADDING: usize = 150;

/// What fits in a folder's record beside the rest.
pub const LONGEST_NAME: usize = 160;
const MOST_BYTES: usize = 1 << 30;
const MOST_ENTRIES: usize = 60_000;

/// 2000-01-01, so that the same files always make the same image.
const DATE: [u8; 7] = [100, 1, 1, 0, 0, 0, 0];

/// In the root's first record: "extensions are in use", and "they are Rock Ridge".
const EXTENSIONS: &[u8] = b"SP\x07\x01\xbe\xef\0ER\x12\x01\x0a\0\0\x01RRIP_1991A";

#[derive(Default)]
struct Entry<'a> {
    name: &'a str,
    /// The name for systems that do not know Rock Ridge.
    identifier: Vec<u8>,
    parent: usize,
    /// `None` for a folder.
    content: Option<&'a [u8]>,
    children: Vec<usize>,
    sector: usize,
    length: usize,
}

pub fn build(label: &str, files: &BTreeMap<String, Vec<u8>>) -> Result<Vec<u8>, String> {
    let mut entries = tree(files)?;
    let table_length = path_table(&entries, false).len();
    let table_sectors = table_length.div_ceil(SECTOR);
    let mut end = PATH_TABLES + 2 * table_sectors;
    // Folders first, for readers that cannot go back. No record's length depends on a position.
    let mut order: Vec<_> = (0..entries.len()).collect();
    order.sort_by_key(|&index| entries[index].content.is_some());
    for index in order {
        let length =
            entries[index].content.map_or_else(|| folder(&entries, index).len(), <[_]>::len);
        (entries[index].sector, entries[index].length) = (end, length);
        end += length.div_ceil(SECTOR).max(1);
    }
    if end * SECTOR > MOST_BYTES || entries.len() > MOST_ENTRIES {
        return Err(format!("it has more than {MOST_BYTES} bytes or {MOST_ENTRIES} files"));
    }

    let mut image = vec![0; (end + PADDING) * SECTOR];
    let mut put = |sector: usize, at: usize, bytes: &[u8]| {
        image[sector * SECTOR + at..][..bytes.len()].copy_from_slice(bytes);
    };
    put(16, 0, b"\x01CD001\x01");
    put(16, 8, &[b' '; 64]);
    put(16, 40, &label.as_bytes()[..label.len().min(32)]);
    put(16, 80, &both(end + PADDING));
    put(16, 120, &[1, 0, 0, 1, 1, 0, 0, 1, 0, 8, 8, 0]); // volume 1 of 1; the size of a sector
    put(16, 132, &both(table_length));
    put(16, 140, &both(PATH_TABLES)[..4]);
    put(16, 148, &both(PATH_TABLES + table_sectors)[4..]);
    put(16, 156, &record(&entries[0], &[0], &[]));
    put(16, 190, &[b' '; 623]); // no publisher, and so on
    put(16, 813, &b"0000000000000000\0".repeat(4)); // no dates
    put(16, 881, &[1]);
    put(17, 0, b"\xffCD001\x01");
    put(PATH_TABLES, 0, &path_table(&entries, false));
    put(PATH_TABLES + table_sectors, 0, &path_table(&entries, true));
    for (index, entry) in entries.iter().enumerate() {
        match entry.content {
            Some(content) => put(entry.sector, 0, content),
            None => put(entry.sector, 0, &folder(&entries, index)),
        }
    }
    Ok(image)
}

/// The root and all beneath it, breadth first.
fn tree(files: &BTreeMap<String, Vec<u8>>) -> Result<Vec<Entry<'_>>, String> {
    let mut entries = vec![Entry { identifier: vec![0], ..Entry::default() }];
    let all: Vec<_> = files.iter().map(|(path, content)| (path.as_str(), &content[..])).collect();
    let mut queue = VecDeque::from([(0, all)]);
    while let Some((parent, paths)) = queue.pop_front() {
        let mut children = BTreeMap::<_, (Option<_>, Vec<_>)>::new();
        for (path, content) in paths {
            match path.split_once('/') {
                Some((name, rest)) => children.entry(name).or_default().1.push((rest, content)),
                None => children.entry(path).or_default().0 = Some(content),
            }
        }
        for (name, (content, beneath)) in children {
            if matches!(name, "" | "." | "..") || name.len() > LONGEST_NAME {
                return Err(format!("{name:?} is not a name of 1 to {LONGEST_NAME} bytes"));
            }
            if content.is_some() && !beneath.is_empty() {
                return Err(format!("{name:?} is both a file and a folder"));
            }
            let index = entries.len();
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
            let is_plain = name.len() <= 30 && name.bytes().all(is_plain);
            let identifier = if is_plain { name.into() } else { format!("~{index}").into() };
            entries[parent].children.push(index);
            entries.push(Entry { name, identifier, parent, content, ..Entry::default() });
            queue.push_back((index, beneath));
        }
    }
    Ok(entries)
}

fn folder(entries: &[Entry], index: usize) -> Vec<u8> {
    let (own, parent) = (&entries[index], &entries[entries[index].parent]);
    let extensions = if index == 0 { EXTENSIONS } else { &[] };
    let mut bytes = record(own, &[0], &[extensions, &attributes(own)].concat());
    bytes.extend(record(parent, &[1], &attributes(parent)));
    for child in own.children.iter().map(|&child| &entries[child]) {
        let name = [b"NM", &[byte(5 + child.name.len()), 1, 0][..], child.name.as_bytes()].concat();
        let record = record(child, &child.identifier, &[attributes(child), name].concat());
        // No record crosses into the next sector.
        if bytes.len() % SECTOR + record.len() > SECTOR {
            bytes.resize(bytes.len().next_multiple_of(SECTOR), 0);
        }
        bytes.extend(record);
    }
    bytes.resize(bytes.len().next_multiple_of(SECTOR), 0);
    bytes
}

fn record(entry: &Entry, identifier: &[u8], extensions: &[u8]) -> Vec<u8> {
    let flags = if entry.content.is_some() { 0 } else { 2 };
    let rest = [flags, 0, 0, 1, 0, 0, 1, byte(identifier.len())];
    let mut bytes = [&[0, 0][..], &both(entry.sector), &both(entry.length), &DATE, &rest].concat();
    for part in [identifier, extensions] {
        bytes.extend(part);
        bytes.resize(bytes.len().next_multiple_of(2), 0);
    }
    bytes[0] = byte(bytes.len());
    bytes
}

/// The mode, the number of links, the user and the group.
fn attributes(entry: &Entry) -> Vec<u8> {
    let (mode, links) = if entry.content.is_some() { (0o100_444, 1) } else { (0o40_555, 2) };
    [&b"PX\x24\x01"[..], &both(mode), &both(links), &both(0), &both(0)].concat()
}

/// Every folder, with its sector and its parent's place in the table, in one byte order.
fn path_table(entries: &[Entry], big_endian: bool) -> Vec<u8> {
    let folders: Vec<_> = (0..entries.len()).filter(|&at| entries[at].content.is_none()).collect();
    let mut bytes = Vec::new();
    for entry in folders.iter().map(|&index| &entries[index]) {
        let parent = 1 + folders.partition_point(|&index| index < entry.parent);
        let (sector, parent) = (both(entry.sector), both(parent));
        let numbers =
            if big_endian { [&sector[4..], &parent[6..]] } else { [&sector[..4], &parent[..2]] };
        bytes.extend([byte(entry.identifier.len()), 0]);
        bytes.extend(numbers.concat());
        bytes.extend(&entry.identifier);
        bytes.resize(bytes.len().next_multiple_of(2), 0);
    }
    bytes
}

/// A 32-bit number in both byte orders. A larger one is only ever in an image that is refused.
fn both(number: usize) -> Vec<u8> {
    let number = u32::try_from(number).unwrap_or(u32::MAX);
    [number.to_le_bytes(), number.to_be_bytes()].concat()
}

fn byte(length: usize) -> u8 {
    length.try_into().expect("names are short enough for their records")
}
