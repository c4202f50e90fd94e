//! Teaches a SavedModel's last layer one writer's digits, and saves the new weights. From the
//! repository's root: `cargo run -p flowstone --example fine_tune -- [CHECKPOINT_PREFIX]`.

use flowstone::{DType, Graph, Model, PartialShape, Result, Tensor, gradients};

/// A one with a long flag, and a seven with a bar.
const PICTURES: [&str; 8] = [
    ".....##.  .######.",
    "....###.  ......#.",
    "...##.#.  .....#..",
    "..##..#.  ..#####.",
    ".##...#.  ....#...",
    "......#.  ...#....",
    "......#.  ...#....",
    "......#.  ..#.....",
];
const LABELS: [i32; 2] = [1, 7];

/// Adds a cross-entropy `loss`, and a `train` node that takes a step down it.
fn add_training(graph: &mut Graph, probabilities: &str, variables: [&str; 2]) -> Result<()> {
    let labels = graph.placeholder("labels", DType::I32, PartialShape::new([None]))?;
    let logits = graph.apply("Log", &[graph.output_named(probabilities)?])?;
    let losses = graph.apply("SparseSoftmaxCrossEntropyWithLogits", &[logits, labels])?;
    let (batch_axis, rate) = (graph.constant(0)?, graph.constant(0.005f32)?);
    let loss = graph.op("Mean").name("loss").inputs([losses, batch_axis]).output()?;

    let variables = [graph.output_named(variables[0])?, graph.output_named(variables[1])?];
    let slopes: Vec<_> = gradients(graph, &[loss], &variables)?.into_iter().flatten().collect();
    let mut updates = Vec::new();
    for (variable, &slope) in variables.into_iter().zip(&slopes) {
        let update = graph.op("ResourceApplyGradientDescent").inputs([variable, rate, slope]);
        // No variable may change until every gradient has been computed.
        updates.push(update.after(slopes.iter().map(|slope| slope.node)).finish()?);
    }
    graph.op("NoOp").name("train").after(updates).finish().map(drop)
}

fn main() -> Result<()> {
    let model = Model::load("examples/digits/model")?;
    let (session, signature) = (model.session(), model.default_signature()?);
    let probabilities = &signature.outputs["probabilities"].name;
    add_training(&mut session.graph().write(), probabilities, ["kernel2", "bias2"])?;

    let dots = [0, 10].into_iter().flat_map(|left| PICTURES.map(|row| &row[left..left + 8]));
    let pixels: Vec<u8> =
        dots.flat_map(str::bytes).map(|dot| if dot == b'#' { 0 } else { 255 }).collect();
    let images = Tensor::from_slice([2, 8, 8, 1], &pixels)?;
    for step in 0..=40 {
        let feeds = [(&*signature.inputs["image"].name, images.clone()), ("labels", LABELS.into())];
        let loss = session.run(feeds, &["loss"], &["train"])?;
        if step % 10 == 0 {
            println!("step {step:2}: loss {:.4}", loss[0].to_scalar::<f32>()?);
        }
    }
    println!("digits: {:?}", model.run([("image", images)], &["digit"])?[0].as_slice::<i64>()?);
    // `flowstone run examples/digits/model --checkpoint PREFIX` uses the result.
    std::env::args_os().nth(1).map_or(Ok(()), |prefix| model.save(prefix))
}
