//! Fused regions against the same graphs run one kernel at a time.

use std::time::Duration;

use flowstone::Session;
use flowstone_runtime::prelude::*;
use flowstone_runtime::testing::attrs;
use flowstone_runtime::{OptLevel, SessionOptions};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

fn session(graph: &Graph, level: OptLevel) -> Session {
    let mut options = SessionOptions::default();
    (options.opt, options.timeout) = (Some(level), Some(Duration::from_secs(60)));
    Session::with_options(graph.clone(), options).unwrap()
}

fn array(dims: &[usize], seed: usize) -> Tensor {
    let values =
        (seed..).take(dims.iter().product()).map(|i| (i * 7919 % 613) as f32 / 200.0 - 1.5);
    Tensor::from_slice(dims, &values.collect::<Vec<_>>()).unwrap()
}

fn input(graph: &mut Graph, name: &str, dtype: DType) -> Output {
    graph.placeholder(name, dtype, PartialShape::UNKNOWN).unwrap()
}

fn chain(graph: &mut Graph, x: Output, ops: &[&str]) -> Output {
    ops.iter().fold(x, |x, op| graph.apply(op, &[x]).unwrap())
}

/// Runs on feeds that may be overwritten, and gives the plan's description beside the results.
fn run(
    session: &Session,
    feeds: &[(Output, Tensor)],
    fetches: &[Output],
) -> (Result<Vec<Tensor>>, String) {
    let (names, values): (Vec<_>, Vec<_>) = feeds.iter().cloned().unzip();
    let plan = session.prepare(&names, fetches, &[]).unwrap();
    let values = values.iter().map(|value| value.deep_copy().unwrap()).collect();
    (session.run_plan(&plan, values, &Default::default()), plan.describe())
}

struct Dice(TestRng);

impl Dice {
    fn below(&mut self, count: usize) -> usize {
        self.0.next_u32() as usize % count
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    fn recent(&mut self, values: &[Output]) -> Output {
        self.pick(&values[values.len().saturating_sub(4)..])
    }

    /// Adds a few nodes that make one more f32 value. Its shapes may be invalid.
    fn grow(&mut self, graph: &mut Graph, values: &[Output], flag: Output) -> Result<Output> {
        let (x, y, z) = (self.recent(values), self.pick(values), self.pick(values));
        match self.below(16) {
            0..=2 => graph.apply(
                self.pick(&[
                    "Abs",
                    "Tanh",
                    "Sigmoid",
                    "Relu6",
                    "LeakyRelu",
                    "Floor",
                    "Sin",
                    "Softmax",
                ]),
                &[x],
            ),
            3..=6 => graph.apply(
                self.pick(&["AddV2", "Sub", "Mul", "Maximum", "SquaredDifference"]),
                &[x, y],
            ),
            7 => graph.apply(self.pick(&["AddN", "BiasAdd", "ReluGrad", "TanhGrad"]), &[x, y]),
            8 => {
                let constant = graph.constant(self.pick(&[1f32, 2.0, 3.0]))?;
                graph.apply(self.pick(&["Pow", "FloorDiv", "RealDiv"]), &[x, constant])
            }
            9 => {
                let axis = graph.constant(self.pick(&[-1, -1, 1, 2]))?;
                let op = self.pick(&["Mean", "Sum", "Max"]);
                graph.op(op).inputs([x, axis]).attr("keep_dims", self.below(4) > 0).output()
            }
            10 => {
                let axis = graph.constant(self.pick(&[-1, 1, 2]))?;
                let parts = graph.op("Split").inputs([axis, x]).attr("num_split", 2).finish()?;
                graph.apply("Mul", &[parts.output(0), parts.output(1)])
            }
            11 | 12 => {
                let mut mask = graph
                    .apply(self.pick(&["Less", "GreaterEqual", "Equal", "NotEqual"]), &[x, y])?;
                if self.below(2) == 0 {
                    let other = graph.apply("LogicalNot", &[flag])?;
                    mask = graph.apply(self.pick(&["LogicalAnd", "LogicalOr"]), &[mask, other])?;
                }
                match self.pick(&["Cast", "Select", "SelectV2"]) {
                    "Cast" => graph.op("Cast").input(mask).attr("DstT", DType::F32).output(),
                    select => graph.apply(select, &[mask, x, z]),
                }
            }
            13 => graph.op("Atan").input(x).after([y.node]).output(),
            14 => graph.apply("ClipByValue", &[x, y, z]),
            _ => {
                let ways = graph.op("Switch").inputs([x, flag]).finish()?;
                let taken = graph.apply("AddV2", &[ways.output(1), y])?;
                let branches =
                    [chain(graph, ways.output(0), &["Neg", "Tanh"]), chain(graph, taken, &["Abs"])];
                graph.apply("Merge", &branches)
            }
        }
    }
}

fn is_same((got, want): (&Tensor, &Tensor)) -> bool {
    let pairs = got.as_slice::<f32>().unwrap().iter().zip(want.as_slice::<f32>().unwrap());
    got.shape() == want.shape()
        && pairs.into_iter().all(|(a, b)| a == b || a.is_nan() && b.is_nan())
}

#[test]
fn random_graphs_give_the_same_values_and_errors() {
    let mut dice = Dice(TestRng::from_seed(RngAlgorithm::ChaCha, &[3; 32]));
    let (mut fused, mut succeeded) = (0, 0);
    for case in 0..400 {
        let mut graph = Graph::new();
        let inputs = ["a", "b", "c"].map(|name| input(&mut graph, name, DType::F32));
        let (flag, mut values) = (input(&mut graph, "flag", DType::Bool), inputs.to_vec());
        for _ in 0..2 + dice.below(12) {
            values.push(dice.grow(&mut graph, &values, flag).unwrap());
        }
        let mut fetches = vec![values[values.len() - 1], dice.recent(&values)];
        // A pure node that is only waited for is dropped, together with its errors.
        fetches.extend(graph.nodes().flat_map(|(_, node)| &node.controls).map(|&id| id.output(0)));
        let sessions = [OptLevel::None, OptLevel::Graph, OptLevel::JitAlways]
            .map(|level| session(&graph, level));
        for _ in 0..4 {
            let full =
                [dice.pick(&[1, 2]), dice.pick(&[0, 2, 2, 6, 6]), dice.pick(&[2, 4, 20, 132])];
            let mut feeds = inputs
                .map(|x| (x, array(&full[dice.pick(&[0, 0, 0, 0, 1, 2, 3])..], dice.below(99))))
                .to_vec();
            feeds.push((flag, Tensor::scalar(dice.below(2) == 0)));
            let (want, _) = run(&sessions[0], &feeds, &fetches);
            for session in &sessions[1..] {
                let (got, plan) = run(session, &feeds, &fetches);
                let agrees = match (&got, &want) {
                    (Ok(got), Ok(want)) => got.iter().zip(want).all(is_same),
                    (Err(got), Err(want)) => got.code() == want.code(),
                    _ => false,
                };
                assert!(agrees, "case {case} on {feeds:?}\n{plan}\ngot {got:?}\nwant {want:?}");
                fused += usize::from(plan.contains("Fused") && got.is_ok());
                succeeded += usize::from(got.is_ok());
            }
        }
    }
    assert!(succeeded > 1000 && fused > succeeded / 2, "{fused} of {succeeded} runs were fused");
}

#[test]
fn a_recurrent_cell_is_one_region_for_any_number_of_shapes() {
    let mut graph = Graph::new();
    let (z, c) = (input(&mut graph, "z", DType::F32), input(&mut graph, "c", DType::F32));
    let axis = graph.constant(1).unwrap();
    let parts = graph.op("Split").inputs([axis, z]).attr("num_split", 4).finish().unwrap();
    let gates = ["Sigmoid", "Sigmoid", "Tanh", "Sigmoid"];
    let [i, f, g, o] = std::array::from_fn(|at| chain(&mut graph, parts.output(at), &[gates[at]]));
    let terms = [[f, c], [i, g]].map(|pair| graph.apply("Mul", &pair).unwrap());
    let cell = graph.apply("AddV2", &terms).unwrap();
    let squashed = chain(&mut graph, cell, &["Tanh"]);
    let fetches = [cell, graph.apply("Mul", &[o, squashed]).unwrap()];
    let (plain, fused) = (session(&graph, OptLevel::None), session(&graph, OptLevel::Jit));
    for rows in (0..20).chain([600]) {
        let feeds = [(z, array(&[rows, 128], 0)), (c, array(&[rows, 32], 1))];
        let (got, plan) = run(&fused, &feeds, &fetches);
        assert_eq!(got, run(&plain, &feeds, &fetches).0);
        assert!(plan.contains("fused 10 ops"), "{plan}");
    }
}

#[test]
fn an_error_names_the_node_inside_a_region() {
    let mut graph = Graph::new();
    let (x, y) = (input(&mut graph, "x", DType::F32), input(&mut graph, "y", DType::F32));
    let size = chain(&mut graph, x, &["Abs"]);
    let sum = graph.op("AddV2").name("culprit").inputs([size, y]).output().unwrap();
    let result = chain(&mut graph, sum, &["Exp"]);
    let feeds = [(x, array(&[2], 0)), (y, array(&[3], 0))];
    let (got, plan) = run(&session(&graph, OptLevel::Jit), &feeds, &[result]);
    assert!(plan.contains("fused 3 ops"), "{plan}");
    assert_eq!(got.unwrap_err().node(), Some("culprit"));
}

#[test]
fn a_producer_is_not_fused_with_its_consumer() {
    let mut graph = Graph::new();
    let x = input(&mut graph, "x", DType::F32);
    let types = attrs! { component_types: vec![DType::F32] };
    let queue = graph.op("FIFOQueueV2").attrs(&types).output().unwrap();
    let produced = chain(&mut graph, x, &["Neg", "Abs"]);
    let enqueue = graph.op("QueueEnqueueV2").inputs([queue, produced]).finish().unwrap();
    let consumed = graph.op("QueueDequeueV2").input(queue).attrs(&types).output().unwrap();
    let sum = graph.apply("AddV2", &[produced, consumed]).unwrap();
    let sum = graph.output_name(sum);
    let got = session(&graph, OptLevel::Jit).run(
        [("x", Tensor::scalar(2f32))],
        &[&sum],
        &[&graph[enqueue].name],
    );
    assert_eq!(got, Ok(vec![Tensor::scalar(4f32)]));
}

/// An optimiser makes a gradient's ops wait for each other, and each iteration for a trigger.
#[test]
fn a_gradient_loop_is_fused_across_its_gates() -> Result<()> {
    let mut graph = Graph::new();
    let (x, zero) = (input(&mut graph, "x", DType::F32), graph.constant(0)?);
    let (one, three) = (graph.constant(1)?, graph.constant(3)?);
    let mut enter = |value, is_constant: bool| {
        graph
            .op("Enter")
            .input(value)
            .attr("frame_name", "f")
            .attr("is_constant", is_constant)
            .output()
    };
    let (starts, one, three) =
        ([enter(zero, false)?, enter(x, false)?], enter(one, true)?, enter(three, true)?);
    let [count, value] =
        starts.map(|start| graph.op("Merge").input_list([start, start]).finish().unwrap());
    let goes_on = graph.apply("Less", &[count.into(), three])?;
    let switches = [count, value]
        .map(|merge| graph.op("Switch").inputs([merge.into(), goes_on]).finish().unwrap());
    let checked =
        graph.op("CheckNumerics").input(switches[1].output(1)).attr("message", "").output()?;
    let (left, right) = (graph.apply("Tanh", &[checked])?, graph.apply("Neg", &[checked])?);
    let gated = graph.op("Square").input(left).after([right.node]).output()?;
    let sum = graph.apply("AddV2", &[gated, right])?;
    let trigger = graph.op("ControlTrigger").after([checked.node]).finish()?;
    let more = graph.apply("AddV2", &[switches[0].output(1), one])?;
    for (merge, next) in [(count, more), (value, sum)] {
        let next = graph.op("NextIteration").input(next).after([trigger]).output()?;
        graph.edit(merge, |merge| merge.inputs[1] = next)?;
    }
    let last = graph.apply("Exit", &[switches[1].output(0)])?;
    let feeds = [(x, array(&[40], 0))];
    let (actual, plan) = run(&session(&graph, OptLevel::Graph), &feeds, &[last]);
    assert_eq!(actual?, run(&session(&graph, OptLevel::None), &feeds, &[last]).0?);
    assert!(plan.contains("fused 4 ops"), "{plan}");
    Ok(())
}
