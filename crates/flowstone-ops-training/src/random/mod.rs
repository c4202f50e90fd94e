//! Random ops. Each pairs a [`Source`] of Philox streams with a distribution.

mod candidates;
mod crop;
mod parametric;
mod plain;
mod source;

use flowstone_runtime::prelude::*;
use source::Source;

/// Makes an op's output from its inputs and a source of streams.
type Draw = fn(&Context<'_>, &Source) -> Result<Tensor>;

const OPS: [(&[&str], Draw); 11] = [
    (
        &["RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2", "StatefulUniform"],
        plain::uniform,
    ),
    (
        &[
            "RandomStandardNormal",
            "StatelessRandomNormal",
            "StatelessRandomNormalV2",
            "StatefulStandardNormal",
            "StatefulStandardNormalV2",
        ],
        plain::normal,
    ),
    (
        &[
            "TruncatedNormal",
            "StatelessTruncatedNormal",
            "StatelessTruncatedNormalV2",
            "StatefulTruncatedNormal",
        ],
        plain::truncated_normal,
    ),
    (
        &[
            "RandomUniformInt",
            "StatelessRandomUniformInt",
            "StatelessRandomUniformIntV2",
            "StatefulUniformInt",
        ],
        plain::integers_in_range,
    ),
    (
        &[
            "NonDeterministicInts",
            "StatelessRandomUniformFullInt",
            "StatelessRandomUniformFullIntV2",
            "StatefulUniformFullInt",
        ],
        plain::integers,
    ),
    (&["RandomShuffle", "StatelessShuffle"], plain::shuffle),
    (&["Multinomial", "StatelessMultinomial"], parametric::multinomial),
    (&["RandomGamma", "StatelessRandomGammaV2", "StatelessRandomGammaV3"], parametric::gamma),
    (&["RandomPoisson", "RandomPoissonV2", "StatelessRandomPoisson"], parametric::poisson),
    (&["StatelessRandomBinomial", "StatefulRandomBinomial"], parametric::binomial),
    (
        &["ParameterizedTruncatedNormal", "StatelessParameterizedTruncatedNormal"],
        parametric::truncated_normal,
    ),
];

pub(crate) fn register(registry: &mut Registry) {
    for (names, draw) in OPS {
        for name in names {
            // Stateless ops aren't pure either: folding one would store its whole output in the plan.
            let effects =
                if name.starts_with("Stateful") { Effects::Writes } else { Effects::Reads };
            registry.op(name).effects(effects).shape(output_shape).kernel(Cpu, [], move |node| {
                let source = Source::new(node)?;
                Ok(move |ctx: &mut Context<'_>| {
                    let output = draw(ctx, &source)?;
                    ctx.set_output(0, output)
                })
            });
        }
    }
    source::register(registry);
    candidates::register(registry);
    crop::register(registry);
}

fn output_shape(node: &ShapeContext<'_>) -> Result<Vec<PartialShape>> {
    let shape = match node.op() {
        "RandomShuffle" | "StatelessShuffle" => node.input(0).clone(),
        "Multinomial" | "StatelessMultinomial" => {
            let samples = node.value(1).and_then(|count| count.to_i64().ok()?.try_into().ok());
            PartialShape::new([node.dims::<2>(0)?[0], samples])
        }
        "RandomGamma" | "RandomPoisson" | "RandomPoissonV2" => {
            let (samples, batch) = (node.described_by(0), node.input(1));
            let both = samples.dims().zip(batch.dims());
            both.map_or(PartialShape::UNKNOWN, |(a, b)| PartialShape::new([a, b].concat()))
        }
        _ => node.described_by(node.input_range("shape")?.start),
    };
    Ok(vec![shape])
}

/// The sizes in the op's `shape` input.
fn requested_shape(ctx: &Context<'_>) -> Result<Shape> {
    let sizes = ctx.named_input("shape")?;
    ensure!(sizes.rank() == 1, "shape must be a vector, got shape {}", sizes.shape());
    sizes.to_shape()
}

#[cfg(test)]
mod tests;
