//! A model's named entry points.

use std::collections::BTreeMap;

use flowstone_formats::proto::tensor_info::Encoding;
use flowstone_formats::proto::{SignatureDef, TensorInfo};
use flowstone_formats::{Codec, MetaGraph};
use flowstone_tensor::{DType, PartialShape, Result, Tensor};

/// The inputs and outputs of one way to run a model, by key.
///
/// A sparse tensor appears as `KEY.indices`, `KEY.values` and `KEY.dense_shape`, and the parts of
/// any other composite as `KEY.0`, `KEY.1` and so on.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Signature {
    /// What it takes.
    pub inputs: BTreeMap<String, TensorSpec>,
    /// What it gives.
    pub outputs: BTreeMap<String, TensorSpec>,
}

/// A tensor of a [`Signature`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorSpec {
    /// Its name in the graph, such as `x:0`.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// What is known of its shape.
    pub shape: PartialShape,
    /// The value of an input that a call leaves out, if the signature has one.
    pub default: Option<Tensor>,
}

impl TensorSpec {
    pub(super) fn new(name: String, dtype: DType, shape: PartialShape) -> TensorSpec {
        TensorSpec { name, dtype, shape, default: None }
    }
}

/// The signatures that a file declares, without those that only the loader uses.
pub(super) fn declared(meta: &MetaGraph) -> Result<BTreeMap<String, Signature>> {
    let public = meta.signatures.iter().filter(|(name, _)| !name.starts_with("__saved_model_"));
    public.map(|(name, def)| Ok((name.clone(), signature(def)?))).collect()
}

fn signature(def: &SignatureDef) -> Result<Signature> {
    let mut signature = Signature::default();
    for (key, info) in &def.inputs {
        flatten(key.clone(), info, &mut signature.inputs)?;
    }
    for (key, info) in &def.outputs {
        flatten(key.clone(), info, &mut signature.outputs)?;
    }
    for (key, spec) in &mut signature.inputs {
        let default = def.defaults.get(key).cloned().map(Tensor::from_proto);
        spec.default = default.transpose()?;
    }
    Ok(signature)
}

fn flatten(key: String, info: &TensorInfo, specs: &mut BTreeMap<String, TensorSpec>) -> Result<()> {
    let dtype = DType::from_number(info.dtype);
    let shape = info.tensor_shape.clone().map(PartialShape::from_proto).transpose()?;
    let shape = shape.unwrap_or_default();
    match &info.encoding {
        None => {}
        Some(Encoding::Name(name)) => {
            drop(specs.insert(key, TensorSpec::new(name.clone(), dtype, shape)))
        }
        Some(Encoding::CooSparse(sparse)) => {
            let parts = [
                ("indices", &sparse.indices_tensor_name, DType::I64, vec![None, shape.rank()]),
                ("values", &sparse.values_tensor_name, dtype, vec![None]),
                ("dense_shape", &sparse.dense_shape_tensor_name, DType::I64, vec![shape.rank()]),
            ];
            for (part, name, dtype, dims) in parts {
                let spec = TensorSpec::new(name.clone(), dtype, PartialShape::new(dims));
                specs.insert(format!("{key}.{part}"), spec);
            }
        }
        Some(Encoding::CompositeTensor(composite)) => {
            for (position, component) in composite.components.iter().enumerate() {
                flatten(format!("{key}.{position}"), component, specs)?;
            }
        }
    }
    Ok(())
}
