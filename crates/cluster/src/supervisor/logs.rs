//! The logs of a cluster's programs: one file each, bounded in size, quoted when one fails.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_fault::Fault;

use crate::files::{self, OrCannot};

const ROTATE_AT: u64 = 16 << 20;
const ROTATION_PERIOD: Duration = Duration::from_secs(10);
const TAIL_BYTES: u64 = 4096;
const TAIL_LINES: usize = 8;

pub fn path(folder: &Path, program: &str) -> PathBuf {
    folder.join(format!("{program}.log"))
}

pub fn open(log: &Path) -> Result<File, Fault> {
    File::options().append(true).create(true).open(log).or_cannot("open", log)
}

/// Adds the end of `log` to `fault`'s evidence.
pub fn quote(fault: Fault, log: &Path) -> Fault {
    match tail(log) {
        Ok(lines) if !lines.is_empty() => {
            fault.evidence(format!("its log ends with:\n    {}", lines.join("\n    ")))
        }
        _ => fault.evidence("its log is empty"),
    }
}

fn tail(log: &Path) -> io::Result<Vec<String>> {
    let mut file = File::open(log)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
    let mut bytes = Vec::new();
    file.take(TAIL_BYTES).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.trim_end().lines().map(String::from).collect();
    Ok(lines[lines.len().saturating_sub(TAIL_LINES)..].to_vec())
}

pub async fn keep_rotating(folder: PathBuf) {
    loop {
        tokio::time::sleep(ROTATION_PERIOD).await;
        for name in files::names_in(&folder).iter().flatten().filter(|name| name.ends_with(".log"))
        {
            if let Err(error) = rotate(&folder.join(name)) {
                tracing::warn!("cannot rotate {name}: {error}");
            }
        }
    }
}

/// Moves a large log's contents to `NAME.log.1`. Its writer appends, so it need not reopen it.
fn rotate(log: &Path) -> io::Result<()> {
    if log.metadata()?.len() < ROTATE_AT {
        return Ok(());
    }
    fs::copy(log, log.with_added_extension("1"))?;
    File::create(log).map(drop)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_long_log_is_quoted_by_its_end_and_rotated_under_its_writer() {
        let folder = tempfile::tempdir().unwrap();
        let log = path(folder.path(), "etcd");
        let mut writer = open(&log).unwrap();
        writer.set_len(ROTATE_AT).unwrap();
        writer.write_all(b"\n1\n2\n3\n4\n5\n6\n7\n8\n9\n\n").unwrap();
        assert_eq!(tail(&log).unwrap(), ["2", "3", "4", "5", "6", "7", "8", "9"]);

        rotate(&log).unwrap();
        writer.write_all(b"next\n").unwrap();
        rotate(&log).unwrap();
        assert_eq!(fs::read_to_string(&log).unwrap(), "next\n");
        assert_eq!(tail(&folder.path().join("etcd.log.1")).unwrap().last().unwrap(), "9");
    }
}
