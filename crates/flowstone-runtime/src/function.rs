//! Functions that kernels call.

use std::sync::Arc;

use flowstone_graph::{FuncRef, Library};
use flowstone_tensor::Result;

/// A function of the graph's library, for [`Step::call`](crate::Step::call). It is planned on its
/// first call; clones share the plan.
#[derive(Clone)]
pub struct Function(pub(crate) Arc<(Arc<Library>, FuncRef)>);

impl Function {
    /// Fails if the library has no such function.
    pub fn new(library: &Arc<Library>, function: FuncRef) -> Result<Function> {
        library.function(&function.name)?;
        Ok(Function(Arc::new((library.clone(), function))))
    }
}
