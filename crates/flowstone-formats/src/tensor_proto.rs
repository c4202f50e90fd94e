//! Tensors and shapes as `TensorProto` and `TensorShapeProto`.

use flowstone_tensor::{
    Bytes, DType, Element, PartialShape, ResourceHandle, Result, Shape, Tensor, Variant,
    VariantValue, bail, ensure, error,
};

use crate::proto::{self, TensorProto, TensorShapeProto, tensor_shape_proto::Dim};
use crate::{Codec, wire};

impl Codec for PartialShape {
    type Proto = TensorShapeProto;

    fn from_proto(proto: TensorShapeProto) -> Result<PartialShape> {
        if proto.unknown_rank {
            return Ok(PartialShape::UNKNOWN);
        }
        Ok(PartialShape::new(proto.dim.iter().map(|dim| dim.size.try_into().ok())))
    }

    fn to_proto(&self) -> Result<TensorShapeProto> {
        let dim = self.to_i64s().into_iter().flatten().map(|size| Dim { size }).collect();
        Ok(TensorShapeProto { dim, unknown_rank: self.rank().is_none() })
    }
}

/// The shape of a stored tensor, whose number of elements is known not to overflow.
pub(crate) fn known_shape(proto: &Option<TensorShapeProto>) -> Result<Shape> {
    let sizes: Vec<i64> = proto.iter().flat_map(|shape| &shape.dim).map(|dim| dim.size).collect();
    let shape = Shape::from_i64s(&sizes)?;
    shape.elements()?;
    Ok(shape)
}

pub(crate) fn shape_proto(shape: &Shape) -> Option<TensorShapeProto> {
    let dim = shape.iter().map(|&size| Dim { size: size as i64 }).collect();
    Some(TensorShapeProto { dim, unknown_rank: false })
}

/// An element of a variant tensor as files hold it. The op that knows `type_name` decodes it.
#[derive(Clone, Debug)]
pub struct EncodedVariant {
    /// TensorFlow's name of the type, such as `tensorflow::TensorList`.
    pub type_name: String,
    /// Whatever is not a tensor, in the type's own encoding.
    pub metadata: Bytes,
    /// The tensors.
    pub tensors: Vec<Tensor>,
}

impl VariantValue for EncodedVariant {
    fn kind(&self) -> &'static str {
        "serialized variant"
    }
}

impl Codec for Tensor {
    type Proto = TensorProto;

    /// As in TensorFlow, the last listed value fills the rest of the shape.
    fn from_proto(proto: TensorProto) -> Result<Tensor> {
        let (dtype, shape) = (DType::from_number(proto.dtype), known_shape(&proto.tensor_shape)?);
        ensure!(dtype != DType::Invalid, "data type {} is not supported", proto.dtype);
        let len = shape.elements()?;
        if !proto.tensor_content.is_empty() && len > 0 {
            return match dtype {
                DType::String => packed_strings(shape, &proto.tensor_content),
                _ => Tensor::from_bytes(dtype, shape, &proto.tensor_content),
            };
        }
        let listed = listed_values(dtype, proto)?;
        if listed.len() >= len {
            return listed.view(0, shape);
        }
        let mut tensor = Tensor::zeros(dtype, shape)?;
        tensor.copy_from(0, &listed, 0, listed.len())?;
        // Zeros are left untouched, so their pages are never committed.
        if !listed.is_empty() && listed.row(listed.len() - 1)? != Tensor::zeros(dtype, [])? {
            flowstone_tensor::dispatch!(dtype, cell, T => {
                let last = T::clone(&listed.cells()?[listed.len() - 1]);
                tensor.cells_mut::<T>()?[listed.len()..].fill(last);
            });
        }
        Ok(tensor)
    }

    /// Numbers go into `tensor_content`, as `SerializeTensor` writes them.
    fn to_proto(&self) -> Result<TensorProto> {
        let tensor_content = match self.dtype() {
            DType::Resource | DType::Variant | DType::String => return tensor_to_fields(self),
            _ => Bytes::copy_from_slice(self.bytes()?),
        };
        Ok(TensorProto { tensor_content, ..empty_proto(self) })
    }
}

fn empty_proto(tensor: &Tensor) -> TensorProto {
    let (dtype, tensor_shape) = (tensor.dtype().number(), shape_proto(tensor.shape()));
    TensorProto { dtype, tensor_shape, ..Default::default() }
}

/// How many values the typed fields of `proto` list.
pub(crate) fn listed_count(proto: &TensorProto) -> usize {
    match DType::from_number(proto.dtype) {
        DType::F32 => proto.float_val.len(),
        DType::F64 => proto.double_val.len(),
        DType::F16 | DType::BF16 => proto.half_val.len(),
        DType::I64 => proto.int64_val.len(),
        DType::U32 => proto.uint32_val.len(),
        DType::U64 => proto.uint64_val.len(),
        DType::Bool => proto.bool_val.len(),
        DType::Complex64 => proto.scomplex_val.len() / 2,
        DType::Complex128 => proto.dcomplex_val.len() / 2,
        DType::String => proto.string_val.len(),
        DType::Resource => proto.resource_handle_val.len(),
        DType::Variant => proto.variant_val.len(),
        _ => proto.int_val.len(),
    }
}

/// The values of the typed fields, as a vector.
fn listed_values(dtype: DType, proto: TensorProto) -> Result<Tensor> {
    fn vector<T: Element>(values: &[T]) -> Result<Tensor> {
        Tensor::from_slice([values.len()], values)
    }
    let count = listed_count(&proto);
    let narrowed = |values: &[i32]| {
        let low_bytes = |value: &i32| value.to_le_bytes().into_iter().take(dtype.size());
        Tensor::from_bytes(dtype, [count], &values.iter().flat_map(low_bytes).collect::<Vec<_>>())
    };
    match dtype {
        DType::F32 => vector(&proto.float_val),
        DType::F64 => vector(&proto.double_val),
        DType::F16 | DType::BF16 => narrowed(&proto.half_val),
        DType::I64 => vector(&proto.int64_val),
        DType::U32 => vector(&proto.uint32_val),
        DType::U64 => vector(&proto.uint64_val),
        DType::Bool => vector(&proto.bool_val),
        DType::Complex64 => vector(&proto.scomplex_val[..2 * count])?.bitcast(dtype, [count]),
        DType::Complex128 => vector(&proto.dcomplex_val[..2 * count])?.bitcast(dtype, [count]),
        DType::String => Tensor::strings([count], &proto.string_val),
        DType::Resource => {
            let handles = proto.resource_handle_val.iter();
            vector(&handles.map(|h| ResourceHandle::new(&h.container, &h.name)).collect::<Vec<_>>())
        }
        DType::Variant => {
            vector(&proto.variant_val.into_iter().map(read_variant).collect::<Result<Vec<_>>>()?)
        }
        _ => narrowed(&proto.int_val),
    }
}

pub(crate) fn read_variant(proto: proto::VariantTensorDataProto) -> Result<Variant> {
    if proto.type_name.is_empty() {
        return Ok(Variant::default());
    }
    Ok(Variant::new(EncodedVariant {
        type_name: proto.type_name,
        metadata: Bytes::copy_from_slice(&proto.metadata),
        tensors: proto.tensors.into_iter().map(Tensor::from_proto).collect::<Result<_>>()?,
    }))
}

pub(crate) fn write_variant(variant: &Variant) -> Result<proto::VariantTensorDataProto> {
    if variant.value().is_none() {
        return Ok(Default::default());
    }
    let Ok(encoded) = variant.get::<EncodedVariant>() else {
        bail!(Unimplemented, "a {} cannot be serialized", variant.kind());
    };
    Ok(proto::VariantTensorDataProto {
        type_name: encoded.type_name.clone(),
        metadata: encoded.metadata.clone(),
        tensors: encoded.tensors.iter().map(Codec::to_proto).collect::<Result<_>>()?,
    })
}

/// Strings in `tensor_content`: every length, then every string.
fn packed_strings(shape: Shape, mut content: &[u8]) -> Result<Tensor> {
    let malformed = || error!(InvalidArgument, "the content is not a string{shape} tensor");
    let lengths = (0..shape.elements()?).map(|_| wire::take_varint(&mut content));
    let lengths = lengths.collect::<Option<Vec<u64>>>().ok_or_else(malformed)?;
    let strings = lengths.iter().map(|&length| content.split_off(..length as usize));
    let strings = strings.collect::<Option<Vec<_>>>().filter(|_| content.is_empty());
    Tensor::strings(&shape, strings.ok_or_else(malformed)?)
}

/// A message with the values in the typed fields, as V1 checkpoints and summaries have them.
pub fn tensor_to_fields(tensor: &Tensor) -> Result<TensorProto> {
    let mut proto = empty_proto(tensor);
    let parts = |dtype| tensor.clone().bitcast(dtype, [2 * tensor.len()]);
    match tensor.dtype() {
        DType::F32 => proto.float_val = tensor.as_slice()?.to_vec(),
        DType::F64 => proto.double_val = tensor.as_slice()?.to_vec(),
        DType::F16 | DType::BF16 => {
            proto.half_val = tensor.cells::<u16>()?.iter().map(|&bits| bits.into()).collect();
        }
        DType::I64 => proto.int64_val = tensor.as_slice()?.to_vec(),
        DType::U32 => proto.uint32_val = tensor.as_slice()?.to_vec(),
        DType::U64 => proto.uint64_val = tensor.as_slice()?.to_vec(),
        DType::Bool => proto.bool_val = tensor.as_slice()?.to_vec(),
        DType::Complex64 => proto.scomplex_val = parts(DType::F32)?.as_slice()?.to_vec(),
        DType::Complex128 => proto.dcomplex_val = parts(DType::F64)?.as_slice()?.to_vec(),
        DType::String => proto.string_val = tensor.as_slice()?.to_vec(),
        DType::Resource => {
            let write = |handle: &ResourceHandle| proto::ResourceHandleProto {
                container: handle.container().into(),
                name: handle.name().into(),
            };
            proto.resource_handle_val = tensor.as_slice()?.iter().map(write).collect();
        }
        DType::Variant => {
            proto.variant_val =
                tensor.as_slice()?.iter().map(write_variant).collect::<Result<_>>()?;
        }
        _ => proto.int_val = tensor.to_i64s()?.into_iter().map(|value| value as i32).collect(),
    }
    Ok(proto)
}

#[cfg(test)]
mod tests {
    use flowstone_tensor::DTypes;

    use super::*;
    use crate::text;

    fn parse(text: &str) -> Result<Tensor> {
        Tensor::decode(text::to_binary("TensorProto", text.as_bytes())?)
    }

    #[test]
    fn reads_every_layout() {
        let three = "tensor_shape { dim { size: 3 } }";
        let cases = [
            ("dtype: DT_FLOAT", Tensor::from([0f32; 3])),
            ("dtype: DT_FLOAT float_val: [1, 2]", [1f32, 2.0, 2.0].into()),
            ("dtype: DT_INT8 int_val: [-1, 2, 3, 4]", [-1i8, 2, 3].into()),
            ("dtype: DT_HALF half_val: 15360", [flowstone_tensor::f16::ONE; 3].into()),
            (r"dtype: DT_BOOL tensor_content: '\000\001\002'", [false, true, true].into()),
            ("dtype: DT_STRING string_val: 'a'", Tensor::strings([3], ["a"; 3]).unwrap()),
            (
                r"dtype: DT_STRING tensor_content: '\001\000\002abc'",
                Tensor::strings([3], ["a", "", "bc"]).unwrap(),
            ),
        ];
        for (text, expected) in cases {
            assert_eq!(parse(&format!("{text} {three}")), Ok(expected), "{text}");
        }
        assert!(parse(&format!("dtype: DT_INT32 tensor_content: 'abc' {three}")).is_err());
        assert!(parse("dtype: DT_FLOAT tensor_shape { dim { size: -1 } }").is_err());
    }

    #[test]
    fn every_plain_type_round_trips() {
        for dtype in DTypes::POD.iter() {
            let bytes: Vec<u8> = (0..6 * dtype.size()).map(|i| (i * 37) as u8).collect();
            let tensor = Tensor::from_bytes(dtype, [2, 3], &bytes).unwrap();
            for proto in [tensor.to_proto(), tensor_to_fields(&tensor)] {
                assert_eq!(Tensor::from_proto(proto.unwrap()).unwrap(), tensor);
            }
        }
    }
}
