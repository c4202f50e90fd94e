//! Dropping a model frees it. This is a program of its own because it counts every allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use flowstone::{Model, Tensor};

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn loading_and_dropping_a_model_50_times_does_not_grow_memory() {
    let live_after = |loads: usize| {
        for _ in 0..loads {
            let model =
                Model::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/digits/model"));
            let (model, image) = (model.unwrap(), Tensor::filled([1, 8, 8, 1], 0u8).unwrap());
            for _ in 0..3 {
                model.call("serving_default", [("image", image.clone())]).unwrap();
            }
        }
        LIVE_BYTES.load(Relaxed)
    };
    // The first loads fill the caches of schemas and buffers.
    let (warm, later) = (live_after(10), live_after(50));
    // The model's weights alone are 18 kB, so this is far less than one leaked copy.
    assert!(later <= warm + 4096, "{warm} bytes grew to {later}");
}
