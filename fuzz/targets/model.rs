//! Loading a graph, meta graph or SavedModel, binary or text, and running what it computes.

#![no_main]

use flowstone::{Model, ModelOptions, Tensor, TensorSpec};
use flowstone_fuzz::{limited, scratch_file};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut options = ModelOptions::default();
    options.session = limited(data.len() % 4 != 0);
    let Ok(model) = Model::load_with(scratch_file("model", data), &options) else { return };
    let Ok(signature) = model.default_signature() else { return };
    let value = |spec: &TensorSpec| {
        let dims = spec.shape.dims().filter(|dims| dims.len() <= 5).unwrap_or_default();
        Tensor::zeros(spec.dtype, Vec::from_iter(dims.iter().map(|size| size.unwrap_or(2).min(8))))
    };
    let inputs =
        signature.inputs.iter().filter_map(|(key, spec)| Some((&**key, value(spec).ok()?)));
    let outputs: Vec<_> = signature.outputs.keys().map(String::as_str).collect();
    for _ in 0..2 {
        drop(model.run(inputs.clone(), &outputs));
    }
});
