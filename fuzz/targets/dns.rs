//! A DNS message is written within its limit, and what is written reads and writes back as itself.

#![no_main]

use berth_dns::wire::Message;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(message) = Message::read(bytes) else { return };
    for limit in [512, u16::MAX] {
        let written = message.write(limit);
        assert!(written.len() <= limit.into());
        assert_eq!(Message::read(&written).unwrap().write(u16::MAX), written);
    }
});
