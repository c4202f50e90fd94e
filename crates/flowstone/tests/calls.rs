//! The ways in which graphs call a function.

use flowstone::{Code, DType, Graph, PartialShape, Session, Tensor};
use flowstone_graph::{Body, FuncRef};

#[test]
fn serving_and_remote_calls_run_here_and_now() -> flowstone::Result<()> {
    let mut graph = Graph::new();
    let x = graph.placeholder("x", DType::I32, PartialShape::UNKNOWN)?;
    let mut inner = graph.clone();
    let results = vec![inner.apply("Neg", &[x])?];
    let body = Body { graph: inner, arguments: vec![x], results, control_results: vec![] };
    graph.library_mut().add_function(body.to_function("negate")?)?;
    let negate = FuncRef::new("negate");
    let target = graph.constant("/job:worker/cpu:0")?;
    let batched = graph.op("BatchFunction").name("batched").input_list([x]).input_list([]);
    let batched = batched
        .attr("num_batch_threads", 1)
        .attr("max_batch_size", 64)
        .attr("batch_timeout_micros", i64::MAX);
    batched.attr("f", negate.clone()).attr("Tout", [DType::I32]).finish()?;
    graph
        .op("RemoteCall")
        .name("remote")
        .inputs([target, x])
        .attr("f", negate.clone())
        .attr("Tout", [DType::I32])
        .finish()?;
    let unknown =
        graph.op("PartitionedCall").name("unknown").input(x).attr("executor_type", "OTHER");
    unknown.attr("f", negate).attr("Tout", [DType::I32]).finish()?;

    let session = Session::new(graph)?;
    let run = |fetch| {
        session.run([("x", Tensor::from([1, 2]))], &[fetch], &[]).map_err(|error| error.code())
    };
    assert_eq!(run("batched"), Ok(vec![[-1, -2].into()]));
    assert_eq!(run("remote"), run("batched"));
    assert_eq!(run("unknown"), Err(Code::NotFound));
    Ok(())
}
