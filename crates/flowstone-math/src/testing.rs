//! Inputs and comparisons for this crate's tests.

/// Repeatable values between -1 and 1.
pub(crate) fn noise(len: usize, seed: u64) -> Vec<f32> {
    let mut state = seed;
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(|_| next()).collect()
}

/// Allows an error of 1e-5 times the largest expected value.
#[track_caller]
pub(crate) fn assert_close(got: &[f32], want: &[f32], name: &str) {
    assert_eq!(got.len(), want.len(), "{name}");
    let tolerance = 1e-5 * want.iter().fold(1.0, |most, value| value.abs().max(most));
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        assert!(
            (got - want).abs() <= tolerance,
            "{name} on {:?}, at {index}: {got} for {want}",
            crate::simd::isa()
        );
    }
}

/// An axis with `pad` on both sides.
pub(crate) fn axis(
    input: usize,
    size: usize,
    stride: usize,
    dilation: usize,
    pad: usize,
) -> crate::window::Axis {
    let output = (input + 2 * pad - (size - 1) * dilation - 1) / stride + 1;
    crate::window::Axis { input, output, size, stride, dilation, pad }
}
