//! A whole loop as one kernel, where each step is one dense layer on the last step's result and
//! an item of a sequence: a linear scan, or a simple recurrent network.
//!
//! Such a step is so small that handling its tensors and lists costs more than its arithmetic.

use std::sync::Arc;

use flowstone_math::epilogue::{Addend, Epilogue};
use flowstone_runtime::flow::{Detached, Flow, FlowNode, Role, plain_operation};
use flowstone_runtime::prelude::*;
use rustc_hash::FxHashMap;

use super::counted::{Carried, carried, is_counter, limits, outside};
use super::dense::Dense;
use super::pattern::Patterns;
use super::tail::{Abilities, Tail};
use crate::guards::Guards;

/// The kernel's inputs. The loop's limits follow them.
const STATE: usize = 0;
const SEQUENCE: usize = 1;
const ITEMS: usize = 2;
const RESULTS: usize = 3;
const CAPACITY: usize = 4;
const LIMITS: usize = 5;

/// How many steps pass between looks at the clock.
const CHECK_PERIOD: usize = 64;

pub(super) fn run(flow: &mut Flow) -> bool {
    let Some(patterns) = Patterns::around(flow, &["TensorListSetItem"]) else { return false };
    let Ok(guards) = Guards::new(flow) else { return false };
    let mut is_pure = vec![true; guards.frames().count()];
    for id in flow.ids().filter(|&id| flow.effects(id) != Effects::Pure) {
        is_pure[guards.frames().of(id).0] = false;
    }
    let is_candidate = |&id: &NodeId| {
        let frame = guards.frames().of(id);
        flow[id].op() == "TensorListSetItem" && is_pure[frame.0] && guards.is_regular(frame)
    };
    let found: Vec<_> =
        flow.ids().filter(is_candidate).filter_map(|set| find(&patterns, set)).collect();
    let changed = !found.is_empty();
    for (node, replaced) in found {
        let scan = flow.push(node);
        for (index, id) in replaced.into_iter().enumerate() {
            let Some(id) = id else { continue };
            let operation = plain_operation("Identity", &[DType::F32], &[DType::F32]);
            let node = &mut flow[id];
            if matches!(node.role, Role::Exit) {
                node.controls.clear();
            }
            (node.operation, node.role, node.inputs) =
                (operation.into(), Role::Identity, vec![scan.output(index)]);
        }
    }
    changed
}

struct Layer {
    dense: Dense,
    tail: Tail,
    members: Vec<NodeId>,
}

impl Layer {
    /// The layer whose product is the only reader of `input`.
    fn on(flow: &Patterns<'_>, input: Output, adds: bool) -> Option<Layer> {
        let is_product = |&id: &NodeId| flow.op(id) == "MatMul" && flow[id].inputs[0] == input;
        let product = flow.consumers(input.node).iter().flatten().copied().find(is_product)?;
        let (dense, mut members) = (Dense::of(flow, product)?, vec![product]);
        let mut tail = Tail::new(Some(dense.columns()));
        tail.grow(flow, Abilities { scales: true, adds }, &mut members, &|_| true);
        Some(Layer { dense, tail, members })
    }

    fn result(&self) -> Output {
        self.members[self.members.len() - 1].into()
    }

    fn apply(&self, input: &[f32], addend: Addend<'_>, out: &mut [f32]) -> Result<()> {
        let epilogue =
            Epilogue { bias: self.tail.bias.as_deref(), addend, activation: self.tail.activation };
        self.dense.multiply(input, &self.tail, &epilogue, out)
    }
}

/// The node that does a loop's work, and the nodes that its outputs stand for: the state's `Exit`
/// and the stacking of the results.
fn find(flow: &Patterns<'_>, set: NodeId) -> Option<(FlowNode, [Option<NodeId>; 2])> {
    let [list, index, result] = flow[set].inputs[..] else { return None };
    let results = carried(flow, list).filter(|results| results.next == set.into())?;
    let is_next = |id: &&NodeId| matches!(flow[**id].role, Role::Next);
    let next = *flow.consumers(result.node).iter().flatten().find(is_next)?;
    let readers = flow.consumers(flow.only_reader(next)?).iter().flatten();
    let state: Carried = readers
        .filter_map(|switch| carried(flow, switch.output(1)))
        .find(|state| state.next == result)?;
    let cell = Layer::on(flow, state.current, true).filter(|cell| cell.result() == result)?;

    let readers = flow.consumers(index.node).iter().flatten().copied();
    let (get, projection) =
        readers.filter(|&id| flow.op(id) == "TensorListGetItem").find_map(|get| {
            let projection = Layer::on(flow, get.into(), false);
            (Some(projection.as_ref().map_or(get.into(), Layer::result)) == cell.tail.addend)
                .then_some((get, projection))
        })?;
    let items = outside(flow, flow[get].inputs[0])?;
    let stack =
        flow.only_reader(results.exit?).filter(|&stack| flow.op(stack) == "TensorListStack")?;
    let (unstack, reserve) = (&flow[items.node], &flow[results.first.node]);
    let plain = [unstack.op(), reserve.op()] == ["TensorListFromTensor", "TensorListReserve"];
    if !plain
        || flow[get].inputs[1] != index
        || !is_counter(flow, index)
        || flow.is_ref(unstack.inputs[0])
    {
        return None;
    }

    let layers = || projection.iter().chain([&cell]);
    let mut members: Vec<_> =
        layers().flat_map(|layer| layer.members.clone()).chain([get, set]).collect();
    members.sort_unstable();
    let variables = [state.current, list, index, flow[get].inputs[0]];
    let mut constants = FxHashMap::default();
    for &input in members.iter().flat_map(|&member| &flow[member].inputs) {
        if !variables.contains(&input) && !members.contains(&input.node) {
            constants.insert(input, flow.constant(input)?.clone());
        }
    }
    let step = members.iter().map(|&id| Some((id, flow.detach(id).ok()?, flow[id].inputs.clone())));
    let kernel = Scan {
        step: step.collect::<Option<_>>()?,
        constants,
        variables,
        ends: [result, set.into()],
        stack: flow.detach(stack).ok()?,
        element_shape: flow.constant(flow[stack].inputs[1])?.clone(),
        length: flow[stack].attr("num_elements").ok()?,
        cell,
        projection,
    };
    let mut inputs = vec![state.first, unstack.inputs[0], items, results.first, reserve.inputs[1]];
    inputs.extend(limits(flow, flow[index.node].inputs[1])?);
    let dtypes: Vec<_> = inputs.iter().map(|&input| flow.dtype(input)).collect();
    let operation = plain_operation("FusedScan", &dtypes, &[DType::F32; 2]);
    let mut node = FlowNode::new(
        flow[result.node].name.clone(),
        operation,
        Role::Built(Arc::new(kernel)),
        inputs,
    );
    node.controls = [state.enter, results.enter]
        .iter()
        .flat_map(|&enter| flow[enter].controls.clone())
        .collect();
    Some((node, [state.exit, Some(stack)]))
}

struct Scan {
    cell: Layer,
    /// What makes the addend of an item, unless the item is the addend.
    projection: Option<Layer>,
    /// The original nodes of one step, in order, with their inputs.
    step: Vec<(NodeId, Detached, Vec<Output>)>,
    constants: FxHashMap<Output, Tensor>,
    /// What those nodes call the state, the results, the index and the items.
    variables: [Output; 4],
    /// What they call the next state and results.
    ends: [Output; 2],
    stack: Detached,
    element_shape: Tensor,
    length: i64,
}

impl Kernel for Scan {
    fn compute(&self, ctx: &mut Context<'_>) -> Result<()> {
        let mut steps = i32::MAX;
        for limit in LIMITS..ctx.num_inputs() {
            steps = steps.min(*ctx.input(limit).item()?);
        }
        let mut values = [ctx.input(STATE).clone(), ctx.take_input(RESULTS)];
        for index in 0..steps {
            values = self.original_step(ctx, values, index)?;
            // The first step has made every check of shapes that the others would.
            if index == 0
                && let Some(stacked) = self.all_steps(ctx, steps as usize, &values[0])?
            {
                return ctx.set_outputs([stacked.row(steps as usize - 1)?.deep_copy()?, stacked]);
            }
            ctx.step().check()?;
        }
        let [state, results] = values;
        let stacked = self.stack.run(ctx.step(), vec![results, self.element_shape.clone()])?;
        ctx.set_outputs([state].into_iter().chain(stacked))
    }
}

impl Scan {
    fn original_step(
        &self,
        ctx: &Context<'_>,
        [state, results]: [Tensor; 2],
        index: i32,
    ) -> Result<[Tensor; 2]> {
        let given = [state, results, index.into(), ctx.input(ITEMS).clone()];
        let mut values: FxHashMap<_, _> = self.variables.into_iter().zip(given).collect();
        for (id, kernel, inputs) in &self.step {
            let inputs = inputs.iter().map(|input| match self.constants.get(input) {
                Some(constant) => constant.clone(),
                // The list is moved, so that it is written in place.
                None if *input == self.variables[1] => values.remove(input).unwrap_or_default(),
                None => values[input].clone(),
            });
            let outputs = kernel.run(ctx.step(), inputs.collect())?;
            values.extend((0..).map(|index| id.output(index)).zip(outputs));
        }
        Ok(self.ends.map(|end| values.remove(&end).unwrap_or_default()))
    }

    /// Every step's result, if nothing broadcasts and the steps just fill the list.
    fn all_steps(
        &self,
        ctx: &Context<'_>,
        steps: usize,
        second: &Tensor,
    ) -> Result<Option<Tensor>> {
        let (first, sequence, units) =
            (ctx.input(STATE), ctx.input(SEQUENCE), self.cell.dense.columns());
        let (&[rows @ (1..), _], &[available, _, width]) =
            (&first.shape()[..], &sequence.shape()[..])
        else {
            return Ok(None);
        };
        let addend = [
            sequence.shape()[1],
            self.projection.as_ref().map_or(width, |layer| layer.dense.columns()),
        ];
        let declared = match self.element_shape.to_i64s()? {
            dims if self.element_shape.rank() == 0 && dims == [-1] => PartialShape::UNKNOWN,
            dims => PartialShape::from_i64s(&dims),
        };
        let fits = [&first.shape()[..], second.shape(), &addend]
            .iter()
            .all(|shape| *shape == [rows, units])
            && declared.accepts(second.shape())
            && steps <= available
            && ctx.input(CAPACITY).to_i64()? == steps as i64
            && [-1, steps as i64].contains(&self.length);
        if !fits {
            return Ok(None);
        }
        let (mut stacked, len) = (Tensor::scratch(DType::F32, [steps, rows, units])?, rows * units);
        let (out, items) = (stacked.as_mut_slice()?, &sequence.as_slice()?[..steps * rows * width]);
        match &self.projection {
            Some(layer) => layer.apply(items, Addend::None, out)?,
            None => out.copy_from_slice(items),
        }
        let mut state = first.as_slice()?;
        for (index, next) in out.chunks_exact_mut(len).enumerate() {
            self.cell.apply(state, Addend::Output, next)?;
            state = next;
            if index % CHECK_PERIOD == 0 {
                ctx.step().check()?;
            }
        }
        Ok(Some(stacked))
    }
}
