//! Errors that carry TensorFlow's status codes.

use std::{fmt, io};

/// The result of anything that can fail in Flowstone.
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! codes {
    ($($variant:ident = $number:literal, $name:literal, $doc:literal;)*) => {
        /// A TensorFlow status code, numbered as in its C API.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Code {
            $(#[doc = $doc] $variant = $number,)*
        }

        impl Code {
            /// The code with this number; 0 (OK) has none.
            pub fn from_number(number: i32) -> Option<Code> {
                match number {
                    $($number => Some(Code::$variant),)*
                    _ => None,
                }
            }

            /// TensorFlow's spelling, such as `OUT_OF_RANGE`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Code::$variant => $name,)*
                }
            }
        }
    };
}

codes! {
    Cancelled = 1, "CANCELLED", "The caller cancelled the work.";
    Unknown = 2, "UNKNOWN", "No other code fits.";
    InvalidArgument = 3, "INVALID_ARGUMENT", "A graph, attribute or input is wrong in itself.";
    DeadlineExceeded = 4, "DEADLINE_EXCEEDED", "A timeout passed.";
    NotFound = 5, "NOT_FOUND", "A file, node or resource does not exist.";
    AlreadyExists = 6, "ALREADY_EXISTS", "Something to be created exists.";
    PermissionDenied = 7, "PERMISSION_DENIED", "Access is not allowed.";
    ResourceExhausted = 8, "RESOURCE_EXHAUSTED", "Memory, disk or a stated limit ran out.";
    FailedPrecondition = 9, "FAILED_PRECONDITION", "The state is not ready, as with an uninitialised variable.";
    Aborted = 10, "ABORTED", "Concurrent work got in the way.";
    OutOfRange = 11, "OUT_OF_RANGE", "The input has ended.";
    Unimplemented = 12, "UNIMPLEMENTED", "The op or feature is not supported.";
    Internal = 13, "INTERNAL", "An invariant is broken.";
    Unavailable = 14, "UNAVAILABLE", "A retry may succeed.";
    DataLoss = 15, "DATA_LOSS", "Stored data is truncated or corrupt.";
    Unauthenticated = 16, "UNAUTHENTICATED", "Credentials are missing.";
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A status code, a message, and the node that failed, if one did.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    code: Code,
    message: String,
    node: Option<String>,
}

impl Error {
    /// An error with this code and message.
    #[cold]
    pub fn new(code: Code, message: impl Into<String>) -> Error {
        Error(Box::new(Details { code, message: message.into(), node: None }))
    }

    #[doc(hidden)]
    #[cold]
    #[inline(never)]
    pub fn formatted(code: Code, message: fmt::Arguments<'_>) -> Error {
        Error::new(code, fmt::format(message))
    }

    /// A failed file operation; `subject` names the file.
    pub fn io(subject: impl fmt::Display, error: &io::Error) -> Error {
        use io::ErrorKind as Kind;
        let code = match error.kind() {
            Kind::NotFound => Code::NotFound,
            Kind::PermissionDenied | Kind::ReadOnlyFilesystem => Code::PermissionDenied,
            Kind::AlreadyExists => Code::AlreadyExists,
            Kind::StorageFull | Kind::QuotaExceeded | Kind::FileTooLarge | Kind::OutOfMemory => {
                Code::ResourceExhausted
            }
            Kind::IsADirectory | Kind::NotADirectory | Kind::DirectoryNotEmpty => {
                Code::FailedPrecondition
            }
            Kind::UnexpectedEof | Kind::InvalidData => Code::DataLoss,
            Kind::InvalidInput | Kind::InvalidFilename => Code::InvalidArgument,
            _ => Code::Unknown,
        };
        Error::new(code, format!("{subject}: {error}"))
    }

    /// The status code.
    pub fn code(&self) -> Code {
        self.0.code
    }

    /// What went wrong, without the code or the node.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The name of the node that failed.
    pub fn node(&self) -> Option<&str> {
        self.0.node.as_deref()
    }

    /// Puts `context` and a colon before the message.
    pub fn context(mut self, context: impl fmt::Display) -> Error {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Adds a line after the message.
    pub fn note(mut self, note: impl fmt::Display) -> Error {
        self.0.message = format!("{}\n{note}", self.0.message);
        self
    }

    /// The same error under another code.
    pub fn with_code(mut self, code: Code) -> Error {
        self.0.code = code;
        self
    }

    /// Blames a node, unless one is blamed already: the innermost is the useful one.
    pub fn at_node(mut self, node: &str) -> Error {
        self.0.node.get_or_insert_with(|| node.to_owned());
        self
    }
}

/// The message and the node, the latter in the form that TensorFlow's clients parse.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())?;
        self.node().map_or(Ok(()), |node| write!(f, "\n\t [[{{{{node {node}}}}}]]"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {self}", self.code())
    }
}

impl std::error::Error for Error {}

/// Makes an [`Error`]: `error!(NotFound, "no table {name}")`.
#[macro_export]
macro_rules! error {
    ($code:ident, $($message:tt)+) => {
        $crate::Error::formatted($crate::Code::$code, format_args!($($message)+))
    };
}

/// Returns an [`Error`]: `bail!(OutOfRange, "end of {file}")`.
#[macro_export]
macro_rules! bail {
    ($code:ident, $($message:tt)+) => {
        return Err($crate::error!($code, $($message)+))
    };
}

/// Returns `INVALID_ARGUMENT` unless a condition holds: `ensure!(rank == 2, "got rank {rank}")`.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::bail!(InvalidArgument, $($message)+);
        }
    }};
}

#[cfg(test)]
mod tests {
    #[test]
    fn keeps_the_innermost_node() {
        let error = error!(OutOfRange, "ended at {}", 3).at_node("inner").at_node("outer");
        assert_eq!(format!("{error:?}"), "OUT_OF_RANGE: ended at 3\n\t [[{{node inner}}]]");
    }
}
