//! `QuantizeV2` and `Dequantize`: between floats and quantised integers.

use super::{Channels, symmetric_scale};
use crate::number::finite_range;
use crate::prelude::*;

pub(super) fn register(registry: &mut Registry) {
    pure(registry, "QuantizeV2", DTypes::QUANTIZED, shapes::same, quantize);
    pure(registry, "Dequantize", DTypes::QUANTIZED, shapes::same, dequantize);
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    MinCombined,
    MinFirst,
    Scaled,
}

#[derive(Clone, Copy)]
struct Scheme {
    mode: Mode,
    axis: i64,
    /// The lowest and the highest integer in use.
    levels: (f64, f64),
}

impl Scheme {
    fn new(op: &Operation) -> Result<Scheme> {
        let mode = match op.attr("mode")? {
            "MIN_COMBINED" => Mode::MinCombined,
            "MIN_FIRST" => Mode::MinFirst,
            "SCALED" => Mode::Scaled,
            other => bail!(
                InvalidArgument,
                "mode must be 'MIN_COMBINED', 'MIN_FIRST' or 'SCALED', but is '{other}'"
            ),
        };
        let (axis, (lowest, highest)) = (op.attr("axis")?, finite_range(op.attr("T")?));
        if mode == Mode::MinFirst && axis != -1 {
            bail!(Unimplemented, "MIN_FIRST mode is not implemented with axis != -1");
        }
        let is_narrow = mode == Mode::Scaled && op.attr("narrow_range")?;
        Ok(Scheme { mode, axis, levels: (lowest + f64::from(is_narrow), highest) })
    }

    fn steps(self) -> f64 {
        self.levels.1 - self.levels.0
    }
}

/// One channel's range, and the levels that a unit of it spans.
struct Scaling {
    min: f32,
    max: f32,
    scale: f32,
}

fn quantize(op: &Operation) -> Built {
    let (scheme, dtype, least_range): (_, DType, f32) =
        (Scheme::new(op)?, op.attr("T")?, op.attr("ensure_minimum_range")?);
    let ties_to_even = op.attr::<&str>("round_mode")? == "HALF_TO_EVEN";
    ensure!(
        !ties_to_even || scheme.mode == Mode::Scaled,
        "Round mode 'HALF_TO_EVEN' is only supported for mode 'SCALED'"
    );
    let (lowest, highest) = (scheme.levels.0 as f32, scheme.levels.1 as f32);
    let scaling = move |(low, high): (f32, f32)| {
        ensure!(
            !high.lt(&low),
            "input_max_range must be larger than input_min_range, but {high} < {low}"
        );
        let min = low.min(0.0);
        let max = high.max(min + low.abs().max(high.abs()).max(1.0) * least_range).max(0.0);
        Ok(if scheme.mode == Mode::Scaled {
            let (scale, _) = symmetric_scale((min, max), (lowest, highest));
            Scaling { min: lowest / scale, max: highest / scale, scale }
        } else {
            Scaling { min, max, scale: (scheme.steps() / f64::from(max - min)) as f32 }
        })
    };
    let level = move |x: f32, &Scaling { min, max, scale }: &Scaling| {
        let clamped = x.min(max).max(min);
        let level = match scheme.mode {
            Mode::MinCombined => ((clamped - min) * scale + lowest).round(),
            Mode::MinFirst => (x * scale).round() - ((min * scale).round() - lowest),
            Mode::Scaled if ties_to_even => (clamped * scale).round_ties_even(),
            Mode::Scaled => (clamped * scale).round(),
        };
        level.clamp(lowest, highest) as i32
    };
    kernel_of_many(move |ctx| {
        let (x, channels) = (ctx.input(0), Channels::new(ctx.input(0), scheme.axis)?);
        let scalings = channels
            .ranges(ctx.input(1), ctx.input(2))?
            .into_iter()
            .map(scaling)
            .collect::<Result<Vec<_>>>()?;
        let shape: Shape = (scheme.axis != -1).then_some(channels.count).into_iter().collect();
        let (mins, maxes): (Vec<f32>, Vec<f32>) = scalings.iter().map(|s| (s.min, s.max)).unzip();
        let levels = cast(&channels.map(x, &scalings, level)?, dtype)?;
        Ok([levels, Tensor::from_slice(&shape, &mins)?, Tensor::from_slice(&shape, &maxes)?])
    })
}

fn dequantize(op: &Operation) -> Built {
    let (scheme, dtype) = (Scheme::new(op)?, op.attr("dtype")?);
    let (lowest, highest) = (scheme.levels.0 as f32, scheme.levels.1 as f32);
    // A value is `(level + shift) * step + offset`.
    let line = move |(min, max): (f32, f32)| {
        let step = (max - min) / scheme.steps() as f32;
        match scheme.mode {
            Mode::MinCombined => (-lowest, step, min),
            Mode::MinFirst if min == max => (0.0, 0.0, min),
            Mode::MinFirst => (0.0, step, (min / step).round() * step - lowest * step),
            Mode::Scaled if lowest >= 0.0 => (0.0, max / highest, 0.0),
            Mode::Scaled => (0.0, (min / lowest).max(max / highest), 0.0),
        }
    };
    kernel(move |ctx| {
        let (levels, channels) =
            (cast(ctx.input(0), DType::F32)?, Channels::new(ctx.input(0), scheme.axis)?);
        let lines: Vec<_> =
            channels.ranges(ctx.input(1), ctx.input(2))?.into_iter().map(line).collect();
        narrow(
            channels.map(&levels, &lines, |level: f32, &(shift, step, offset)| {
                (level + shift) * step + offset
            })?,
            dtype,
        )
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn matches_tensorflow() {
        crate::check_cases(
            "
            QuantizeV2 T=quint8 | float32 [0, 0.7, 9] | float32 0 | float32 2 => quint8 [0, 89, 255] | float32 0 | float32 2
            QuantizeV2 T=qint8 mode=SCALED | float32 [-1, 0.7] | float32 -2 | float32 2 => qint8 [-64, 44] | float32 -2.01575 | float32 2
            QuantizeV2 T=quint8 mode=MIN_FIRST | float32 [-1, 0.7] | float32 -2 | float32 3 => quint8 [51, 138] | float32 -2 | float32 3
            Dequantize | qint8 [-128, 0] | float32 -1 | float32 1 => float32 [-1, 0.00392163]
            Dequantize mode=MIN_FIRST | quint8 [0, 200] | float32 -1 | float32 2 => float32 [-1, 1.35294]
            ",
        );
    }
}
