//! V1 checkpoints: tables that hold the tensors themselves, one table for each shard.

use std::collections::BTreeMap;
use std::path::Path;

use flowstone_tensor::{DType, Result, Tensor, bail, ensure};
use prost::Message;

use super::table::{self, Table};
use super::values::write_failure;
use super::{Saved, Slice, publish};
use crate::proto::{
    SavedSlice, SavedSliceMeta, SavedTensorSliceMeta, SavedTensorSlices, TensorProto, VersionDef,
};
use crate::tensor_proto::{listed_count, shape_proto};
use crate::{Codec, decode_message, files, tensor_to_fields};

/// Protobuf's limit on a message, and so on a tensor of this format.
const MAX_TENSOR_BYTES: usize = i32::MAX as usize;

fn record(table: &Table, key: &[u8]) -> Result<SavedTensorSlices> {
    let bytes = table.get(key)?.ok_or_else(|| table.damage("a record is missing"))?;
    decode_message(bytes).map_err(|cause| table.damage(cause))
}

/// The tensors of which a shard has slices.
pub(super) fn listing(table: &Table) -> Result<Vec<SavedSliceMeta>> {
    let meta = record(table, b"").ok().and_then(|record| record.meta);
    Ok(meta.ok_or_else(|| table.damage("it does not list a V1 checkpoint's tensors"))?.tensor)
}

pub(super) fn read_piece(
    table: &Table,
    (name, slice, dtype): (&str, &Slice, DType),
) -> Result<Tensor> {
    let values = record(table, &slice.key(name))?.data.and_then(|saved| saved.data);
    let proto = TensorProto {
        dtype: dtype.number(),
        tensor_shape: shape_proto(&slice.shape()),
        ..values.unwrap_or_default()
    };
    if listed_count(&proto) != slice.len() {
        return Err(table.damage(format_args!("'{name}' has the wrong number of values")));
    }
    Tensor::from_proto(proto)
}

/// Writes one shard of a V1 checkpoint. A failure leaves the previous file as it was.
pub fn write_v1(path: &Path, tensors: &[Saved]) -> Result<()> {
    let (mut listing, mut records) = (BTreeMap::new(), BTreeMap::new());
    for Saved { name, slice, tensor } in tensors {
        let (shape, r#type) = (shape_proto(slice.full_shape()), tensor.dtype().number());
        let meta =
            SavedSliceMeta { name: name.clone(), shape: shape.clone(), r#type, slice: vec![] };
        let meta = listing.entry(name).or_insert(meta);
        let alike = meta.shape == shape && meta.r#type == r#type;
        ensure!(alike, "the slices of '{name}' disagree on its type or shape");
        meta.slice.push(slice.to_proto());
        let data = Some(tensor_to_fields(tensor)?);
        let data = Some(SavedSlice { name: name.clone(), slice: Some(slice.to_proto()), data });
        let record = SavedTensorSlices { meta: None, data }.encode_to_vec();
        if record.len() > MAX_TENSOR_BYTES {
            bail!(InvalidArgument, "'{name}' is too large: a V1 checkpoint holds 2 GiB a tensor");
        }
        ensure!(records.insert(slice.key(name), record).is_none(), "'{name}' is saved twice");
    }
    let versions = Some(VersionDef { producer: 1, min_consumer: 0 });
    let meta = Some(SavedTensorSliceMeta { tensor: listing.into_values().collect(), versions });
    records.insert(vec![], SavedTensorSlices { meta, data: None }.encode_to_vec());
    let bytes =
        table::encode(records.iter_mut().map(|(key, value)| (&key[..], std::mem::take(value))));
    let _lock = publish::lock_folder(path)?;
    files::replace(path, |out| out.write_all(&bytes).map_err(write_failure))
}
