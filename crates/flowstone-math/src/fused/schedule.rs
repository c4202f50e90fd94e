//! Orders a program's steps into phases and stages.

use super::lower::{Program, View, rows_of};

/// Steps in execution order, by phase and then by stage.
pub(super) type Schedule = Vec<Vec<Vec<usize>>>;

pub(super) fn schedule(program: &Program) -> Schedule {
    let steps = &program.steps;
    let computed: Vec<usize> =
        (0..steps.len()).filter(|&step| !steps[step].work.is_given()).collect();
    let same_rows = |a: usize, b: usize| steps[a].rows == steps[b].rows;
    let stays_in_tile = |arg: View| steps[arg.step].rows[..] == *rows_of(&steps[arg.step].dims);
    let same_stage = |a: usize, b: usize| {
        steps[a].work.is_chainable()
            && steps[b].work.is_chainable()
            && steps[a].width == steps[b].width
    };
    let stages = |phase: &Vec<usize>| {
        let stages = group(program, phase, &same_stage, &|arg| program.is_whole(arg));
        stages.iter().map(|stage| chain(program, stage)).collect()
    };
    group(program, &computed, &same_rows, &stays_in_tile).iter().map(stages).collect()
}

/// Splits `members` into as few ordered groups of `alike` steps as it easily can. A step may share
/// a group with the source of an argument only if that argument `flows`.
fn group(
    program: &Program,
    members: &[usize],
    alike: &dyn Fn(usize, usize) -> bool,
    flows: &dyn Fn(View) -> bool,
) -> Vec<Vec<usize>> {
    let mut group_of = vec![None; program.steps.len()];
    let mut founders: Vec<usize> = Vec::new();
    for &step in members {
        let bounds = program.steps[step].args.iter();
        let earliest =
            bounds.filter_map(|&arg| Some(group_of[arg.step]? + usize::from(!flows(arg)))).max();
        let existing = (earliest.unwrap_or(0)..founders.len()).rfind(|&g| alike(founders[g], step));
        group_of[step] = existing.or_else(|| {
            founders.push(step);
            Some(founders.len() - 1)
        });
    }
    // Moving a step to the group of its first consumer saves storing its value in between.
    let mut latest = vec![None; program.steps.len()];
    for &step in members.iter().rev() {
        if let Some(later) = latest[step].filter(|&g: &usize| alike(founders[g], step)) {
            group_of[step] = Some(later);
        }
        for &arg in &program.steps[step].args {
            let bound = group_of[step].map(|g| g.saturating_sub(usize::from(!flows(arg))));
            latest[arg.step] = latest[arg.step].into_iter().chain(bound).min();
        }
    }
    let mut groups = vec![Vec::new(); founders.len()];
    for &step in members {
        groups[group_of[step].expect("every member has a group")].push(step);
    }
    groups.retain(|group| !group.is_empty());
    groups
}

/// Orders a stage so that each step tends to use the one before it, which is in the accumulator.
fn chain(program: &Program, stage: &[usize]) -> Vec<usize> {
    let mut pending = vec![false; program.steps.len()];
    stage.iter().for_each(|&step| pending[step] = true);
    let (mut left, mut order) = (stage.to_vec(), Vec::with_capacity(stage.len()));
    while !left.is_empty() {
        let follows = |&step: &usize| {
            let args = &program.steps[step].args;
            args.iter().any(|arg| Some(&arg.step) == order.last())
                && args.iter().all(|arg| !pending[arg.step])
        };
        let step = left.remove(left.iter().position(follows).unwrap_or(0));
        pending[step] = false;
        order.push(step);
    }
    order
}
