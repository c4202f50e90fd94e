//! A region: some nodes that become one, and the values that cross its border.

use std::sync::Arc;

use flowstone_math::fused::{Expression, Term, TermId};
use flowstone_runtime::OptLevel;
use flowstone_runtime::flow::{Detached, plain_operation};
use flowstone_runtime::lowering::Recipe;
use flowstone_runtime::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::kernel::Fused;

/// A tensor of the flow, with what a region needs to know of it.
#[derive(Clone)]
pub(super) struct Value {
    pub(super) id: Output,
    pub(super) dtype: DType,
    pub(super) constant: Option<Tensor>,
}

/// Work that a kernel does without fusion: a node, or a smaller region.
#[derive(Clone)]
pub(super) struct Task {
    pub(super) kernel: Detached,
    pub(super) inputs: Vec<Value>,
    pub(super) outputs: Vec<Value>,
}

#[derive(Clone)]
pub(super) struct Member {
    pub(super) recipe: Recipe,
    pub(super) task: Task,
}

pub(super) struct Region {
    pub(super) members: Vec<Member>,
    /// What the members read from outside, apart from constants.
    pub(super) inputs: Vec<Value>,
    /// What they make that is read outside.
    pub(super) outputs: Vec<Value>,
}

impl Region {
    /// `members` must be in an order in which they can run.
    pub(super) fn new(members: Vec<Member>, is_needed: &dyn Fn(Output) -> bool) -> Region {
        let made = || members.iter().flat_map(|member| &member.task.outputs);
        let mut seen: FxHashSet<Output> = made().map(|value| value.id).collect();
        let read = members.iter().flat_map(|member| &member.task.inputs);
        let inputs = read
            .filter(|value| value.constant.is_none() && seen.insert(value.id))
            .cloned()
            .collect();
        let outputs = made().filter(|value| is_needed(value.id)).cloned().collect();
        Region { members, inputs, outputs }
    }

    /// The op of the node that stands for the region.
    pub(super) fn operation(&self) -> Operation {
        let dtypes = |values: &[Value]| values.iter().map(|value| value.dtype).collect::<Vec<_>>();
        plain_operation("Fused", &dtypes(&self.inputs), &dtypes(&self.outputs))
    }

    /// The region's arithmetic. Its inputs are the region's, then the arrays given beside it.
    pub(super) fn expression(&self) -> (Expression, Vec<Tensor>) {
        let mut terms: Vec<Term> = (0..self.inputs.len()).map(Term::Input).collect();
        let mut known: FxHashMap<Output, TermId> =
            self.inputs.iter().map(|value| value.id).zip(0..).collect();
        let mut arrays = Vec::new();
        for Member { recipe, task } in &self.members {
            let mut term_of = |value: &Value| {
                *known.entry(value.id).or_insert_with(|| {
                    let constant =
                        value.constant.as_ref().expect("other values are inputs or made earlier");
                    terms.push(match constant.as_slice() {
                        Ok(&[number]) if constant.rank() == 0 => Term::Constant(number),
                        _ => {
                            arrays.push(constant.clone());
                            Term::Input(self.inputs.len() + arrays.len() - 1)
                        }
                    });
                    terms.len() - 1
                })
            };
            let args: Vec<TermId> =
                recipe.operands(&task.inputs).iter().map(&mut term_of).collect();
            for (index, output) in task.outputs.iter().enumerate() {
                known.insert(output.id, recipe.write(index, &args, &mut terms));
            }
        }
        let outputs = self.outputs.iter().map(|value| known[&value.id]).collect();
        (Expression { terms, outputs }, arrays)
    }

    /// The members, one by one.
    pub(super) fn tasks(&self) -> Vec<Task> {
        self.members.iter().map(|member| member.task.clone()).collect()
    }

    /// The same work in smaller pieces: the members that a shape can make unfit run alone, and
    /// the stretches between them stay fused. With no such member, every one runs alone.
    pub(super) fn pieces(&self, level: OptLevel) -> Vec<Task> {
        let is_firm = |member: &Member| !member.recipe.depends_on_shape();
        if self.members.iter().all(is_firm) {
            return self.tasks();
        }
        let mut needed: FxHashSet<Output> = self.outputs.iter().map(|value| value.id).collect();
        let mut pieces = Vec::new();
        for stretch in self.members.chunk_by(|a, b| is_firm(a) && is_firm(b)).rev() {
            let task = match stretch {
                [member] => member.task.clone(),
                _ => {
                    let region = Region::new(stretch.to_vec(), &|value| needed.contains(&value));
                    let (inputs, outputs) = (region.inputs.clone(), region.outputs.clone());
                    let operation = region.operation();
                    let kernel = Arc::new(Fused::new(region, level));
                    Task {
                        kernel: stretch[0].task.kernel.replaced(operation, kernel),
                        inputs,
                        outputs,
                    }
                }
            };
            needed.extend(task.inputs.iter().map(|value| value.id));
            pieces.push(task);
        }
        pieces.reverse();
        pieces
    }
}
