//! `TF_TString`, an element of a string tensor. Clients compile TensorFlow's inline functions
//! over its bytes, so its layout and its use of `malloc` are fixed.

use crate::prelude::*;

const _: () = assert!(cfg!(target_endian = "little"), "the kind is read from the first byte");

/// The two low bits of the first byte are the kind, and the bits above them are the size.
#[repr(C)]
pub(crate) struct TF_TString([usize; 3]);

/// One byte of size, then the text and a zero byte.
const SMALL: usize = 0;
/// Size, capacity, and a pointer from `malloc`.
const LARGE: usize = 1;
/// A 32-bit size, then the text's 32-bit offset from the string itself.
const OFFSET: usize = 2;
/// Size, then a pointer to someone else's memory.
const VIEW: usize = 3;

const SMALL_CAPACITY: usize = size_of::<TF_TString>() - 2;

impl TF_TString {
    pub(crate) fn new(text: &[u8]) -> TF_TString {
        let mut string = TF_TString([text.len() << 2, 0, 0]);
        // SAFETY: the destination has room for the text and a zero byte.
        unsafe {
            let mut start = string.0.as_mut_ptr().cast::<u8>().add(1);
            if text.len() > SMALL_CAPACITY {
                let room = (text.len() + 1).next_multiple_of(16);
                start = libc::malloc(room).cast();
                if start.is_null() {
                    std::alloc::handle_alloc_error(std::alloc::Layout::for_value(text));
                }
                string.0 = [text.len() << 2 | LARGE, room - 1, start.expose_provenance()];
            }
            start.copy_from_nonoverlapping(text.as_ptr(), text.len());
            start.add(text.len()).write(0);
        }
        string
    }

    fn kind(&self) -> usize {
        self.0[0] & 3
    }

    /// Where the text starts, and its size.
    fn parts(&self) -> (*const u8, usize) {
        let (own, [head, second, third]) = (ptr::from_ref(self).cast::<u8>(), self.0);
        match self.kind() {
            SMALL => (own.wrapping_add(1), usize::from(head as u8 >> 2)),
            LARGE => (ptr::with_exposed_provenance(third), head >> 2),
            OFFSET => {
                // SAFETY: the string is at least two 32-bit words long.
                let offset = unsafe { own.cast::<u32>().add(1).read() };
                (own.wrapping_add(offset as usize), head as u32 as usize >> 2)
            }
            _ => (ptr::with_exposed_provenance(second), head >> 2),
        }
    }

    pub(crate) fn text(&self) -> &[u8] {
        let (start, size) = self.parts();
        // SAFETY: an initialised string describes valid memory.
        unsafe { slice(start, size) }
    }
}

impl Drop for TF_TString {
    fn drop(&mut self) {
        if self.kind() == LARGE {
            // SAFETY: a large string owns its pointer, which is from `malloc`.
            unsafe { libc::free(self.parts().0.cast_mut().cast()) };
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TF_StringInit(string: *mut TF_TString) {
    string.write(TF_TString::new(&[]));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TF_StringCopy(string: *mut TF_TString, text: *const u8, size: usize) {
    *string = TF_TString::new(slice(text, size));
}

#[unsafe(no_mangle)]
extern "C" fn TF_StringAssignView(string: &mut TF_TString, text: *const u8, size: usize) {
    *string = TF_TString([size << 2 | VIEW, text.expose_provenance(), 0]);
}

#[unsafe(no_mangle)]
extern "C" fn TF_StringGetDataPointer(string: &TF_TString) -> *const u8 {
    string.parts().0
}

#[unsafe(no_mangle)]
extern "C" fn TF_StringGetType(string: &TF_TString) -> c_int {
    string.kind() as c_int
}

#[unsafe(no_mangle)]
extern "C" fn TF_StringGetSize(string: &TF_TString) -> usize {
    string.parts().1
}

#[unsafe(no_mangle)]
extern "C" fn TF_StringGetCapacity(string: &TF_TString) -> usize {
    match string.kind() {
        SMALL => SMALL_CAPACITY,
        LARGE => string.0[1],
        _ => 0,
    }
}

#[unsafe(no_mangle)]
extern "C" fn TF_StringDealloc(string: &mut TF_TString) {
    *string = TF_TString::new(&[]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_reads_back() {
        for (size, kind) in [(0, SMALL), (SMALL_CAPACITY, SMALL), (SMALL_CAPACITY + 1, LARGE)] {
            let (text, mut string) = (vec![b'x'; size], TF_TString::new(&vec![b'x'; size]));
            assert_eq!((string.text(), string.kind()), (&text[..], kind));
            assert!(TF_StringGetCapacity(&string) >= size);
            TF_StringAssignView(&mut string, text.as_ptr(), size);
            assert_eq!((string.text(), string.kind()), (&text[..], VIEW));
        }
        let offset = TF_TString([8 << 32 | 2 << 2 | OFFSET, usize::from_le_bytes(*b"hi------"), 0]);
        assert_eq!(offset.text(), b"hi");
    }
}
