//! Each family of ops against answers worked out from its definition, or given by TensorFlow.

use flowstone_runtime::testing::{Harness, assert_close, attrs};

use crate::prelude::*;

/// 1, 2, 3 and so on.
fn ramp<const N: usize>(shape: [usize; N]) -> Tensor {
    let values: Vec<f32> = (1..=shape.iter().product::<usize>()).map(|n| n as f32).collect();
    filled(shape, &values)
}

/// Repeatable values between -1 and 1.
fn wave<const N: usize>(shape: [usize; N]) -> Tensor {
    crate::precision::map(&ramp(shape), DType::F32, |n: f32| (n * 1.7 + N as f32).sin()).unwrap()
}

fn filled<const N: usize>(shape: [usize; N], values: &[f32]) -> Tensor {
    Tensor::from_slice(shape, values).unwrap()
}

fn run(op: &str, attrs: Attrs, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    Harness::new(crate::register).run(op, attrs, inputs.to_vec())
}

fn window(size: i32, padding: &str) -> Attrs {
    attrs! { ksize: [1, size, size, 1], strides: [1, 1, 1, 1], padding: padding }
}

fn conv(padding: &str) -> Attrs {
    attrs! { strides: [1, 1, 1, 1], padding: padding }
}

#[test]
fn every_float_type_gives_the_defined_answer() {
    let (image, square) = (ramp([1, 2, 3, 1]), ramp([1, 2, 2, 1]));
    let einsum = |equation: &str, count: i32| attrs! { equation: equation, N: count };
    let cases = [
        ("MatMul", attrs! {}, vec![ramp([2, 2]), ramp([2, 1])], filled([2, 1], &[5., 11.])),
        (
            "MatMul",
            attrs! { transpose_a: true },
            vec![ramp([2, 2]), ramp([2, 1])],
            filled([2, 1], &[7., 10.]),
        ),
        ("MatMul", attrs! {}, vec![ramp([1, 0]), ramp([0, 2])], filled([1, 2], &[0., 0.])),
        (
            "BatchMatMulV2",
            attrs! { adj_y: true },
            vec![ramp([1, 2]), ramp([2, 1, 2])],
            filled([2, 1, 1], &[5., 11.]),
        ),
        ("Einsum", einsum("ii->", 1), vec![ramp([2, 2])], filled([], &[5.])),
        ("Einsum", einsum("i->ii", 1), vec![ramp([2])], filled([2, 2], &[1., 0., 0., 2.])),
        (
            "Conv2D",
            conv("VALID"),
            vec![image.clone(), ramp([2, 2, 1, 1])],
            filled([1, 1, 2, 1], &[37., 47.]),
        ),
        (
            "Conv2D",
            conv("VALID").with("data_format", "NCHW"),
            vec![ramp([1, 2, 1, 2]), ramp([1, 1, 2, 2])],
            filled([1, 2, 1, 2], &[10., 14., 14., 20.]),
        ),
        (
            "DepthwiseConv2dNative",
            conv("SAME"),
            vec![ramp([1, 1, 1, 2]), ramp([1, 1, 2, 2])],
            filled([1, 1, 1, 4], &[1., 2., 6., 8.]),
        ),
        (
            "Conv2DBackpropInputV2",
            conv("VALID"),
            vec![ramp([1, 1, 3, 1]), ramp([1, 2, 1, 1]), ramp([1, 1, 2, 1])],
            filled([1, 1, 3, 1], &[1., 4., 4.]),
        ),
        (
            "Conv2DBackpropFilterV2",
            conv("VALID"),
            vec![ramp([1, 1, 3, 1]), ramp([1, 2, 1, 1]), ramp([1, 1, 2, 1])],
            filled([1, 2, 1, 1], &[5., 8.]),
        ),
        (
            "Dilation2D",
            conv("VALID").with("rates", [1, 1, 1, 1]),
            vec![image.clone(), ramp([2, 2, 1])],
            filled([1, 1, 2, 1], &[9., 10.]),
        ),
        ("MaxPool", window(2, "VALID"), vec![image.clone()], filled([1, 1, 2, 1], &[5., 6.])),
        (
            "AvgPool",
            window(2, "SAME"),
            vec![square.clone()],
            filled([1, 2, 2, 1], &[2.5, 3., 3.5, 4.]),
        ),
        (
            "MaxPoolGrad",
            window(2, "SAME"),
            vec![square.clone(), square.clone(), square.clone()],
            filled([1, 2, 2, 1], &[0., 0., 0., 10.]),
        ),
    ];
    for (op, attrs, inputs, expected) in cases {
        for dtype in DTypes::FLOAT.iter() {
            let inputs: Vec<Tensor> = inputs.iter().map(|x| convert(x, dtype).unwrap()).collect();
            let got =
                run(op, attrs.clone(), &inputs).unwrap_or_else(|error| panic!("{op}: {error}"));
            assert_eq!(got[0], convert(&expected, dtype).unwrap(), "{op} on {dtype}");
        }
    }
}

#[test]
fn integers_wrap_and_adjoints_conjugate() {
    let bytes = [Tensor::from([[200u8, 1]]), Tensor::from([[2u8], [3]])];
    assert_eq!(run("MatMul", attrs! {}, &bytes).unwrap(), [Tensor::from([[147u8]])]);
    let i = Tensor::from([[Complex32::new(0.0, 1.0)]]);
    let got = run("BatchMatMulV2", attrs! { adj_x: true }, &[i.clone(), i]).unwrap();
    assert_eq!(got, [Tensor::from([[Complex32::new(1.0, 0.0)]])]);
}

#[test]
fn bad_inputs_get_tensorflows_codes() {
    use Code::{InvalidArgument, Unimplemented};
    let image = ramp([1, 2, 2, 3]);
    let argmax = Tensor::from_i64s(DType::I64, [1, 1, 1, 3], &[0, 1, 12]).unwrap();
    let cases = [
        ("MatMul", attrs! {}, vec![ramp([2, 3]), ramp([2, 3])], InvalidArgument),
        ("MatMul", attrs! {}, vec![ramp([3]), ramp([3, 1])], InvalidArgument),
        ("BatchMatMul", attrs! {}, vec![ramp([2, 1, 1]), ramp([1, 1, 1])], InvalidArgument),
        ("Einsum", attrs! { equation: "ii->i", N: 1 }, vec![ramp([2, 3])], InvalidArgument),
        ("Einsum", attrs! { equation: "i->j", N: 1 }, vec![ramp([2])], InvalidArgument),
        ("Conv2D", conv("VALID"), vec![image.clone(), ramp([1, 1, 2, 2])], InvalidArgument),
        ("Conv2D", conv("VALID"), vec![image.clone(), ramp([4, 4, 3, 1])], InvalidArgument),
        (
            "Conv2D",
            conv("SAME").with("strides", [1, 0, 1, 1]),
            vec![image.clone(), ramp([1, 1, 3, 1])],
            InvalidArgument,
        ),
        (
            "Conv2D",
            conv("SAME").with("strides", [2, 1, 1, 1]),
            vec![image.clone(), ramp([1, 1, 3, 1])],
            Unimplemented,
        ),
        (
            "AvgPool",
            window(1, "SAME").with("ksize", [1, 1, 1, 3]),
            vec![image.clone()],
            Unimplemented,
        ),
        (
            "MaxPoolGradWithArgmax",
            window(2, "VALID"),
            vec![image.clone(), ramp([1, 1, 1, 3]), argmax],
            InvalidArgument,
        ),
        (
            "FusedBatchNorm",
            attrs! {},
            vec![image, ramp([2]), ramp([3]), ramp([3]), ramp([3])],
            InvalidArgument,
        ),
    ];
    for (op, attrs, inputs, code) in cases {
        assert_eq!(run(op, attrs, &inputs).map_err(|error| error.code()), Err(code), "{op}");
    }
}

#[test]
fn batch_norm_reports_the_unbiased_variance() {
    let inputs = [ramp([1, 1, 2, 1]), [2f32].into(), [1f32].into(), ramp([0]), ramp([0])];
    let got = run("FusedBatchNorm", attrs! { epsilon: 0f32 }, &inputs).unwrap();
    let statistics = [1.5f32, 0.5, 1.5, 0.25].map(|value| Tensor::from([value]));
    assert_eq!((&got[0], &got[1..]), (&filled([1, 1, 2, 1], &[-1., 3.]), &statistics[..]));
}

#[test]
fn fractional_windows_cover_the_image() {
    for pseudo_random in [false, true] {
        let attrs = attrs! { pooling_ratio: [1f32, 1.0, 2.3, 1.0], pseudo_random: pseudo_random };
        let got = run("FractionalMaxPool", attrs, &[ramp([1, 1, 23, 1])]).unwrap();
        let edges = got[2].to_f64s().unwrap();
        assert!(
            edges.windows(2).all(|pair| (2.0..=3.0).contains(&(pair[1] - pair[0]))),
            "{edges:?}"
        );
        assert_eq!((got[0].to_f64s().unwrap(), edges.last()), (edges[1..].to_vec(), Some(&23.0)));
    }
}

/// The gradient of the sum of output `output`, weighted by `seed`, by central differences.
fn numeric_gradient(
    op: &str,
    attrs: &Attrs,
    inputs: &[Tensor],
    [input, output]: [usize; 2],
    seed: &Tensor,
) -> Tensor {
    let total = |at: usize, change: f32| {
        let mut inputs = inputs.to_vec();
        inputs[input].as_mut_slice::<f32>().unwrap()[at] += change;
        let values = run(op, attrs.clone(), &inputs).unwrap()[output].to_f64s().unwrap();
        values.iter().zip(seed.to_f64s().unwrap()).map(|(value, seed)| value * seed).sum::<f64>()
    };
    let slope = |at| ((total(at, 0.01) - total(at, -0.01)) / 0.02) as f32;
    Tensor::from_slice(
        inputs[input].shape(),
        &(0..inputs[input].len()).map(slope).collect::<Vec<_>>(),
    )
    .unwrap()
}

#[test]
fn recurrent_gradients_match_differences() {
    let attrs = attrs! { use_peephole: true };
    let mut inputs =
        vec![Tensor::scalar(3i64), wave([3, 2, 1]), wave([2, 2]), wave([2, 2]), wave([3, 8])];
    inputs.extend([wave([2]), wave([2]), wave([2]), wave([8])]);
    let (outputs, seed) = (run("BlockLSTMV2", attrs.clone(), &inputs).unwrap(), wave([3, 2, 2]));
    let seeds = vec![Tensor::zeros(DType::F32, [3, 2, 2]).unwrap(), seed.clone()];
    let got =
        run("BlockLSTMGradV2", attrs.clone(), &[inputs.clone(), outputs, seeds].concat()).unwrap();
    for (index, got) in got.iter().enumerate() {
        assert_close(
            got,
            &numeric_gradient("BlockLSTMV2", &attrs, &inputs, [index + 1, 6], &seed),
            1e-3,
        );
    }

    let inputs = [wave([2, 1]), wave([2, 2]), wave([3, 4]), wave([3, 2]), wave([4]), wave([2])];
    let (mut saved, seed) = (run("GRUBlockCell", attrs! {}, &inputs).unwrap(), wave([2, 2]));
    saved[3] = seed.clone();
    let got = run("GRUBlockCellGrad", attrs! {}, &[&inputs[..], &saved].concat()).unwrap();
    for (index, got) in got[..2].iter().enumerate() {
        assert_close(
            got,
            &numeric_gradient("GRUBlockCell", &attrs! {}, &inputs, [index, 3], &seed),
            1e-3,
        );
    }
}

#[test]
fn normalisation_gradients_match_differences() {
    let (x, seed) = (wave([1, 2, 2, 3]), ramp([1, 2, 2, 3]));
    let inputs = [x.clone(), ramp([3]), wave([3]), ramp([0]), ramp([0])];
    let saved = run("FusedBatchNorm", attrs! {}, &inputs).unwrap();
    let arguments = [seed.clone(), x.clone(), ramp([3]), saved[3].clone(), saved[4].clone()];
    for (index, got) in
        run("FusedBatchNormGrad", attrs! {}, &arguments).unwrap()[..3].iter().enumerate()
    {
        assert_close(
            got,
            &numeric_gradient("FusedBatchNorm", &attrs! {}, &inputs, [index, 0], &seed),
            1e-2,
        );
    }

    let (attrs, inputs) = (attrs! { depth_radius: 1 }, [x.clone()]);
    let y = run("LRN", attrs.clone(), &inputs).unwrap().remove(0);
    let got = run("LRNGrad", attrs.clone(), &[seed.clone(), x, y]).unwrap();
    assert_close(&got[0], &numeric_gradient("LRN", &attrs, &inputs, [0, 0], &seed), 1e-2);
}
