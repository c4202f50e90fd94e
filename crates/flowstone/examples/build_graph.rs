//! Builds `relu(x @ weights + bias)` and runs it: `cargo run -p flowstone --example build_graph`.

use flowstone::{DType, Graph, PartialShape, Session};

fn main() -> flowstone::Result<()> {
    let mut graph = Graph::new();
    let x = graph.placeholder("x", DType::F32, PartialShape::new([None, Some(2)]))?;
    let weights = graph.constant([[1f32, -1.0], [2.0, 0.5]])?;
    let bias = graph.constant([0.5f32, -1.0])?;
    let product = graph.op("MatMul").inputs([x, weights]).attr("transpose_b", false).output()?;
    let sum = graph.apply("BiasAdd", &[product, bias])?;
    graph.op("Relu").name("y").input(sum).finish()?;

    let session = Session::new(graph)?;
    let outputs = session.run([("x", [[1f32, 2.0]].into())], &["y"], &[])?;
    assert_eq!(outputs[0].as_slice::<f32>()?, [5.5, 0.0]);
    println!("{:?}", outputs[0]);
    Ok(())
}
