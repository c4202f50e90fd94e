//! [`Plan`]: how to do one kind of run.

use std::sync::Arc;

use flowstone_graph::Graph;
use flowstone_tensor::{DType, Result, Tensor, ensure};
use parking_lot::RwLock;

use crate::engine::Engine;
use crate::exec::Routine;
use crate::flow::{Flow, Request};
use crate::session::SharedGraph;
use crate::{Effects, Variable};

/// The work for one list of feeds, fetches and targets; see [`Session::prepare`](crate::Session::prepare).
pub struct Plan {
    pub(crate) request: Request,
    pub(crate) graph_version: u64,
    /// Which session it is for.
    pub(crate) engine_address: usize,
    feeds: Vec<(String, Option<DType>)>,
    effects: Effects,
    current: RwLock<Arc<Version>>,
}

pub(crate) struct Version {
    pub(crate) routine: Routine,
    /// The variables that the routine has as constants, and their versions then.
    frozen: Vec<(Arc<Variable>, u64)>,
}

impl Version {
    fn new(engine: &Arc<Engine>, mut flow: Flow, may_freeze: bool) -> Result<Arc<Version>> {
        flow.frozen = may_freeze.then(Vec::new);
        let routine = engine.limited(|| engine.compile_placed(&mut flow))?;
        Ok(Arc::new(Version { routine, frozen: flow.frozen.unwrap_or_default() }))
    }
}

impl Plan {
    pub(crate) fn new(engine: &Arc<Engine>, graph: &Graph, request: Request) -> Result<Plan> {
        let flow = Flow::new(engine, graph, &request)?;
        let feeds =
            request.feeds.iter().map(|&feed| (graph.output_name(feed), graph.dtype(feed).ok()));
        Ok(Plan {
            feeds: feeds.collect(),
            effects: flow.ids().map(|id| flow.effects(id)).max().unwrap_or(Effects::Pure),
            current: RwLock::new(Version::new(engine, flow, true)?),
            graph_version: graph.version(),
            engine_address: Arc::as_ptr(engine).addr(),
            request,
        })
    }

    /// The kernels and loops in the order in which they run, one on each line, then notes on what
    /// was fused or compiled and why the rest wasn't. It is for people, and its form may change.
    pub fn describe(&self) -> String {
        self.current.read().routine.describe()
    }

    /// The most that any of its nodes does. Only a plan that writes can keep a feed after its run.
    pub fn effects(&self) -> Effects {
        self.effects
    }

    pub(crate) fn check_feeds(&self, values: &[Tensor]) -> Result<()> {
        let (expected, actual) = (self.feeds.len(), values.len());
        ensure!(expected == actual, "the plan has {expected} feeds, but got {actual} values");
        for ((name, expected), value) in self.feeds.iter().zip(values) {
            let actual = value.dtype();
            let expected = expected.unwrap_or(actual);
            ensure!(
                actual == expected,
                "the feed for '{name}' must be {expected}, but is {actual}"
            );
        }
        Ok(())
    }

    /// Once a frozen variable has changed, the plan is made again and freezes none: what changed
    /// once will change again.
    pub(crate) fn version(
        &self,
        engine: &Arc<Engine>,
        graph: &SharedGraph,
    ) -> Result<Arc<Version>> {
        let current = self.current.read().clone();
        if current.frozen.iter().all(|(variable, version)| variable.version() == *version) {
            return Ok(current);
        }
        let flow = Flow::new(engine, &graph.read(), &self.request)?;
        let fresh = Version::new(engine, flow, false)?;
        *self.current.write() = fresh.clone();
        Ok(fresh)
    }
}
