//! The four types that this crate's arithmetic is compiled for. The rest are converted to them.

use std::borrow::Cow;

use num_traits::AsPrimitive;

use crate::prelude::*;

/// f32 for itself and the halves, f64, i128 for every integer type, and complex128.
pub(crate) trait Number: Copy + Default + PartialEq + Send + Sync + 'static {
    /// The elements of a tensor.
    fn read(tensor: &Tensor) -> Result<Cow<'_, [Self]>>;
    /// A tensor of these values. Integers wrap.
    fn write(values: &[Self], dtype: DType, shape: &[usize]) -> Result<Tensor>;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// The quotient, by a divisor that isn't zero.
    fn over(self, other: Self) -> Self;
    fn magnitude(self) -> f64;
    /// Whether `self < other`. Complex numbers have no order.
    fn is_below(self, other: Self) -> bool;

    fn conjugate(self) -> Self {
        self
    }
}

fn convert<A: Copy, B: Element>(
    values: &[A],
    shape: &[usize],
    f: impl Fn(A) -> B,
) -> Result<Tensor> {
    let mut tensor = Tensor::scratch(B::DTYPE, [values.len()])?;
    tensor.as_mut_slice()?.iter_mut().zip(values).for_each(|(to, &from)| *to = f(from));
    tensor.reshape(shape)
}

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Number for $float {
            fn read(tensor: &Tensor) -> Result<Cow<'_, [Self]>> {
                Ok(match tensor.dtype() {
                    <$float>::DTYPE => tensor.as_slice()?.into(),
                    _ => tensor.to_f64s()?.into_iter().map(|value| value as $float).collect(),
                })
            }

            fn write(values: &[Self], dtype: DType, shape: &[usize]) -> Result<Tensor> {
                dispatch!(dtype, float, T => convert(values, shape, AsPrimitive::<T>::as_))
            }

            fn plus(self, other: Self) -> Self {
                self + other
            }

            fn times(self, other: Self) -> Self {
                self * other
            }

            fn over(self, other: Self) -> Self {
                self / other
            }

            fn magnitude(self) -> f64 {
                self.abs().into()
            }

            fn is_below(self, other: Self) -> bool {
                self < other
            }
        }
    )*};
}

floats!(f32, f64);

impl Number for i128 {
    fn read(tensor: &Tensor) -> Result<Cow<'_, [Self]>> {
        Ok(
            dispatch!(tensor.dtype(), integer, T => tensor.as_slice::<T>()?.iter().map(|&value| i128::from(value)).collect()),
        )
    }

    fn write(values: &[Self], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        dispatch!(dtype.cell(), [u8, u16, u32, u64], T => convert(values, shape, |value| value as T))?.bitcast(dtype, shape)
    }

    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }

    fn over(self, other: Self) -> Self {
        self / other
    }

    fn magnitude(self) -> f64 {
        self.unsigned_abs() as f64
    }

    fn is_below(self, other: Self) -> bool {
        self < other
    }
}

impl Number for Complex64 {
    fn read(tensor: &Tensor) -> Result<Cow<'_, [Self]>> {
        Ok(match tensor.dtype() {
            DType::Complex128 => tensor.as_slice()?.into(),
            DType::Complex64 => tensor
                .as_slice::<Complex32>()?
                .iter()
                .map(|z| Complex::new(z.re.into(), z.im.into()))
                .collect(),
            _ => tensor.to_f64s()?.into_iter().map(Complex::from).collect(),
        })
    }

    /// A real type takes the real parts.
    fn write(values: &[Self], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        match dtype {
            DType::Complex128 => Tensor::from_slice(shape, values),
            DType::Complex64 => convert(values, shape, |z| Complex::new(z.re as f32, z.im as f32)),
            _ => {
                dispatch!(dtype, float, T => convert(values, shape, |z| AsPrimitive::<T>::as_(z.re)))
            }
        }
    }

    fn plus(self, other: Self) -> Self {
        self + other
    }

    fn times(self, other: Self) -> Self {
        self * other
    }

    fn over(self, other: Self) -> Self {
        self / other
    }

    fn magnitude(self) -> f64 {
        self.norm()
    }

    fn is_below(self, _: Self) -> bool {
        false
    }

    fn conjugate(self) -> Self {
        self.conj()
    }
}

/// Calls a function that is generic over a [`Number`] with the one that serves `dtype`.
macro_rules! with_number {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            DType::F16 | DType::BF16 | DType::F32 => $function::<f32>($($argument),*),
            DType::F64 => $function::<f64>($($argument),*),
            DType::Complex64 | DType::Complex128 => $function::<Complex64>($($argument),*),
            _ => $function::<i128>($($argument),*),
        }
    };
}
pub(crate) use with_number;

/// `len` zeros, or `RESOURCE_EXHAUSTED`.
pub(crate) fn zeros<T: Clone + Default>(len: usize) -> Result<Vec<T>> {
    let mut values = reserve(len)?;
    values.resize(len, T::default());
    Ok(values)
}
