//! Element types, and sets of them.

use std::fmt;
use std::ops::BitOr;

use crate::{Bytes, ResourceHandle, Variant};

macro_rules! dtypes {
    ($($variant:ident = $number:literal, $name:literal, $stored:ty;)*) => {
        /// The type of a tensor's elements, numbered as in TensorFlow's `DataType`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[repr(u8)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant = $number,)*
        }

        impl DType {
            const ALL: &[DType] = &[$(DType::$variant,)*];

            /// The name that TensorFlow's Python API uses, such as `float32`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(DType::$variant => $name,)*
                }
            }

            /// The bytes that one element takes in a buffer.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(DType::$variant => size_of::<$stored>(),)*
                }
            }
        }
    };
}

dtypes! {
    Invalid = 0, "invalid", u8;
    F32 = 1, "float32", f32;
    F64 = 2, "float64", f64;
    I32 = 3, "int32", i32;
    U8 = 4, "uint8", u8;
    I16 = 5, "int16", i16;
    I8 = 6, "int8", i8;
    String = 7, "string", Bytes;
    Complex64 = 8, "complex64", [f32; 2];
    I64 = 9, "int64", i64;
    Bool = 10, "bool", bool;
    QI8 = 11, "qint8", i8;
    QU8 = 12, "quint8", u8;
    QI32 = 13, "qint32", i32;
    BF16 = 14, "bfloat16", u16;
    QI16 = 15, "qint16", i16;
    QU16 = 16, "quint16", u16;
    U16 = 17, "uint16", u16;
    Complex128 = 18, "complex128", [f64; 2];
    F16 = 19, "float16", u16;
    Resource = 20, "resource", ResourceHandle;
    Variant = 21, "variant", Variant;
    U32 = 22, "uint32", u32;
    U64 = 23, "uint64", u64;
}

impl DType {
    /// TensorFlow adds this to a type's number to mean a reference to it.
    pub const REF_OFFSET: i32 = 100;

    /// The type with this `DataType` number. A reference gives its base type, and a type that
    /// Flowstone lacks gives [`DType::Invalid`], which only fails once a run needs it.
    pub fn from_number(number: i32) -> DType {
        let base = if number > Self::REF_OFFSET { number - Self::REF_OFFSET } else { number };
        *usize::try_from(base).ok().and_then(|i| Self::ALL.get(i)).unwrap_or(&DType::Invalid)
    }

    /// The type with this [name](DType::name).
    pub fn from_name(name: &str) -> Option<DType> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name)
    }

    /// The `DataType` number.
    pub const fn number(self) -> i32 {
        self as i32
    }

    /// The type whose slices hold this one: quantised types are stored as integers.
    #[inline]
    pub const fn storage(self) -> DType {
        match self {
            DType::QI8 => DType::I8,
            DType::QU8 => DType::U8,
            DType::QI16 => DType::I16,
            DType::QU16 => DType::U16,
            DType::QI32 => DType::I32,
            other => other,
        }
    }

    /// Whether elements are plain bytes: numbers and bool.
    #[inline]
    pub const fn is_pod(self) -> bool {
        DTypes::POD.contains(self)
    }

    /// Whether this is a real floating-point type.
    pub const fn is_float(self) -> bool {
        DTypes::FLOAT.contains(self)
    }

    /// Whether this is a signed or unsigned integer type.
    pub const fn is_integer(self) -> bool {
        DTypes::INTEGER.contains(self)
    }

    /// Whether this is a complex type.
    pub const fn is_complex(self) -> bool {
        DTypes::COMPLEX.contains(self)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A set of element types, as a kernel or an attribute accepts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DTypes(u32);

impl DTypes {
    /// f16, bf16, f32 and f64.
    pub const FLOAT: DTypes = DTypes::of(&[DType::F16, DType::BF16, DType::F32, DType::F64]);
    /// Both complex types.
    pub const COMPLEX: DTypes = DTypes::of(&[DType::Complex64, DType::Complex128]);
    /// The signed integers.
    pub const SIGNED: DTypes = DTypes::of(&[DType::I8, DType::I16, DType::I32, DType::I64]);
    /// The unsigned integers.
    pub const UNSIGNED: DTypes = DTypes::of(&[DType::U8, DType::U16, DType::U32, DType::U64]);
    /// The quantised integers.
    pub const QUANTIZED: DTypes =
        DTypes::of(&[DType::QI8, DType::QU8, DType::QI16, DType::QU16, DType::QI32]);
    /// i32 and i64.
    pub const INDEX: DTypes = DTypes::of(&[DType::I32, DType::I64]);
    /// Signed and unsigned integers.
    pub const INTEGER: DTypes = DTypes::SIGNED.union(DTypes::UNSIGNED);
    /// Integers and floats.
    pub const REAL: DTypes = DTypes::INTEGER.union(DTypes::FLOAT);
    /// Integers, floats and complex numbers.
    pub const NUMBER: DTypes = DTypes::REAL.union(DTypes::COMPLEX);
    /// Numbers, quantised integers and bool.
    pub const POD: DTypes =
        DTypes::NUMBER.union(DTypes::QUANTIZED).union(DTypes::of(&[DType::Bool]));
    /// Every type that a tensor can have.
    pub const ALL: DTypes =
        DTypes::POD.union(DTypes::of(&[DType::String, DType::Resource, DType::Variant]));

    /// The set of these types.
    pub const fn of(dtypes: &[DType]) -> DTypes {
        match dtypes {
            [] => DTypes(0),
            [first, rest @ ..] => DTypes(1 << *first as u32 | DTypes::of(rest).0),
        }
    }

    /// The types in either set.
    pub const fn union(self, other: DTypes) -> DTypes {
        DTypes(self.0 | other.0)
    }

    /// Whether `dtype` is in the set.
    #[inline]
    pub const fn contains(self, dtype: DType) -> bool {
        self.0 >> dtype as u32 & 1 == 1
    }

    /// The members, in numeric order.
    pub fn iter(self) -> impl Iterator<Item = DType> {
        DType::ALL.iter().copied().filter(move |&dtype| self.contains(dtype))
    }
}

impl From<DType> for DTypes {
    fn from(dtype: DType) -> DTypes {
        DTypes::of(&[dtype])
    }
}

impl<T: Into<DTypes>> BitOr<T> for DTypes {
    type Output = DTypes;

    fn bitor(self, other: T) -> DTypes {
        self.union(other.into())
    }
}

impl fmt::Display for DTypes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{}}}", self.iter().map(DType::name).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Debug for DTypes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_names_round_trip() {
        for dtype in DTypes::ALL.iter() {
            assert_eq!(DType::from_number(dtype.number()), dtype);
            assert_eq!(DType::from_number(dtype.number() + DType::REF_OFFSET), dtype);
            assert_eq!(DType::from_name(dtype.name()), Some(dtype));
        }
        assert_eq!([-1, 24, 100, 999].map(DType::from_number), [DType::Invalid; 4]);
    }
}
