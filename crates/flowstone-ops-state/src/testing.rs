//! What this crate's tests share.

use flowstone_runtime::RunOptions;
use flowstone_runtime::prelude::*;
use flowstone_runtime::testing::{Harness, attrs};
use proptest::test_runner::{Config, RngSeed};

/// Settings under which a property test is quick and repeats itself.
pub(crate) fn seeded() -> Config {
    Config {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

/// The ops of one run, which happen in the order in which they are added.
#[derive(Default)]
pub(crate) struct Script {
    graph: Graph,
    feeds: Vec<(Output, Tensor)>,
    last: Option<NodeId>,
}

impl Script {
    pub(crate) fn value(&mut self, value: impl Into<Tensor>) -> Output {
        let (value, name) = (value.into(), format!("value_{}", self.feeds.len()));
        let output = self.graph.placeholder(&name, value.dtype(), value.shape()).unwrap();
        self.feeds.push((output, value));
        output
    }

    pub(crate) fn op(&mut self, op: &str, attrs: Attrs, inputs: &[Output]) -> Output {
        let node = self.graph.op(op).inputs(inputs.iter().copied()).attrs(&attrs).after(self.last);
        self.last = Some(node.finish().unwrap());
        self.last.unwrap().into()
    }

    /// Adds an op that needs no attributes.
    pub(crate) fn apply(&mut self, op: &str, inputs: &[Output]) -> Output {
        self.op(op, attrs! {}, inputs)
    }

    /// Runs every op so far, in a new session. A wait is `FAILED_PRECONDITION`.
    pub(crate) fn run(&self, fetches: &[Output]) -> Result<Vec<Tensor>> {
        let session = Harness::new(crate::register).session(self.graph.clone());
        let (feeds, values): (Vec<_>, Vec<_>) = self.feeds.iter().cloned().unzip();
        let mut options = RunOptions::default();
        options.sole_user = true;
        session.run_plan(
            &*session.prepare(&feeds, fetches, self.last.as_slice())?,
            values,
            &options,
        )
    }

    /// Panics unless running every op so far fails with this code and these words.
    #[track_caller]
    pub(crate) fn assert_fails(&self, code: Code, words: &str) {
        let error = self.run(&[]).unwrap_err();
        assert!(error.code() == code && error.message().contains(words), "{error:?}");
    }
}
