//! Adds an op that TensorFlow lacks: `cargo run -p flowstone --example custom_op`.

use std::sync::Arc;

use flowstone::{
    Context, DType, Device, Effects, Kernel, Registry, Result, Session, SessionOptions,
};

/// Sets values within `threshold` of zero to zero.
struct DeadZone {
    threshold: f32,
}

impl Kernel for DeadZone {
    fn compute(&self, ctx: &mut Context<'_>) -> Result<()> {
        // This is the input's own buffer if nothing else needs it, and otherwise a copy.
        let mut values = ctx.take_unique(0)?;
        for value in values.as_mut_slice::<f32>()?.iter_mut().filter(|x| x.abs() < self.threshold) {
            *value = 0.0;
        }
        ctx.set_output(0, values)
    }
}

fn main() -> Result<()> {
    let mut registry = Registry::clone(&flowstone::registry());
    registry
        .custom_op("DeadZone(x: T) -> (y: T); T: type; threshold: float = 0.5")?
        .effects(Effects::Pure)
        .shape(|node| Ok(vec![node.input(0).clone()]))
        .kernel(Device::Cpu, [("T", DType::F32.into())], |node| {
            Ok(DeadZone { threshold: node.attr("threshold")? })
        });

    // To load a model that uses the op, set `ModelOptions::registry` instead.
    let mut graph = registry.graph();
    let x = graph.placeholder("x", DType::F32, [3])?;
    graph.op("DeadZone").name("y").input(x).attr("threshold", 1f32).finish()?;
    let session = Session::with_registry(graph, Arc::new(registry), SessionOptions::default())?;
    let outputs = session.run([("x", [0.9f32, -2.0, -0.1].into())], &["y"], &[])?;
    assert_eq!(outputs[0].as_slice::<f32>()?, [0.0, -2.0, 0.0]);
    println!("{:?}", outputs[0]);
    Ok(())
}
