//! Shorthand that the rules share. Shapes and axes are int32 throughout.

pub(super) use flowstone_runtime::attrs;
pub(super) use flowstone_runtime::gradient::{Backward, Term};
use flowstone_runtime::graph::OpSchema;
pub(super) use flowstone_runtime::prelude::*;

pub(super) use super::Entry;

/// An op that takes over those of the node's attributes that it also has, apart from types.
pub(super) fn alike<'a>(n: &'a Backward, op: &str, inputs: &[Term<'a>]) -> Term<'a> {
    let declared = OpSchema::builtin(op).map_or(&[][..], |schema| &schema.attrs);
    let own =
        declared.iter().filter_map(|def| Some((&def.name, n.attrs().value(&def.name)?.clone())));
    n.build(op, own.filter(|(_, value)| !matches!(value, AttrValue::Type(_))).collect(), inputs)
}

/// The gradients of all outputs.
pub(super) fn all_gradients(n: &Backward) -> Vec<Term<'_>> {
    (0..n.output_types().len()).map(|index| n.gradient(index)).collect()
}

/// Scalars, or arrays of one shape, along a new first axis.
pub(super) fn stack<'a>(parts: &[Term<'a>]) -> Term<'a> {
    parts[0].with("Pack", &parts[1..])
}

pub(super) trait Formula<'a>: Sized + Copy {
    fn term(self) -> Term<'a>;

    fn int(self, value: i32) -> Term<'a> {
        self.term().node().constant(value)
    }

    fn shape(self) -> Term<'a> {
        let this = self.term();
        this.then(if this.dtype() == DType::Resource { "VariableShape" } else { "Shape" })
    }

    fn rank(self) -> Term<'a> {
        self.shape().then("Size")
    }

    /// The size of an axis, which may count from the end.
    fn dim(self, axis: i32) -> Term<'a> {
        self.shape().take(self.int(axis).modulo(self.rank()))
    }

    fn cast(self, dtype: DType) -> Term<'a> {
        let this = self.term();
        if this.dtype() == dtype {
            this
        } else {
            this.node().build("Cast", attrs! { DstT: dtype }, &[this])
        }
    }

    fn int32(self) -> Term<'a> {
        self.cast(DType::I32)
    }

    fn conj(self) -> Term<'a> {
        let this = self.term();
        if this.dtype().is_complex() { this.then("Conj") } else { this }
    }

    fn modulo(self, divisor: Term<'a>) -> Term<'a> {
        self.term().with("FloorMod", &[divisor])
    }

    fn reshape(self, shape: Term<'a>) -> Term<'a> {
        self.term().with("Reshape", &[shape])
    }

    fn flat(self) -> Term<'a> {
        self.reshape(self.term().node().constant([-1]))
    }

    fn unsqueeze(self, axis: i32) -> Term<'a> {
        self.term().with("ExpandDims", &[self.int(axis)])
    }

    /// The rows at `indices`.
    fn take(self, indices: Term<'a>) -> Term<'a> {
        self.term().with("GatherV2", &[indices, self.int(0)])
    }

    /// The rows from `start` up to `end`; negative ones count from the end.
    fn span(self, start: Term<'a>, end: Term<'a>) -> Term<'a> {
        self.term()
            .with("StridedSlice", &[start.flat(), end.flat(), self.term().node().constant([1])])
    }

    /// The rows from `start` on.
    fn tail(self, start: Term<'a>) -> Term<'a> {
        self.span(start, self.int(i32::MAX))
    }

    /// The product of a vector.
    fn product(self) -> Term<'a> {
        self.term().with("Prod", &[self.int(0)])
    }

    /// `[0, 1, ..]`, up to this scalar.
    fn iota(self) -> Term<'a> {
        self.int(0).with("Range", &[self.term(), self.int(1)])
    }

    /// A reduction that keeps the rank.
    fn reduce(self, op: &str, axes: Term<'a>) -> Term<'a> {
        axes.node().build(op, attrs! { keep_dims: true }, &[self.term(), axes])
    }

    /// This where `condition` holds, and zero elsewhere.
    fn only(self, condition: Term<'a>) -> Term<'a> {
        condition.with("SelectV2", &[self.term(), self.term().number(0.0)])
    }

    /// This, summed over the axes along which `operand` was broadcast.
    fn unbroadcast(self, operand: Term<'a>) -> Term<'a> {
        let axes = operand.shape().with("BroadcastGradientArgs", &[self.shape()]);
        self.term().with("Sum", &[axes]).reshape(operand.shape())
    }
}

impl<'a> Formula<'a> for Term<'a> {
    fn term(self) -> Term<'a> {
        self
    }
}
