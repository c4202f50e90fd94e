//! The passes that every plan goes through first. They leave no needless identity or control
//! edge, and make weights constants wherever they are used, in loops and branches too.

mod fold;
mod freeze;
mod invariants;
mod sweep;

use flowstone_runtime::flow::{Flow, Frames, Role};
use flowstone_runtime::prelude::*;

/// A round exposes work for the next: one more level of loops, say. Real models need two or three.
const MAX_ROUNDS: usize = 6;

pub(crate) fn run(flow: &mut Flow) -> Result<()> {
    freeze::run(flow)?;
    for round in 1..=MAX_ROUNDS {
        let settled_branches = sweep::run(flow)?;
        if round == MAX_ROUNDS || !(invariants::run(flow)? | freeze::run(flow)? | settled_branches)
        {
            break;
        }
    }
    Ok(())
}

/// Tidies a flow that has lost edges. A loop may now need none of its variables, as when it tests
/// only a resource, but one must still carry it round.
fn tidy_keeping_loops(flow: &mut Flow, frames: &Frames) -> Result<()> {
    let (mut carriers, mut turning) = (vec![None; frames.count()], vec![false; frames.count()]);
    for id in flow.ids().filter(|&id| matches!(flow[id].role, Role::Next)) {
        carriers[frames.of(id).0].get_or_insert(id);
    }
    let (mut needed, mut stack, mut entered) =
        (vec![false; flow.nodes.len()], flow.roots(), Vec::new());
    while frames.count() > 1 {
        if let Some(id) = stack.pop() {
            if !std::mem::replace(&mut needed[id.index()], true) {
                stack.extend(flow[id].sources());
                match flow[id].role {
                    Role::Next => turning[frames.of(id).0] = true,
                    Role::Enter { .. } => entered.push(frames.of(id).0),
                    _ => {}
                }
            }
        } else if let Some(frame) = entered.pop() {
            let carrier = carriers[frame].filter(|_| !turning[frame]);
            flow.targets.extend(carrier);
            stack.extend(carrier);
        } else {
            break;
        }
    }
    flow.tidy()
}
