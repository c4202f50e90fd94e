//! `TF_Buffer`: bytes and the function that frees them.

use crate::prelude::*;

/// Clients read and set the fields themselves.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct TF_Buffer {
    data: *const c_void,
    length: usize,
    deallocator: Option<unsafe extern "C" fn(*mut c_void, usize)>,
}

impl TF_Buffer {
    /// A buffer that owns `bytes`.
    pub(crate) fn new(bytes: Vec<u8>) -> TF_Buffer {
        unsafe extern "C" fn free(data: *mut c_void, length: usize) {
            drop(Box::from_raw(ptr::slice_from_raw_parts_mut(data.cast::<u8>(), length)));
        }
        let length = bytes.len();
        let data = Box::into_raw(bytes.into_boxed_slice()).cast();
        TF_Buffer { data, length, deallocator: Some(free) }
    }

    pub(crate) fn contents(&self) -> &[u8] {
        // SAFETY: whoever set the fields vouches for them.
        unsafe { slice(self.data.cast(), self.length) }
    }

    /// Puts a result in a caller's buffer.
    pub(crate) fn set(&mut self, bytes: Vec<u8>) -> Result<()> {
        ensure!(self.data.is_null(), "Passing non-empty TF_Buffer is invalid");
        *self = TF_Buffer::new(bytes);
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn TF_NewBuffer() -> Box<TF_Buffer> {
    Box::default()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TF_NewBufferFromString(data: *const u8, length: usize) -> Box<TF_Buffer> {
    Box::new(TF_Buffer::new(slice(data, length).to_vec()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TF_DeleteBuffer(buffer: Option<Box<TF_Buffer>>) {
    if let Some(TF_Buffer { data, length, deallocator: Some(free) }) = buffer.as_deref() {
        free(data.cast_mut(), *length);
    }
}

#[unsafe(no_mangle)]
extern "C" fn TF_GetBuffer(buffer: &TF_Buffer) -> TF_Buffer {
    *buffer
}
