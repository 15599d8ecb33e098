//! Why an instruction cannot be decoded.

/// The error says what is wrong; the caller adds the line and the opcode.
pub type Decoded<T> = Result<T, String>;

pub fn unsupported<T>() -> Decoded<T> {
    Err("this form is not simulated".into())
}
