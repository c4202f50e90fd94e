//! `TF_Status`, and the guards that keep panics from unwinding into C.

use std::panic::{AssertUnwindSafe, catch_unwind};

use flowstone_tensor::Error;

use crate::prelude::*;

#[derive(Default)]
pub(crate) struct TF_Status {
    code: c_int,
    message: Option<CString>,
}

/// A status argument.
pub(crate) type Status<'a> = Option<&'a mut TF_Status>;

/// Runs an entry point's body and sets `status`. On failure the result is null or zero.
#[inline]
pub(crate) fn report<T: Default>(status: Status<'_>, body: impl FnOnce() -> Result<T>) -> T {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(bug(&*panic)));
    if let Some(status) = status {
        status.set(result.as_ref().err());
    }
    result.unwrap_or_default()
}

/// Like [`report`], for an entry point without a status.
#[inline]
pub(crate) fn guard<T: Default>(body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_default()
}

#[cold]
fn bug(panic: &(dyn std::any::Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    error!(Internal, "a bug in Flowstone: {text}")
}

impl TF_Status {
    fn set(&mut self, error: Option<&Error>) {
        self.code = error.map_or(0, |error| error.code() as c_int);
        self.message = error.map(|error| c_string(&error.to_string()));
    }
}

#[unsafe(no_mangle)]
extern "C" fn TF_NewStatus() -> Box<TF_Status> {
    Box::default()
}

#[unsafe(no_mangle)]
extern "C" fn TF_DeleteStatus(_: Option<Box<TF_Status>>) {}

#[unsafe(no_mangle)]
extern "C" fn TF_SetStatus(status: &mut TF_Status, code: c_int, message: Text) {
    *status = TF_Status { code, message: (code != 0).then(|| c_string(&message.get())) };
}

#[unsafe(no_mangle)]
extern "C" fn TF_GetCode(status: &TF_Status) -> c_int {
    status.code
}

#[unsafe(no_mangle)]
extern "C" fn TF_Message(status: &TF_Status) -> *const c_char {
    status.message.as_deref().unwrap_or_default().as_ptr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_success_clears_it() {
        let mut status = TF_Status::default();
        assert_eq!(report::<c_int>(Some(&mut status), || panic!("at {}\0", 7)), 0);
        assert_eq!(
            (status.code, status.message.as_deref()),
            (13, Some(c"a bug in Flowstone: at 7\\0"))
        );
        assert_eq!(report(Some(&mut status), || Ok(5)), 5);
        assert_eq!((status.code, status.message), (0, None));
    }
}
