//! Which nodes of loops probably work on scalars, and so are better left to native code than fused.

use flowstone_runtime::OptLevel;
use flowstone_runtime::flow::{Flow, FrameId, Frames};
use flowstone_runtime::prelude::*;

/// A wrong guess costs only speed.
pub(crate) fn left_to_native_code(flow: &Flow) -> Result<Vec<bool>> {
    if !cfg!(feature = "jit") || flow.level() < OptLevel::Jit {
        return Ok(vec![false; flow.nodes.len()]);
    }
    let (scalar, frames) = (flow.likely_scalars(), Frames::new(flow)?);
    Ok(flow.ids().map(|id| scalar[id.index()] && frames.of(id) != FrameId::ROOT).collect())
}
