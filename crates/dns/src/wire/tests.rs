use super::*;

/// A response about `www.Example.com` as a server wrote it: a CNAME and an MX with pointers in
/// their data, a type that nobody knows, and EDNS with an extended code.
const RESPONSE: &[u8] = b"\x12\x34\x81\x80\0\x01\0\x03\0\0\0\x01\
    \x03www\x07Example\x03com\0\0\xff\0\x01\
    \xc0\x0c\0\x05\0\x01\0\0\0\x3c\0\x06\x03cdn\xc0\x10\
    \xc0\x2d\0\x0f\0\x01\0\0\0\x3c\0\x04\0\x0a\xc0\x2d\
    \xc0\x10\xff\x00\0\x01\0\0\0\x3c\0\x02\xc0\x0c\
    \0\0\x29\x04\xd0\x01\0\x80\0\0\0";

#[test]
fn a_message_is_written_as_it_was_read() {
    let message = Message::read(RESPONSE).unwrap();
    let data: Vec<_> = message.answers.iter().map(|record| &record.data[..]).collect();
    let expected: [&[u8]; 3] =
        [b"\x03cdn\x07Example\x03com\0", b"\0\x0a\x03cdn\x07Example\x03com\0", b"\xc0\x0c"];
    assert_eq!(data, expected);
    assert_eq!((message.code, message.edns), (code::BADVERS, Some(Edns::ours(true))));
    assert_eq!(message.write(512), RESPONSE);
}

#[test]
fn a_message_that_is_cut_short_or_changed_is_harmless() {
    for at in 0..RESPONSE.len() {
        assert_eq!(Message::read(&RESPONSE[..at]), None);
        for byte in 0..=u8::MAX {
            let mut changed = RESPONSE.to_vec();
            changed[at] = byte;
            if let Some(message) = Message::read(&changed) {
                assert!(Message::read(&message.write(512)).is_some(), "{byte} at {at}");
            }
        }
    }
}

#[test]
fn a_name_must_end_and_must_fit() {
    let read = |name: &[u8]| Message::read(&[&RESPONSE[..6], &[0; 6], name, &[0; 4]].concat());
    let labels = |count| [b"\x01a".repeat(count), vec![0]].concat();
    assert!(read(&labels(127)).is_some());
    let endless: [&[u8]; 3] = [b"\xc0\x0c", b"\x01a\xc0\x0c", b"\xff\xff"];
    for name in endless.into_iter().chain([&labels(128)[..], &[64; 70]]) {
        assert_eq!(read(name), None, "{name:?}");
    }
    for text in ["", ".", "a..b", "a b", &"a".repeat(64)] {
        assert!(text.parse::<Name>().is_err(), "{text}");
    }
}

#[test]
fn only_missing_answers_make_a_message_truncated() {
    let mut message = Message::read(RESPONSE).unwrap();
    let many = vec![message.answers[1].clone(); 100];
    let counts = |message: &Message| {
        let bytes = message.write(512);
        let read = Message::read(&bytes).filter(|_| bytes.len() <= 512).unwrap();
        assert_eq!(read.edns, message.edns);
        (read.answers.len(), read.additionals.len(), read.has(flag::TRUNCATED))
    };
    message.additionals = many.clone();
    assert_eq!(counts(&message), (3, 0, false));
    message.answers = many;
    assert_eq!(counts(&message), (29, 0, true));
}
