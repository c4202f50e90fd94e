//! Loads a SavedModel and runs it. From the repository's root:
//! `cargo run -p flowstone --example classify`.

use flowstone::{Model, Tensor};

const PICTURE: [&str; 8] = [
    "..####..", ".....##.", ".....##.", "...###..", ".....##.", ".....##.", "..#..##.", "..####..",
];

fn main() -> flowstone::Result<()> {
    let pixels: Vec<u8> =
        PICTURE.concat().bytes().map(|dot| if dot == b'#' { 0 } else { 255 }).collect();
    let image = Tensor::from_slice([1, 8, 8, 1], &pixels)?;

    let model = Model::load("examples/digits/model")?;
    let outputs = model.call("serving_default", [("image", image)])?;
    println!("digit: {}", outputs["digit"].item::<i64>()?);
    println!("probabilities: {:.3?}", outputs["probabilities"].as_slice::<f32>()?);
    Ok(())
}
