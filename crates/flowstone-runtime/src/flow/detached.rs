//! Nodes that a pass takes out of a flow, for the kernel that replaces them to run.

use std::sync::Arc;

use flowstone_graph::{NodeId, Operation};
use flowstone_tensor::{Result, Tensor};

use super::Flow;
use crate::kernel::NodeInfo;
use crate::{Kernel, Step};

/// A node's kernel with its name and types. The kernel must not wait.
#[derive(Clone)]
pub struct Detached {
    kernel: Arc<dyn Kernel>,
    node: NodeInfo,
}

impl Flow {
    /// Builds a node's [kernel](Flow::kernel) for use outside the flow.
    pub fn detach(&self, id: NodeId) -> Result<Detached> {
        Ok(Detached { kernel: self.kernel(id)?, node: self[id].info() })
    }
}

impl Detached {
    /// Another kernel under this node's name.
    pub fn replaced(&self, operation: Operation, kernel: Arc<dyn Kernel>) -> Detached {
        let node = NodeInfo { operation: Arc::new(operation), ..self.node.clone() };
        Detached { kernel, node }
    }

    /// Runs the kernel as part of `step`. An error names the node.
    pub fn run(&self, step: &Step, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let outputs = crate::exec::invoke(&*self.kernel, &self.node, step, inputs);
        outputs.map_err(|error| error.at_node(&self.node.name))
    }
}
