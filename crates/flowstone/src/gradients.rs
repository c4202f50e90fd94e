//! Gradients of any loaded or built graph.

use flowstone_runtime::gradient::add_gradients;
use flowstone_tensor::ensure;

use crate::{Graph, Output, Registry, Result};

/// Adds the gradient of the sum of `ys` with respect to each of `xs`.
///
/// An `x` may be a variable or its handle. One that `ys` don't depend on gets `None`.
///
/// ```
/// # use flowstone::*;
/// # fn main() -> Result<()> {
/// let mut graph = Graph::new();
/// let x = graph.placeholder("x", DType::F32, [])?;
/// let y = graph.apply("Square", &[x])?;
/// let slope = gradients(&mut graph, &[y], &[x])?[0].expect("y depends on x");
/// let slope = graph.output_name(slope);
/// let values = Session::new(graph)?.run([("x", 3f32.into())], &[&slope], &[])?;
/// assert_eq!(values, [6f32.into()]);
/// # Ok(()) }
/// ```
pub fn gradients(graph: &mut Graph, ys: &[Output], xs: &[Output]) -> Result<Vec<Option<Output>>> {
    Gradients::new().add(graph, ys, xs)
}

/// [`gradients`], with options.
#[derive(Clone, Copy, Default)]
#[must_use]
pub struct Gradients<'a> {
    seeds: Option<&'a [Option<Output>]>,
    prefix: Option<&'a str>,
    registry: Option<&'a Registry>,
}

impl<'a> Gradients<'a> {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// The gradient of each of `ys`, in its type and shape. `None` stands for ones.
    pub fn seeds(self, seeds: &'a [Option<Output>]) -> Self {
        Self { seeds: Some(seeds), ..self }
    }

    /// The scope of the new nodes' names, instead of `gradients`.
    pub fn prefix(self, prefix: &'a str) -> Self {
        Self { prefix: Some(prefix), ..self }
    }

    /// Where the ops' rules come from, for a graph with custom ops.
    pub fn registry(self, registry: &'a Registry) -> Self {
        Self { registry: Some(registry), ..self }
    }

    /// Adds the nodes. A failure leaves the graph as it was.
    pub fn add(
        self,
        graph: &mut Graph,
        ys: &[Output],
        xs: &[Output],
    ) -> Result<Vec<Option<Output>>> {
        let ones = vec![None; ys.len()];
        let seeds = self.seeds.unwrap_or(&ones);
        ensure!(seeds.len() == ys.len(), "got {} seeds for {} tensors", seeds.len(), ys.len());
        let ys: Vec<_> = ys.iter().copied().zip(seeds.iter().copied()).collect();
        let built_in = crate::registry();
        let prefix = self.prefix.unwrap_or("gradients");
        add_gradients(graph, self.registry.unwrap_or(&built_in), &ys, xs, prefix)
    }
}
