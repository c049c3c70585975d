//! However its bytes arrive, a connection decodes to the same frames, which survive a round trip.

#![no_main]

use berth_spdy::{Decoder, Encoder, Frame};
use bytes::BytesMut;
use tokio_util::codec::{Decoder as _, Encoder as _};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let frames = decode(input, usize::MAX);
    assert_eq!(decode(input, 3), frames);

    let (mut encoder, mut again) = (Encoder::default(), BytesMut::new());
    frames.iter().for_each(|frame| encoder.encode(frame.clone(), &mut again).unwrap());
    assert_eq!(decode(&again, usize::MAX), frames);
});

/// The frames before the first error, with the parts of each data frame joined.
fn decode(input: &[u8], chunk: usize) -> Vec<Frame> {
    let (mut decoder, mut buffer, mut frames) = (Decoder::default(), BytesMut::new(), Vec::new());
    for chunk in input.chunks(chunk) {
        buffer.extend_from_slice(chunk);
        while let Some(frame) = decoder.decode(&mut buffer).transpose() {
            match (frames.last_mut(), frame) {
                (_, Err(_)) => return frames,
                (
                    Some(Frame::Data { stream, bytes, last: last @ false }),
                    Ok(Frame::Data { stream: same, bytes: more, last: end }),
                ) if *stream == same => {
                    (*bytes, *last) = ([&bytes[..], &more].concat().into(), end)
                }
                (_, Ok(frame)) => frames.push(frame),
            }
        }
    }
    frames
}
