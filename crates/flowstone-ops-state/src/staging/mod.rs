//! Staging areas: buffers of tuples between the steps of a pipeline, in order or by key.

mod keyed;
mod ordered;

use std::sync::Arc;

use flowstone_runtime::QueueGauge;
use flowstone_runtime::prelude::*;

use crate::monitor::{Monitor, Protocol};
use crate::naming::{self, Unnamed};

pub(crate) fn register(registry: &mut Registry) {
    ordered::register(registry);
    keyed::register(registry);
}

/// What the first node to use an area declared.
struct Area {
    dtypes: Vec<DType>,
    capacity: Option<usize>,
    memory_limit: Option<usize>,
    gauge: Arc<QueueGauge>,
}

impl Area {
    fn is_full(&self, tuples: usize) -> bool {
        self.capacity.is_some_and(|capacity| tuples >= capacity)
    }

    /// Whether `more` bytes fit beside `held`; an error if they never could.
    fn has_memory(&self, held: usize, more: usize) -> Result<bool> {
        let Some(limit) = self.memory_limit else { return Ok(true) };
        if more > limit {
            bail!(
                ResourceExhausted,
                "Attempted to insert tensors with combined size of '{more}' bytes into Staging \
                 Area with a memory limit of '{limit}'."
            );
        }
        Ok(held + more <= limit)
    }

    fn describe(&self, action: &str) -> String {
        format!(
            "to {action} staging area '{}' (it holds {})",
            self.gauge.name(),
            self.gauge.depth()
        )
    }
}

fn byte_size(tensors: &[Tensor]) -> usize {
    tensors.iter().map(Tensor::byte_size).sum()
}

/// The kernel of an op on an area. No handle joins these ops: each names the area in its attributes.
fn area_kernel<P: Protocol<State: Default> + From<Area>>(
    node: &Build<'_>,
    compute: fn(Arc<Monitor<P>>, &mut Context<'_>) -> Result<()>,
) -> Result<impl Kernel + use<P>> {
    let handle = naming::handle(node, Unnamed::AfterNode)?;
    let limit = |attr| node.attr(attr).map(|limit: usize| (limit > 0).then_some(limit));
    let (capacity, memory_limit) = (limit("capacity")?, limit("memory_limit")?);
    let dtypes: Vec<DType> = node.attr("dtypes")?;
    Ok(move |ctx: &mut Context<'_>| {
        let area = handle.get_or_create(|| {
            let gauge = ctx.step().queue_gauge(handle.name(), capacity);
            let area = Area { dtypes: dtypes.clone(), capacity, memory_limit, gauge };
            Ok(Monitor::<P>::new(area.into(), P::State::default()))
        })?;
        compute(area, ctx)
    })
}
