//! Attribute values, and typed access to them.

use std::fmt;

use flowstone_tensor::{Bytes, DType, PartialShape, Result, Shape, Tensor, error};

/// The value of a node's attribute.
#[derive(Clone, Debug, PartialEq)]
pub enum AttrValue {
    /// A byte string, usually text.
    String(Bytes),
    /// An integer.
    Int(i64),
    /// A real number.
    Float(f32),
    /// A flag.
    Bool(bool),
    /// A data type.
    Type(DType),
    /// A shape, perhaps partly unknown.
    Shape(PartialShape),
    /// A tensor.
    Tensor(Tensor),
    /// A function of the graph's library.
    Func(FuncRef),
    /// Inside a function: the value of the function's attribute of this name.
    Placeholder(String),
    /// Values of one kind.
    List(Vec<AttrValue>),
}

/// A function, and the attributes to call it with.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FuncRef {
    /// The function's name in the library.
    pub name: String,
    /// Values for the function's own attributes.
    pub attrs: Attrs,
}

impl FuncRef {
    /// A function that takes no attributes.
    pub fn new(name: impl Into<String>) -> FuncRef {
        FuncRef { name: name.into(), attrs: Attrs::default() }
    }
}

/// A node's attributes, sorted by name.
#[derive(Clone, Default, PartialEq)]
pub struct Attrs(Vec<(String, AttrValue)>);

impl Attrs {
    /// The untyped value, if there is one.
    pub fn value(&self, name: &str) -> Option<&AttrValue> {
        self.position(name).ok().map(|at| &self.0[at].1)
    }

    /// The value as a `T`; `INVALID_ARGUMENT` if it is missing or doesn't fit.
    pub fn get<'a, T: FromAttr<'a>>(&'a self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| error!(InvalidArgument, "attribute '{name}' is missing"))
    }

    /// The value as a `T`, if there is one.
    pub fn optional<'a, T: FromAttr<'a>>(&'a self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.value(name) else { return Ok(None) };
        T::from_attr(value).map(Some).ok_or_else(|| wrong_kind(name, &T::expected(), value))
    }

    /// Adds or replaces a value.
    pub fn set(&mut self, name: impl Into<String>, value: impl Into<AttrValue>) {
        let name = name.into();
        match self.position(&name) {
            Ok(at) => self.0[at].1 = value.into(),
            Err(at) => self.0.insert(at, (name, value.into())),
        }
    }

    /// These attributes and one more.
    pub fn with(mut self, name: impl Into<String>, value: impl Into<AttrValue>) -> Attrs {
        self.set(name, value);
        self
    }

    /// Takes a value out.
    pub fn remove(&mut self, name: &str) -> Option<AttrValue> {
        self.position(name).ok().map(|at| self.0.remove(at).1)
    }

    /// Names and values, in the order of the names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &AttrValue)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    /// The functions that these attributes name directly.
    pub fn functions(&self) -> impl Iterator<Item = &FuncRef> {
        let items = self.0.iter().flat_map(|(_, value)| value.items());
        items.filter_map(<&FuncRef>::from_attr)
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(key, _)| key.as_str().cmp(name))
    }
}

pub(crate) fn wrong_kind(name: &str, expected: &str, value: &AttrValue) -> flowstone_tensor::Error {
    error!(InvalidArgument, "attribute '{name}' must be {expected}, got {value:?}")
}

impl<K: Into<String>> FromIterator<(K, AttrValue)> for Attrs {
    fn from_iter<I: IntoIterator<Item = (K, AttrValue)>>(pairs: I) -> Attrs {
        let last_wins: std::collections::BTreeMap<_, _> =
            pairs.into_iter().map(|(name, value)| (name.into(), value)).collect();
        Attrs(last_wins.into_iter().collect())
    }
}

impl fmt::Debug for Attrs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl AttrValue {
    /// A list's items, or else the value alone.
    pub fn items(&self) -> &[AttrValue] {
        match self {
            AttrValue::List(items) => items,
            single => std::slice::from_ref(single),
        }
    }
}

/// A Rust type that an attribute can be read as.
pub trait FromAttr<'a>: Sized {
    /// What the attribute must be, for messages.
    fn expected() -> String;
    /// The value, if it fits.
    fn from_attr(value: &'a AttrValue) -> Option<Self>;
}

macro_rules! readable {
    ($($rust:ty, $expected:literal, $variant:ident($value:ident) => $read:expr;)*) => {$(
        impl<'a> FromAttr<'a> for $rust {
            fn expected() -> String {
                $expected.into()
            }

            fn from_attr(value: &'a AttrValue) -> Option<Self> {
                let AttrValue::$variant($value) = value else { return None };
                $read
            }
        }
    )*};
}

readable! {
    i64, "an integer", Int(v) => Some(*v);
    i32, "a 32-bit integer", Int(v) => (*v).try_into().ok();
    usize, "a non-negative integer", Int(v) => (*v).try_into().ok();
    f32, "a float", Float(v) => Some(*v);
    bool, "a bool", Bool(v) => Some(*v);
    DType, "a type", Type(v) => Some(*v);
    Bytes, "a string", String(v) => Some(v.clone());
    &'a str, "UTF-8 text", String(v) => str::from_utf8(v).ok();
    String, "UTF-8 text", String(v) => str::from_utf8(v).ok().map(Into::into);
    PartialShape, "a shape", Shape(v) => Some(v.clone());
    Shape, "a fully known shape", Shape(v) => v.to_shape();
    Tensor, "a tensor", Tensor(v) => Some(v.clone());
    FuncRef, "a function", Func(v) => Some(v.clone());
    &'a FuncRef, "a function", Func(v) => Some(v);
}

impl<'a, T: FromAttr<'a>> FromAttr<'a> for Vec<T> {
    fn expected() -> String {
        format!("a list, each item {}", T::expected())
    }

    fn from_attr(value: &'a AttrValue) -> Option<Self> {
        let AttrValue::List(items) = value else { return None };
        items.iter().map(T::from_attr).collect()
    }
}

macro_rules! writable {
    ($($rust:ty, $value:ident => $variant:ident($write:expr);)*) => {$(
        impl From<$rust> for AttrValue {
            fn from($value: $rust) -> AttrValue {
                AttrValue::$variant($write)
            }
        }
    )*};
}

writable! {
    i64, v => Int(v);
    i32, v => Int(v.into());
    usize, v => Int(v as i64);
    f32, v => Float(v);
    bool, v => Bool(v);
    DType, v => Type(v);
    Bytes, v => String(v);
    &str, v => String(Bytes::copy_from_slice(v.as_bytes()));
    String, v => String(v.into());
    PartialShape, v => Shape(v);
    Shape, v => Shape((&v).into());
    Tensor, v => Tensor(v);
    FuncRef, v => Func(v);
}

impl<T: Into<AttrValue>> From<Vec<T>> for AttrValue {
    fn from(items: Vec<T>) -> AttrValue {
        AttrValue::List(items.into_iter().map(Into::into).collect())
    }
}

impl<T: Into<AttrValue>, const N: usize> From<[T; N]> for AttrValue {
    fn from(items: [T; N]) -> AttrValue {
        Vec::from(items).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_does_not_fit_is_named() {
        let attrs = Attrs::default().with("strides", [1, -2]).with("padding", "SAME");
        assert_eq!(attrs.get("padding"), Ok("SAME"));
        assert_eq!(attrs.get("strides"), Ok(vec![1i64, -2]));
        let error = attrs.get::<Vec<usize>>("strides").unwrap_err();
        assert!(error.message().contains("'strides' must be a list, each item a non-negative"));
    }
}
