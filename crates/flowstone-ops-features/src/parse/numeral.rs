//! Numbers written as text.

use std::str::FromStr;

use num_traits::Float;

use crate::prelude::*;
use crate::text::trim;

pub(crate) fn register(registry: &mut Registry) {
    pure(registry, "StringToNumber", shapes::same, |node| {
        let dtype = node.output_dtype(0);
        kernel(move |ctx| {
            let texts = ctx.input(0).as_slice::<Bytes>()?;
            let fault = |at: usize| {
                error!(
                    InvalidArgument,
                    "StringToNumberOp could not correctly convert string: {}",
                    lossy(&texts[at])
                )
            };
            parse_all(dtype, ctx.input(0).shape(), &|at| Some(&texts[at]), &fault)
        })
    });
}

/// A tensor of the numbers in the `text` of each position, or zero where there is none.
pub(crate) fn parse_all<'a>(
    dtype: DType,
    shape: &Shape,
    text: &dyn Fn(usize) -> Option<&'a [u8]>,
    fault: &dyn Fn(usize) -> Error,
) -> Result<Tensor> {
    let mut output = Tensor::zeros(dtype, shape)?;
    macro_rules! fill {
        ($parse:expr) => {
            for (at, value) in output.as_mut_slice()?.iter_mut().enumerate() {
                if let Some(text) = text(at) {
                    *value = $parse(text).ok_or_else(|| fault(at))?;
                }
            }
        };
    }
    match dtype {
        DType::F32 | DType::F64 => dispatch!(dtype, [f32, f64], T => fill!(float::<T>)),
        _ => dispatch!(dtype, [i32, i64, u32, u64], T => fill!(integer::<T>)),
    }
    Ok(output)
}

/// A decimal integer, with any whitespace around it.
fn integer<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(trim(text)).ok()?.parse().ok()
}

/// A decimal or hexadecimal number, `inf` or `nan`, with any whitespace around it.
fn float<T: FromStr + Float>(text: &[u8]) -> Option<T> {
    let text = str::from_utf8(trim(text)).ok()?;
    text.parse().ok().or_else(|| T::from(hexadecimal(&text.to_ascii_lowercase())?))
}

fn hexadecimal(text: &str) -> Option<f64> {
    let sign = if text.starts_with('-') { -1.0 } else { 1.0 };
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text).strip_prefix("0x")?;
    let (digits, exponent) = digits.split_once('p').unwrap_or((digits, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let mut digits = whole.chars().chain(fraction.chars()).peekable();
    digits.peek()?;
    let value =
        digits.try_fold(0.0, |value, digit| Some(16.0 * value + f64::from(digit.to_digit(16)?)))?;
    Some(
        sign * value
            * (f64::from(exponent.parse::<i32>().ok()?) - 4.0 * fraction.len() as f64).exp2(),
    )
}
