//! A tensor's elements as the data files of a V2 checkpoint hold them.

use std::io::{self, Read, Write};

use flowstone_tensor::{Budget, Bytes, DType, Error, Result, Shape, Tensor, Variant, bail, error};
use prost::Message;

use crate::checksum::Checksum;
use crate::decode_message;
use crate::proto::BundleEntryProto;
use crate::tensor_proto::{read_variant, write_variant};
use crate::wire::{put_varint, take_varint};

/// Checksums are computed while this much is still in the cache.
const CHUNK_BYTES: usize = 256 << 10;

/// Reads the `entry.size` bytes at `source`, which are known to exist, and verifies them.
pub(super) fn read(
    source: &mut dyn Read,
    entry: &BundleEntryProto,
    dtype: DType,
    shape: Shape,
) -> Result<Tensor> {
    let (len, size) = (shape.elements()?, entry.size as usize);
    let fits =
        if dtype.is_pod() { len.checked_mul(dtype.size()) == Some(size) } else { len <= size };
    let malformed = || error!(DataLoss, "{size} bytes are not a {dtype}{shape} tensor");
    if !fits {
        return Err(malformed());
    }
    let mut checksum = Checksum::default();
    let failed = |cause| Error::io("reading failed", &cause);
    let tensor = if dtype.is_pod() {
        let mut tensor = Tensor::scratch(DType::U8, [size])?;
        for chunk in tensor.bytes_mut()?.chunks_mut(CHUNK_BYTES) {
            source.read_exact(chunk).map_err(failed)?;
            checksum.add(chunk);
        }
        tensor.bitcast(dtype, &shape)?
    } else {
        let _charge = Budget::charge(size)?;
        let mut bytes = vec![0; size];
        source.read_exact(&mut bytes).map_err(failed)?;
        match dtype {
            DType::String => {
                let strings = split_strings(&bytes, len, &mut checksum);
                Tensor::strings(&shape, strings.ok_or_else(malformed)?)?
            }
            DType::Variant => {
                let messages = split_variants(&bytes, len, &mut checksum).ok_or_else(malformed)?;
                let read = |bytes| read_variant(decode_message(Bytes::copy_from_slice(bytes))?);
                let variants = messages.into_iter().map(read).collect::<Result<Vec<_>>>()?;
                Tensor::from_slice(&shape, &variants)?
            }
            _ => bail!(Unimplemented, "a {dtype} tensor cannot be restored"),
        }
    };
    if !checksum.matches(&entry.crc32c.to_le_bytes()) {
        bail!(DataLoss, "its checksum does not match, so the file is corrupt; copy it again");
    }
    Ok(tensor)
}

/// Every length, the checksum so far, then every string.
fn split_strings<'a>(mut bytes: &'a [u8], len: usize, sum: &mut Checksum) -> Option<Vec<&'a [u8]>> {
    let lengths = (0..len).map(|_| take_varint(&mut bytes)).collect::<Option<Vec<u64>>>()?;
    lengths.iter().for_each(|&length| add_string_length(sum, length));
    sum.add(bytes);
    bytes.split_off(..4)?;
    lengths.into_iter().map(|length| bytes.split_off(..length as usize)).collect()
}

/// For each element: a length, a message, and the checksum so far.
fn split_variants<'a>(
    mut bytes: &'a [u8],
    len: usize,
    sum: &mut Checksum,
) -> Option<Vec<&'a [u8]>> {
    let next = |_| {
        let length = take_varint(&mut bytes)?;
        let message = bytes.split_off(..length as usize)?;
        sum.add(&length.to_le_bytes()).add(message).add(bytes.split_off(..4)?);
        Some(message)
    };
    (0..len).map(next).collect()
}

fn add_string_length(checksum: &mut Checksum, length: u64) {
    let width = if u32::try_from(length).is_ok() { 4 } else { 8 };
    checksum.add(&length.to_le_bytes()[..width]);
}

/// Writes the elements, and gives their size and stored checksum.
pub(super) fn write(out: &mut dyn Write, tensor: &Tensor) -> Result<(usize, u32)> {
    let (mut checksum, mut encoded) = (Checksum::default(), Vec::new());
    let bytes = match tensor.dtype() {
        DType::String => {
            let strings = tensor.as_slice::<Bytes>()?;
            for string in strings {
                put_varint(&mut encoded, string.len() as u64);
                add_string_length(&mut checksum, string.len() as u64);
            }
            let lengths = encoded.len();
            encoded.extend(checksum.stored().to_le_bytes());
            strings.iter().for_each(|string| encoded.extend_from_slice(string));
            checksum.add(&encoded[lengths..]);
            &encoded
        }
        DType::Variant => {
            for variant in tensor.as_slice::<Variant>()? {
                let message = write_variant(variant)?.encode_to_vec();
                let so_far = checksum.add(&(message.len() as u64).to_le_bytes()).add(&message);
                let so_far = so_far.stored().to_le_bytes();
                checksum.add(&so_far);
                put_varint(&mut encoded, message.len() as u64);
                encoded.extend(message.into_iter().chain(so_far));
            }
            &encoded
        }
        _ => {
            checksum.add(tensor.bytes()?);
            tensor.bytes()?
        }
    };
    out.write_all(bytes).map_err(write_failure)?;
    Ok((bytes.len(), checksum.stored()))
}

pub(super) fn write_failure(cause: io::Error) -> Error {
    Error::io("writing failed", &cause)
}
