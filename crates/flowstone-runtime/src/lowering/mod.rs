//! The small vocabulary in which ops describe themselves to the compiler.

mod recipe;

use flowstone_math::elementwise::{Binary, Unary};
use flowstone_math::reduce::Reduction;

pub use recipe::{Obstacle, Recipe};

/// What an op means, for fusing it or compiling it to native code. The op's kernel stays in charge
/// wherever the compiler declines, and for every error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lowering {
    /// Output `i` is input `i`, and no code is emitted. Of a V1 variable it shares the storage.
    Forward,
    /// Like `Forward`, but later writes to a variable must not show through.
    ReadNow,
    /// One operation on each element, with NumPy's broadcasting.
    Element(ElementOp),
    /// Work on f32 arrays that has a vectorised routine, and so can be fused.
    Vector(VectorOp),
}

/// An operation on f32 arrays. Its further arguments are the node's other inputs and attributes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum VectorOp {
    /// A function of each element.
    Map(Unary),
    /// A function of the elements of two arrays of one shape.
    Gradient(Binary),
    /// The first input to the power of the second.
    Pow,
    /// The sum, from left to right, of inputs of one shape.
    AddN,
    /// Adds a vector along the channel axis, which `data_format` may name.
    BiasAdd,
    /// A rectifier whose slope below zero is `alpha`.
    LeakyRelu,
    /// Limits the first input to between the other two, which are scalars or of its shape.
    Clip,
    /// A reduction over the axes in the second input, with `keep_dims`.
    Reduce(Reduction),
    /// The softmax along the last axis.
    Softmax,
    /// Cuts the second input into equal outputs, along the axis in the first.
    Split,
}

/// An operation on single elements, with TensorFlow's semantics. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum ElementOp {
    Add,
    Sub,
    Mul,
    /// Truncates integers.
    Div,
    FloorDiv,
    FloorMod,
    TruncateMod,
    Maximum,
    Minimum,
    SquaredDifference,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
    Equal,
    NotEqual,
    /// Logical on bool, and bitwise on integers; likewise `Or`, `Xor` and `Not`.
    And,
    Or,
    Xor,
    Not,
    Neg,
    Abs,
    Square,
    Sqrt,
    /// `condition`, `then`, `else`. `Select` itself matches a vector condition with the first axis.
    Select,
    /// To the output's type.
    Cast,
}
