//! The expected values are TensorFlow 2.22's for the same seeds.

use flowstone_runtime::prelude::*;
use flowstone_runtime::testing::{Harness, assert_close, attrs};

macro_rules! tensors {
    ($($value:expr),*) => { vec![$(Tensor::from($value)),*] };
}

fn run(op: &str, attrs: Attrs, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let seeded =
        if op.starts_with("Stateless") { attrs } else { attrs.with("seed", 1).with("seed2", 2) };
    Harness::new(super::register).run(op, seeded, inputs)
}

#[test]
fn seeded_ops_give_tensorflows_numbers() {
    let (none, single, seed) = (Attrs::default, || attrs! { dtype: DType::F32 }, [1, 2]);
    #[rustfmt::skip]
    let cases: Vec<(&str, Attrs, Vec<Tensor>, Tensor)> = vec![
        ("RandomUniform", single(), tensors![[3]], [0.4063967f32, 0.8575996, 0.05539584].into()),
        ("RandomStandardNormal", attrs! { dtype: DType::F64 }, tensors![[3]], [0.5810588, -1.557429, 1.555897].into()),
        ("TruncatedNormal", single(), tensors![[5]], [-1.046779f32, 0.8397046, 1.235836, 0.3037427, 0.3886909].into()),
        ("RandomUniformInt", none(), tensors![[3], -5i64, 100i64], [89i64, 6, 52].into()),
        ("RandomShuffle", none(), tensors![[0, 1, 2, 3, 4]], [4, 0, 2, 1, 3].into()),
        ("Multinomial", none(), tensors![[[0f32, 1., 2.], [1., 0., 0.]], 3], [[1i64, 2, 1], [0, 2, 2]].into()),
        ("RandomGamma", none(), tensors![[2], [0.5f32, 1., 3.]],
            [[0.01443956f32, 0.2519131, 2.993794], [0.1910653, 0.3340418, 1.174447]].into()),
        ("RandomPoissonV2", none(), tensors![[3], [3f32, 50.]], [[2i64, 45], [2, 44], [5, 52]].into()),
        ("ParameterizedTruncatedNormal", none(), tensors![[3, 2], 0f32, 1f32, [-2f32, 0.1, 2.], [2f32, 0.3, 9.]],
            [[-1.046779f32, 0.8397046], [0.1824307, 0.1073262], [3.111451, 2.146959]].into()),
        ("StatelessRandomUniform", none(), tensors![[3], seed], [0.8440604f32, 0.1920453, 0.9962232].into()),
        ("StatelessRandomBinomial", none(), tensors![[3, 2], seed, [10f32, 200.], 0.7f32],
            [[5i64, 123], [5, 146], [5, 134]].into()),
        ("StatelessRandomGammaV2", none(), tensors![[2, 2], seed, [0.5f32, 3.]],
            [[0.06695361f32, 4.674579], [0.6282355, 3.350375]].into()),
        ("StatelessParameterizedTruncatedNormal", none(), tensors![[2, 2], seed, 0f32, 1f32, [-2f32, 2.], 9f32],
            [[0.5441101f32, 2.539302], [0.2073803, 2.925952]].into()),
        ("StatelessRandomNormalV2", none(), tensors![[3], [1u64], [2u64, 3], 1], [-0.5093819f32, 0.9748641, -2.13402].into()),
        ("StatelessShuffle", none(), tensors![[0, 1, 2, 3, 4], [1u64], [2u64, 3], 1], [4, 3, 0, 1, 2].into()),
    ];
    for (op, attrs, inputs, expected) in cases {
        println!("{op}");
        assert_close(&run(op, attrs, inputs).unwrap()[0], &expected, 1e-5);
    }
}

#[test]
fn candidate_samplers_give_tensorflows_classes() {
    let cases = [
        ("Uniform", [4i64, 1, 2], 0.6f32),
        ("LogUniform", [0, 1, 4], 0.7227454),
        ("LearnedUnigram", [4, 0, 2], 0.6),
        ("FixedUnigram", [4, 1, 3], 0.4358321),
    ];
    for (kind, sampled, expected_count) in cases {
        let attrs = attrs! { num_true: 1, num_sampled: 3, unique: true, range_max: 5, unigrams: [1f32, 2., 3., 4., 5.] };
        let outputs = run(&format!("{kind}CandidateSampler"), attrs, tensors![[[1i64]]]).unwrap();
        assert_eq!(outputs[0], sampled.into(), "{kind}");
        assert_close(&outputs[1], &[[expected_count]].into(), 1e-5);
    }
}

#[test]
fn bad_arguments_are_named() {
    let cases = [
        ("RandomUniformInt", tensors![[3], 5, 5], "Need minval < maxval"),
        ("StatelessRandomUniform", tensors![[3], [1, 2, 3]], "seed must have shape [2]"),
        ("StatelessRandomUniformV2", tensors![[3], [1u64], [2u64, 3], 2], "Unsupported algorithm"),
        ("StatelessRandomGammaV2", tensors![[2, 3], [1, 2], [1f32, 2.]], "must end with"),
        (
            "ParameterizedTruncatedNormal",
            tensors![[1], 0f32, 1f32, 2f32, 1f32],
            "Invalid parameters",
        ),
    ];
    for (op, inputs, message) in cases {
        let error = run(op, Attrs::default(), inputs).unwrap_err();
        assert!(error.message().contains(message), "{op}: {error}");
    }
}
