//! Draws which pixels a model's answer depends on most. From the repository's root:
//! `cargo run -p flowstone --example saliency`.

use flowstone::{Model, Session, Tensor, gradients};

const PICTURE: [&str; 8] = [
    ".######.", "......#.", ".....##.", "....##..", "...##...", "...#....", "..##....", "..#.....",
];
/// The scope of the function that the signature calls.
const INSIDE: &str = "StatefulPartitionedCall/StatefulPartitionedCall";
const SHADES: [char; 5] = [' ', '.', '+', '*', '#'];

fn main() -> flowstone::Result<()> {
    // The model takes bytes, which have no gradient. Freezing it inlines its functions, so that
    // the first real-valued tensor and the logits can be named.
    let mut graph = Model::load("examples/digits/model")?.freeze(&[], &["probabilities"])?;
    let pixels = graph.output_named(&format!("{INSIDE}/resize/ResizeArea"))?;
    let logits = graph.output_named(&format!("{INSIDE}/dense/BiasAdd"))?;
    let classes = graph.constant(1)?;
    let best = graph.apply("Max", &[logits, classes])?;
    let slope = gradients(&mut graph, &[best], &[pixels])?[0].expect("the logits read the pixels");
    let saliency = graph.apply("Abs", &[slope])?;

    let image: Vec<f32> =
        PICTURE.concat().chars().map(|dot| if dot == '#' { 0.0 } else { 255.0 }).collect();
    let (feed, fetch) = (graph.output_name(pixels), graph.output_name(saliency));
    let image = Tensor::from_slice([1, 8, 8, 1], &image)?;
    let outputs = Session::new(graph)?.run([(&*feed, image)], &[&fetch], &[])?;

    let map = outputs[0].as_slice::<f32>()?;
    let largest = map.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
    for (picture, row) in PICTURE.iter().zip(map.chunks(8)) {
        let shade = |value: &f32| SHADES[(value / largest * 4.0).round() as usize];
        println!("{picture}   {}", String::from_iter(row.iter().map(shade)));
    }
    Ok(())
}
