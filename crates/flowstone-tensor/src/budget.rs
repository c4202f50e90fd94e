//! A cap on the memory that tensors hold.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{Result, bail};

thread_local! {
    static CURRENT: RefCell<Option<Arc<Budget>>> = const { RefCell::new(None) };
}

/// A number of bytes that the tensors allocated [under it](Budget::scope) may hold at once.
#[derive(Debug)]
pub struct Budget {
    limit: usize,
    used: AtomicUsize,
}

/// Bytes counted against a [`Budget`] until this is dropped.
#[derive(Debug)]
pub struct Charge(Option<(Arc<Budget>, usize)>);

impl Budget {
    /// A budget of `limit` bytes.
    pub fn new(limit: usize) -> Arc<Budget> {
        Arc::new(Budget { limit, used: AtomicUsize::new(0) })
    }

    /// The bytes held now.
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Runs `work`, counting what this thread allocates meanwhile.
    pub fn scope<T>(self: &Arc<Budget>, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Arc<Budget>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        let _outer = Restore(CURRENT.replace(Some(self.clone())));
        work()
    }

    /// Counts `bytes` against this thread's budget, if it has one. Kernels call it before they
    /// build something large outside a tensor.
    #[inline]
    pub fn charge(bytes: usize) -> Result<Charge> {
        let Some(budget) = CURRENT.try_with(|b| b.borrow().clone()).ok().flatten() else {
            return Ok(Charge(None));
        };
        let grow = |used: usize| used.checked_add(bytes).filter(|&total| total <= budget.limit);
        if let Err(used) = budget.used.fetch_update(Relaxed, Relaxed, grow) {
            bail!(
                ResourceExhausted,
                "allocating {bytes} bytes beside the {used} in use would pass the memory limit \
                 of {} bytes",
                budget.limit
            );
        }
        Ok(Charge(Some((budget, bytes))))
    }
}

impl Charge {
    pub(crate) const NONE: Charge = Charge(None);
}

impl Drop for Charge {
    #[inline]
    fn drop(&mut self) {
        if let Some((budget, bytes)) = &self.0 {
            budget.used.fetch_sub(*bytes, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::*;

    #[test]
    fn counts_only_live_tensors() {
        let budget = Budget::new(6000);
        let make = || budget.scope(|| Tensor::zeros(DType::F32, [1000]));
        let first = make().unwrap();
        assert_eq!(make().unwrap_err().code(), Code::ResourceExhausted);
        drop(first);
        assert!(make().is_ok());
        assert_eq!(budget.used(), 0);
    }
}
