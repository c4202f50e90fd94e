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

#[cfg(test)]
mod tests {
    use flowstone_runtime::testing::attrs;

    use super::*;
    use crate::testing::Script;

    #[test]
    fn a_put_waits_for_room_or_fails_if_there_never_can_be() {
        let cases = [
            (
                "capacity",
                2,
                Code::FailedPrecondition,
                "to put a tuple in staging area 'area' (it holds 2)",
            ),
            ("memory_limit", 11, Code::FailedPrecondition, "(it holds 2)"),
            ("memory_limit", 3, Code::ResourceExhausted, "memory limit of '3'"),
        ];
        for (limit, value, code, words) in cases {
            let mut script = Script::default();
            let area = attrs! { dtypes: [DType::I32], shared_name: "area" }.with(limit, value);
            let value = script.value(1);
            for op in ["Stage", "Unstage", "Stage", "Stage", "Stage"] {
                script.op(
                    op,
                    area.clone(),
                    if op == "Stage" { std::slice::from_ref(&value) } else { &[] },
                );
            }
            script.assert_fails(code, words);
        }
    }

    #[test]
    fn a_keyed_tuple_comes_and_goes_in_parts() {
        let mut script = Script::default();
        let area = attrs! { dtypes: [DType::I32; 2], shared_name: "area" };
        for (key, index, value) in [(7i64, 1, 71), (3, 0, 30), (7, 0, 70)] {
            let inputs = [script.value(key), script.value([index]), script.value(value)];
            script.op("OrderedMapStage", area.clone(), &inputs);
        }
        let incomplete = script.op("OrderedMapIncompleteSize", area.clone(), &[]);
        let (one, second) = (area.clone().with("dtypes", [DType::I32]), script.value([1]));
        let key = script.op("OrderedMapUnstageNoKey", one.clone(), &[second]);
        let size = script.op("OrderedMapSize", area, &[]);
        let expected = vec![1.into(), 7i64.into(), 71.into(), 1.into()];
        assert_eq!(script.run(&[incomplete, key, key.node.output(1), size]), Ok(expected));
        script.op("OrderedMapPeek", one, &[key, second]);
        script.assert_fails(Code::InvalidArgument, "has already been removed");
    }
}
