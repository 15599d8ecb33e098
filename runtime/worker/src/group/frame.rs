//! A message on the wire: its length in four bytes, and then its CBOR.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The largest step's block tables and token bitmasks take a tenth of this.
pub const MAX_BYTES: usize = 256 << 20;

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 4];
    ciborium::into_writer(message, &mut frame).map_err(io::Error::other)?;
    let length = within(frame.len() - 4, MAX_BYTES)? as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

pub fn write(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode(message)?)
}

/// It reads no further than the frame, and takes memory only for bytes that have come.
pub fn read<T: DeserializeOwned>(mut stream: impl Read, max_bytes: usize) -> io::Result<T> {
    let (mut length, mut bytes) = ([0; 4], Vec::new());
    stream.read_exact(&mut length)?;
    let length = within(u32::from_le_bytes(length) as usize, max_bytes)?;
    if stream.take(length as u64).read_to_end(&mut bytes)? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    ciborium::from_reader(&bytes[..]).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.to_string()))
}

fn within(length: usize, max_bytes: usize) -> io::Result<usize> {
    let too_long = || format!("a frame of {length} bytes is above the limit of {max_bytes}");
    if length <= max_bytes { Ok(length) } else { Err(io::Error::new(io::ErrorKind::InvalidData, too_long())) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_follow_each_other_and_one_that_is_long_or_cut_is_refused() {
        let frames = [encode(&f32::NEG_INFINITY).unwrap(), encode(&"second").unwrap()].concat();
        let mut stream = &frames[..];
        assert_eq!(read::<f32>(&mut stream, 8).unwrap(), f32::NEG_INFINITY);
        assert_eq!(read::<String>(&stream[..6], 8).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        assert_eq!(read::<String>(stream, 6).unwrap_err().to_string(), "a frame of 7 bytes is above the limit of 6");
        assert_eq!(read::<String>(stream, 7).unwrap(), "second");
        assert_eq!(read::<String>(io::repeat(255), MAX_BYTES).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
