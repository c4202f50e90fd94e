//! Flowstone's errors as the exceptions of `flowstone.errors`.

use flowstone::Error;
use pyo3::prelude::*;

/// The result of a function that Python calls.
pub(crate) type Outcome<T> = Result<T, Failure>;

/// Either side's error, so that `?` works on both.
pub(crate) enum Failure {
    Status(Error),
    /// A name or a value that doesn't fit the graph.
    Argument(Error),
    Python(PyErr),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::Status(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Failure {
        Failure::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> PyErr {
        let (code, error) = match failure {
            Failure::Python(error) => return error,
            Failure::Status(error) => (Some(error.code() as i32), error),
            Failure::Argument(error) => (None, error),
        };
        Python::attach(|py| {
            let arguments = (code, error.to_string(), error.node());
            let made =
                py.import("flowstone.errors").and_then(|m| m.call_method1("_make", arguments));
            made.map_or_else(|cause| cause, PyErr::from_value)
        })
    }
}
