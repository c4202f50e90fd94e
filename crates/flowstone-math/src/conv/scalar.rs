//! Convolution by its definition: for types other than `f32`, and as the twin to test against.

use super::Convolution;
use crate::gemm::Scalar;
use crate::pool;

/// Calls `body` with the indices of an input, of the weights that it meets, and of their outputs,
/// the last counted from the start of `rows`. The weights and outputs are a group wide.
#[inline(always)]
fn for_each_term(
    conv: &Convolution,
    rows: std::ops::Range<usize>,
    mut body: impl FnMut(usize, usize, usize),
) {
    let (inputs, outputs) = (conv.inputs / conv.groups, conv.outputs / conv.groups);
    conv.window.visit(rows, |pixel, taps| {
        for tap in taps {
            for group in 0..conv.groups {
                for channel in 0..inputs {
                    let input = tap.pixel * conv.inputs + group * inputs + channel;
                    let weights = (tap.index * inputs + channel) * conv.outputs + group * outputs;
                    body(input, weights, pixel * conv.outputs + group * outputs);
                }
            }
        }
    });
}

#[inline(always)]
fn add_multiple<T: Scalar>(sums: &mut [T], factor: T, values: &[T]) {
    sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum = sum.add_product(factor, value));
}

/// Adds the convolution of `input` and `filter` to `out`.
pub fn add_convolution<T: Scalar>(conv: &Convolution, input: &[T], filter: &[T], out: &mut [T]) {
    conv.check(input.len(), filter.len(), out.len());
    if conv.is_vacuous() {
        return;
    }
    let (row_len, width) = (conv.window.axes[2].output * conv.outputs, conv.outputs / conv.groups);
    pool::for_each_rows(out, row_len, row_len.saturating_mul(conv.patch_len()), &|first, out| {
        for_each_term(conv, first..first + out.len() / row_len, |i, w, o| {
            add_multiple(&mut out[o..o + width], input[i], &filter[w..]);
        });
    });
}

/// Adds to `out` the gradient with respect to the input, given that of the output.
pub fn add_input_gradient<T: Scalar>(
    conv: &Convolution,
    filter: &[T],
    gradient: &[T],
    out: &mut [T],
) {
    conv.check(out.len(), filter.len(), gradient.len());
    if conv.is_vacuous() {
        return;
    }
    let (image, width) = (conv.with_batch(1), conv.outputs / conv.groups);
    pool::for_each_rows(
        out,
        image.input_len(),
        image.output_len().saturating_mul(conv.patch_len()),
        &|first, out| {
            let (part, gradient) = (
                conv.with_batch(out.len() / image.input_len()),
                &gradient[first * image.output_len()..],
            );
            for_each_term(&part, 0..part.window.output_rows(), |i, w, o| {
                let terms = filter[w..w + width].iter().zip(&gradient[o..]);
                out[i] = terms
                    .fold(out[i], |sum, (&weight, &gradient)| sum.add_product(weight, gradient));
            });
        },
    );
}

/// Adds to `out` the gradient with respect to the filter, given that of the output.
pub fn add_filter_gradient<T: Scalar>(
    conv: &Convolution,
    input: &[T],
    gradient: &[T],
    out: &mut [T],
) {
    conv.check(input.len(), out.len(), gradient.len());
    if conv.is_vacuous() {
        return;
    }
    let width = conv.outputs / conv.groups;
    for_each_term(conv, 0..conv.window.output_rows(), |i, w, o| {
        add_multiple(&mut out[w..w + width], input[i], &gradient[o..]);
    });
}
