//! Decodes a file as editors and shells save it: UTF-8 or UTF-16, with any line ending.

use super::SyntaxError;

pub(crate) fn decode(bytes: &[u8]) -> Result<String, SyntaxError> {
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => utf8(bytes)?,
    };
    // `cat a.yaml b.yaml` leaves a byte-order mark in the middle too.
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let text = text.replace("\n\u{feff}", "\n");

    // Neither format allows these, and a run of NULs is what a damaged file often holds.
    match text.bytes().position(|byte| byte < b' ' && !b"\t\n".contains(&byte)) {
        Some(at) => {
            let message = format!("control character U+{:04X} is not allowed", text.as_bytes()[at]);
            Err(SyntaxError::new(line_after(&text.as_bytes()[..at]), message))
        }
        None => Ok(text),
    }
}

fn utf8(bytes: &[u8]) -> Result<String, SyntaxError> {
    str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
        let line = line_after(&bytes[..error.valid_up_to()]);
        SyntaxError::new(line, "not valid UTF-8; save the file as UTF-8")
    })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, SyntaxError> {
    let invalid = |text: &str| {
        SyntaxError::new(line_after(text.as_bytes()), "not valid UTF-16; save the file as UTF-8")
    };
    let (pairs, odd_byte) = bytes.as_chunks();
    let mut text = String::new();
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(character.map_err(|_| invalid(&text))?);
    }
    if odd_byte.is_empty() { Ok(text) } else { Err(invalid(&text)) }
}

fn line_after(bytes: &[u8]) -> usize {
    1 + bytes.iter().filter(|&&byte| byte == b'\n').count()
}
