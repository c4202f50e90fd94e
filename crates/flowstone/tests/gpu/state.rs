//! Stacks, queues, lists and variables that hold device tensors.

use flowstone::{Code, Dataflow, QueueOrder};
use flowstone_runtime::testing::assert_close;

use super::*;

const ROUNDS: i32 = 64;
const SIZE: usize = 4096;

/// The gradient of a loop `h = tanh(h + x)` with respect to `x`, as TensorFlow would build it:
/// the forward loop keeps each `h` on a stack, and the backward one pops them.
fn loop_gradient(swap_memory: bool) -> Result<(Graph, Output, Output)> {
    let mut graph = Graph::new();
    let (x, stack) = (input(&mut graph, "x"), graph.stack(DType::F32, None)?);
    let (zero, one, rounds) = (graph.constant(0)?, graph.constant(1)?, graph.constant(ROUNDS)?);
    let goes_on = |graph: &mut Graph, state: &[Output]| graph.apply("Less", &[state[0], rounds]);
    let last = graph.while_loop(&[zero, x], goes_on, |graph, state| {
        let sum = graph.apply("AddV2", &[state[1], x])?;
        let h = graph.apply("Tanh", &[sum])?;
        let h = graph.push_onto(stack, h).attr("swap_memory", swap_memory).output()?;
        Ok(vec![graph.apply("AddV2", &[state[0], one])?, h])
    })?[1];
    let (ones, zeros) = (graph.apply("OnesLike", &[last])?, graph.apply("ZerosLike", &[last])?);
    let gradient = graph.while_loop(&[zero, ones, zeros], goes_on, |graph, state| {
        let h = graph.pop_from(stack)?.output()?;
        let flow = graph.apply("TanhGrad", &[h, state[1]])?;
        Ok(vec![
            graph.apply("AddV2", &[state[0], one])?,
            flow,
            graph.apply("AddV2", &[state[2], flow])?,
        ])
    })?[2];
    Ok((graph, x, gradient))
}

#[test]
fn stacks_of_four_times_the_limit_need_swap_memory() -> Result<()> {
    let limit = ROUNDS as usize * SIZE * size_of::<f32>() / 4;
    for swap_memory in [false, true].into_iter().filter(|_| has_gpu()) {
        let (graph, x, gradient) = loop_gradient(swap_memory)?;
        let feeds = [(x, array(&[SIZE], 0))];
        let expected = run(&session(&graph, DeviceChoice::Cpu), &feeds, &[gradient])?;
        let mut limited = options(DeviceChoice::Gpu);
        limited.gpu_memory_limit = Some(limit);
        let session = Session::with_options(graph, limited)?;
        let (outcome, done) = (run(&session, &feeds, &[gradient]), metrics(&session));
        if swap_memory {
            assert_close(&outcome?[0], &expected[0], 1e-3);
            assert!(done.swaps_out >= 48 && done.swaps_in == done.swaps_out, "{done:?}");
            assert_eq!((done.uploads, done.downloads), (1, 1));
        } else {
            assert_eq!(outcome.unwrap_err().code(), Code::ResourceExhausted);
        }
        assert!(done.peak_bytes <= limit as u64 && done.bytes_in_use == 0, "{done:?}");
    }
    Ok(())
}

#[test]
fn stacks_keep_numbers_on_the_device_and_int32_and_bool_on_the_host() -> Result<()> {
    let halves = Tensor::vector(&[1.5, -2.0, 3.0].map(flowstone::f16::from_f32));
    let cases = [
        (array(&[5], 0), 1),
        (halves, 1),
        (Tensor::vector(&[1i64 << 40, -1]), 1),
        (Tensor::vector(&[1i32, 2]), 0),
        (Tensor::vector(&[true, false]), 0),
    ];
    for (value, transfers) in cases.into_iter().filter(|_| has_gpu()) {
        let mut graph = Graph::new();
        let x = graph.placeholder("x", value.dtype(), PartialShape::UNKNOWN)?;
        let stack = graph.stack(value.dtype(), Some(1))?;
        let push = graph.push_onto(stack, x).finish()?;
        let popped = graph.pop_from(stack)?.after([push]).output()?;
        let copy = graph.apply("Snapshot", &[popped])?;
        let session = session(&graph, DeviceChoice::Gpu);
        assert_eq!(run(&session, &[(x, value.clone())], &[copy])?, [value]);
        assert_eq!(
            (metrics(&session).uploads, metrics(&session).downloads),
            (transfers, transfers)
        );
    }
    Ok(())
}

#[test]
fn queue_elements_stay_on_the_device_between_runs() -> Result<()> {
    let mut graph = Graph::new();
    let queue = graph.queue("q", QueueOrder::Fifo, Some(4), &[(DType::F32, [6].into())])?;
    let x = input(&mut graph, "x");
    let negated = graph.apply("Neg", &[x])?;
    graph.enqueue(queue, &[negated]).name("put").finish()?;
    let taken = graph.dequeue(queue)?.output()?;
    graph.op("Neg").name("one").input(taken).finish()?;
    let batch = graph.dequeue_many(queue, 2)?.output()?;
    graph.op("Neg").name("two").input(batch).finish()?;
    graph.op("QueueSizeV2").name("size").input(queue).finish()?;
    if !has_gpu() {
        return Ok(());
    }
    let (session, rows) = (session(&graph, DeviceChoice::Gpu), array(&[3, 6], 0));
    for row in 0..3 {
        session.run([("x", rows.row(row)?)], &[], &["put"])?;
    }
    assert_eq!(session.run([], &["size"], &[])?, [3.into()]);
    assert_eq!(session.run([], &["one"], &[])?, [rows.row(0)?]);
    assert_eq!((metrics(&session).uploads, metrics(&session).downloads), (3, 1));
    assert_eq!(session.run([], &["two"], &[])?, [rows.rows(1..3)?]);
    Ok(())
}

#[test]
fn training_leaves_variables_on_the_device() -> Result<()> {
    // Each optimiser's slots, and the settings before and after its gradient.
    let optimizers = [
        ("GradientDescent", 0, 1, 0),
        ("Momentum", 1, 1, 1),
        ("KerasMomentum", 1, 1, 1),
        ("RMSProp", 2, 4, 0),
        ("Adam", 2, 6, 0),
    ];
    for (name, slots, before, after) in optimizers.into_iter().filter(|_| has_gpu()) {
        let mut graph = Graph::new();
        let (x, start) = (input(&mut graph, "x"), graph.constant(Tensor::filled([40], 0.5f32)?)?);
        let (mut inputs, mut assignments) = (Vec::new(), Vec::new());
        for _ in 0..=slots {
            let handle = graph
                .op("VarHandleOp")
                .attr("dtype", DType::F32)
                .attr("shape", PartialShape::UNKNOWN);
            inputs.push(handle.output()?);
            assignments.push(
                graph.op("AssignVariableOp").inputs([inputs[inputs.len() - 1], start]).finish()?,
            );
        }
        graph.op("NoOp").name("init").after(assignments).finish()?;
        let read = graph
            .op("ReadVariableOp")
            .name("w")
            .input(inputs[0])
            .attr("dtype", DType::F32)
            .output()?;
        let gradient = graph.apply("Mul", &[read, x])?;
        for index in 0..=before + after {
            inputs.push(if index == before {
                gradient
            } else {
                graph.constant(0.3 + 0.1 * index as f32)?
            });
        }
        let update = graph.op(&format!("ResourceApply{name}")).inputs(inputs.clone()).finish()?;
        graph
            .op("AssignSubVariableOp")
            .name("train")
            .inputs([inputs[0], x])
            .after([update])
            .finish()?;
        let train = |session: &Session| {
            session.run([], &[], &["init"])?;
            (0..3).try_for_each(|step| {
                session.run([("x", array(&[40], step))], &[], &["train"]).map(drop)
            })?;
            session.run([], &["w"], &[])
        };
        let on_gpu = session(&graph, DeviceChoice::Gpu);
        assert_close(&train(&on_gpu)?[0], &train(&session(&graph, DeviceChoice::Cpu))?[0], 1e-4);
        let done = metrics(&on_gpu);
        assert_eq!((done.uploads, done.downloads, done.fallbacks), (4 + slots, 1, 0), "{name}");
    }
    Ok(())
}

#[test]
fn a_list_is_taken_apart_and_stacked_on_the_device() -> Result<()> {
    let mut graph = Graph::new();
    let (x, any, zero) = (input(&mut graph, "x"), graph.constant(-1)?, graph.constant(0)?);
    let list = graph.apply("TensorListFromTensor", &[x, any])?;
    let item = graph
        .op("TensorListGetItem")
        .inputs([list, zero, any])
        .attr("element_dtype", DType::F32)
        .output()?;
    let item = graph.apply("Neg", &[item])?;
    let list = graph.apply("TensorListPushBack", &[list, item])?;
    let stacked = graph
        .op("TensorListStack")
        .inputs([list, any])
        .attr("element_dtype", DType::F32)
        .output()?;
    if has_gpu() {
        let (on_gpu, feeds) = (session(&graph, DeviceChoice::Gpu), [(x, array(&[5, 3], 0))]);
        let expected = run(&session(&graph, DeviceChoice::Cpu), &feeds, &[stacked])?;
        assert_eq!(run(&on_gpu, &feeds, &[stacked])?, expected);
        assert_eq!((metrics(&on_gpu).uploads, metrics(&on_gpu).downloads), (1, 1));
    }
    Ok(())
}
