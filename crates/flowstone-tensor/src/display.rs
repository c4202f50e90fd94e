//! A short description of a tensor, for messages and tests.

use std::fmt;

use crate::{Result, Tensor, dispatch};

const SHOWN: usize = 24;

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.len().min(SHOWN);
        let values = || -> Result<Vec<String>> {
            Ok(dispatch!(self.dtype(), all, T => {
                self.as_slice::<T>()?[..shown].iter().map(|value| format!("{value:?}")).collect()
            }))
        };
        let values = values().unwrap_or_default().join(", ");
        let more = if shown < self.len() { ", ..." } else { "" };
        write!(f, "{}{} [{values}{more}]", self.dtype(), self.shape())
    }
}
