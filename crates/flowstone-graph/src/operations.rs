//! One [`Operation`] for nodes that are alike. A large graph has few kinds of node, and passes over
//! it run much faster when those stay in the cache.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::{AttrValue, Attrs, Library, Operation};

/// How many sets of attributes are remembered for each op.
const REMEMBERED: usize = 8;

/// The operations that one import has made lately, by op and by the attributes that were given.
#[derive(Default)]
pub(crate) struct Operations(FxHashMap<String, Vec<(Attrs, Arc<Operation>)>>);

impl Operations {
    pub(crate) fn resolve(&mut self, library: &Library, op: &str, attrs: Attrs) -> Arc<Operation> {
        // Tensors are slow to compare, and equal floats may differ in the sign of a zero.
        let is_exact = |value: &AttrValue| match value {
            AttrValue::Float(number) => *number != 0.0,
            other => !matches!(other, AttrValue::Tensor(_) | AttrValue::Func(_)),
        };
        if !attrs.iter().flat_map(|(_, value)| value.items()).all(is_exact) {
            return Arc::new(library.operation(op, attrs));
        }
        let known = self.0.entry(op.into()).or_default();
        if let Some((_, operation)) = known.iter().rfind(|(given, _)| *given == attrs) {
            return operation.clone();
        }
        if known.len() == REMEMBERED {
            known.remove(0);
        }
        let operation = Arc::new(library.operation(op, attrs.clone()));
        known.push((attrs, operation.clone()));
        operation
    }
}
