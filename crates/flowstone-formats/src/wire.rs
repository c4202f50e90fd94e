//! Numbers as files hold them, and the outermost fields of a protobuf message.

use std::io::{self, BufRead, Read};

use flowstone_tensor::{DType, Error, Result, bail, error};

/// How a field's value is laid out.
pub(crate) mod layout {
    pub const VARINT: u64 = 0;
    pub const FIXED64: u64 = 1;
    pub const DELIMITED: u64 = 2;
    pub const FIXED32: u64 = 5;
}

pub(crate) fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Takes a varint off the front of `bytes`.
pub(crate) fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    let digits = bytes.split_off(..=last)?;
    Some(digits.iter().rev().fold(0, |value, digit| value << 7 | u64::from(digit & 0x7f)))
}

/// Turns numbers of the other byte order into ours.
pub(crate) fn swap_bytes(bytes: &mut [u8], dtype: DType) {
    let width = if dtype.is_complex() { dtype.size() / 2 } else { dtype.size() };
    bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
}

/// Appends the next field of `source` to `out`. Returns false at the end of the input.
pub(crate) fn copy_field(source: &mut dyn BufRead, out: &mut Vec<u8>) -> Result<bool> {
    if source.fill_buf().map_err(read_failure)?.is_empty() {
        return Ok(false);
    }
    let length = match copy_varint(source, out)? & 7 {
        layout::VARINT => return copy_varint(source, out).map(|_| true),
        layout::FIXED64 => 8,
        layout::DELIMITED => copy_varint(source, out)?,
        layout::FIXED32 => 4,
        _ => bail!(InvalidArgument, "the data is not a protobuf message"),
    };
    let copied = source.take(length).read_to_end(out).map_err(read_failure)? as u64;
    if copied < length {
        bail!(DataLoss, "the data is truncated: at least {} bytes are missing", length - copied);
    }
    Ok(true)
}

fn copy_varint(source: &mut dyn BufRead, out: &mut Vec<u8>) -> Result<u64> {
    let start = out.len();
    for byte in source.bytes().take(10) {
        out.push(byte.map_err(read_failure)?);
        if let Some(value) = take_varint(&mut &out[start..]) {
            return Ok(value);
        }
    }
    Err(match out.len() - start {
        10 => error!(InvalidArgument, "the data is not a protobuf message"),
        _ => error!(DataLoss, "the data is truncated"),
    })
}

fn read_failure(cause: io::Error) -> Error {
    Error::io("reading failed", &cause)
}
