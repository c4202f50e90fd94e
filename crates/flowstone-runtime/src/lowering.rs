//! The small vocabulary in which ops describe themselves to the compiler.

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
    /// `condition`, `then`, `else`.
    Select,
    /// To the output's type.
    Cast,
}
