//! Which loop each node is in.
//!
//! Frames follow from the edges, not from `frame_name`: a graph that was imported twice has two
//! loops of one name.

use flowstone_graph::NodeId;
use flowstone_tensor::{Result, bail, ensure};

use super::{Flow, Partition, Role};

/// How deep loops may nest.
const MAX_DEPTH: usize = 100;

/// A loop, or [`FrameId::ROOT`]. A loop's number is higher than its parent's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FrameId(pub usize);

impl FrameId {
    /// What is outside all loops.
    pub const ROOT: FrameId = FrameId(0);
}

/// The loops of a flow.
pub struct Frames {
    inner: Vec<FrameId>,
    parents: Vec<FrameId>,
}

impl Frames {
    /// Fails if an edge crosses between frames without `Enter` or `Exit`.
    pub fn new(flow: &Flow) -> Result<Frames> {
        let count = flow.nodes.len();
        // A node has a variable for its inner frame, and one for that frame's parent.
        let (root, outer) = (2 * count, |id: NodeId| count + id.index());
        let mut sets = Sets { members: Partition::new(root + 1), parents: vec![None; root + 1] };
        let crosses = |id: NodeId| matches!(flow[id].role, Role::Enter { .. } | Role::Exit);
        flow.ids()
            .filter(|&id| crosses(id))
            .for_each(|id| sets.parents[id.index()] = Some(outer(id)));
        let written =
            |id: NodeId| if matches!(flow[id].role, Role::Exit) { outer(id) } else { id.index() };
        let mut anchored = vec![false; count];
        for id in flow.ids() {
            let read =
                if matches!(flow[id].role, Role::Enter { .. }) { outer(id) } else { id.index() };
            for source in flow[id].sources().filter(|&source| !flow[source].is_free_constant()) {
                sets.join(read, written(source));
                anchored[id.index()] = true;
            }
            if !anchored[id.index()] && !crosses(id) && !matches!(flow[id].role, Role::Next) {
                sets.join(read, root);
            }
        }
        for fetch in &flow.fetches {
            let leader = sets.members.leader(written(fetch.node));
            let inside = sets.parents[leader].is_some() && leader != sets.members.leader(root);
            ensure!(
                !inside,
                "'{}' is inside a loop, so it cannot be fetched",
                flow[fetch.node].name
            );
        }

        let mut frames = Frames { inner: Vec::with_capacity(count), parents: vec![FrameId::ROOT] };
        let (mut numbers, mut depths) = (vec![None; root + 1], vec![0]);
        numbers[sets.members.leader(root)] = Some(FrameId::ROOT);
        for id in flow.ids() {
            let (mut chain, mut set) = (Vec::new(), sets.members.leader(id.index()));
            while let (None, Some(parent), 0..=MAX_DEPTH) =
                (numbers[set], sets.parents[set], chain.len())
            {
                chain.push(set);
                set = sets.members.leader(parent);
            }
            let mut frame = numbers[set].unwrap_or(FrameId::ROOT);
            for set in chain.into_iter().rev() {
                depths.push(depths[frame.0] + 1);
                frames.parents.push(frame);
                frame = FrameId(depths.len() - 1);
                numbers[set] = Some(frame);
            }
            let name = &flow[id].name;
            if frame == FrameId::ROOT && (crosses(id) || matches!(flow[id].role, Role::Next)) {
                bail!(
                    InvalidArgument,
                    "the loop of '{name}' has a node with inputs from different frames"
                );
            }
            ensure!(
                depths[frame.0] <= MAX_DEPTH,
                "loops nest more than {MAX_DEPTH} deep at '{name}', or have inputs from different frames"
            );
            frames.inner.push(frame);
        }
        Ok(frames)
    }

    /// The number of frames, with the root.
    pub fn count(&self) -> usize {
        self.parents.len()
    }

    /// A node's frame. For `Enter` and `Exit` it is the loop's.
    pub fn of(&self, id: NodeId) -> FrameId {
        self.inner[id.index()]
    }

    /// The frame around a loop.
    pub fn parent(&self, frame: FrameId) -> FrameId {
        self.parents[frame.0]
    }
}

/// Sets of variables that name one frame. Joining two frames joins their parents.
struct Sets {
    members: Partition,
    parents: Vec<Option<usize>>,
}

impl Sets {
    fn join(&mut self, a: usize, b: usize) {
        let mut pair = Some((a, b));
        while let Some((a, b)) = pair.take() {
            let (a, b) = (self.members.leader(a), self.members.leader(b));
            if a != b {
                self.members.join(a, b);
                pair = self.parents[a].zip(self.parents[b]);
                self.parents[b] = self.parents[b].or(self.parents[a]);
            }
        }
    }
}
