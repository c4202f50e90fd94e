//! `SampleDistortedBoundingBox`: a random crop that keeps enough of some object in view.

use flowstone_math::random::Sampler;
use flowstone_runtime::prelude::*;

use super::Source;

pub(super) fn register(registry: &mut Registry) {
    for op in [
        "SampleDistortedBoundingBox",
        "SampleDistortedBoundingBoxV2",
        "StatelessSampleDistortedBoundingBox",
    ] {
        let shapes = |_: &ShapeContext<'_>| Ok(vec![[3].into(), [3].into(), [1, 1, 4].into()]);
        registry.op(op).effects(Effects::Reads).shape(shapes).kernel(Cpu, [], Cropper::new);
    }
}

/// Top, left, bottom and right, in pixels.
type Edges = [i64; 4];

fn area([top, left, bottom, right]: Edges) -> f32 {
    (bottom - top) as f32 * (right - left) as f32
}

fn covers(crop: Edges, object: Edges, share: f32) -> bool {
    let shared: Edges =
        std::array::from_fn(
            |i| if i < 2 { crop[i].max(object[i]) } else { crop[i].min(object[i]) },
        );
    let visible = if shared[0] > shared[2] || shared[1] > shared[3] { 0.0 } else { area(shared) };
    area(object) >= 1.0 && visible / area(object) >= share
}

struct Cropper {
    source: Source,
    aspects: [f32; 2],
    areas: [f32; 2],
    attempts: u32,
    covered: Option<f32>,
    defaults_to_image: bool,
}

impl Cropper {
    fn new(node: &Build<'_>) -> Result<Cropper> {
        let range = |name, limit: f32| match node.attr::<Vec<f32>>(name)?[..] {
            [low, high] if [low, high].iter().all(|&end| end > 0.0 && end <= limit) => {
                Ok([low, high])
            }
            ref other => {
                bail!(InvalidArgument, "{name} must be two numbers in (0, {limit}], got {other:?}")
            }
        };
        let attempts: i32 = node.attr("max_attempts")?;
        ensure!(attempts > 0, "max_attempts must be positive, got {attempts}");
        Ok(Cropper {
            source: Source::new(node)?,
            aspects: range("aspect_ratio_range", f32::INFINITY)?,
            areas: range("area_range", 1.0)?,
            attempts: attempts as u32,
            covered: node.attrs().optional("min_object_covered")?,
            defaults_to_image: node.attr("use_image_if_no_bounding_boxes")?,
        })
    }

    /// One crop of a random aspect and an allowed area, if that aspect has one. The draws and the
    /// roundings are those that give TensorFlow's crop for a seed.
    fn propose(&self, [rows, columns]: [i64; 2], random: &mut Sampler) -> Option<Edges> {
        let aspect = random.next_f32() * (self.aspects[1] - self.aspects[0]) + self.aspects[0];
        let [least, most] = self.areas.map(|share| share * columns as f32 * rows as f32);
        let rounded = |x: f32| i64::from(x.round_ties_even() as i32);
        let width_at = |height: i64| rounded(height as f32 * aspect);
        let area_at = |height: i64| (height * width_at(height)) as f32;
        let [shortest, mut tallest] = [least, most].map(|area| rounded((area / aspect).sqrt()));
        if width_at(tallest) > columns {
            tallest = ((columns as f64 + 0.5 - 1e-7) / f64::from(aspect)) as i64;
            tallest -= i64::from(width_at(tallest) > columns);
        }
        tallest = tallest.min(rows);
        let mut below = |limit: i64| i64::from(random.below_u32(limit as u32));
        let mut height =
            if shortest < tallest { shortest + below(tallest - shortest + 1) } else { tallest };
        height += i64::from(area_at(height) < least);
        height -= i64::from(area_at(height) > most);
        let width = width_at(height);
        let fits = (1..=rows).contains(&height) && (1..=columns).contains(&width);
        (fits && (least..=most).contains(&area_at(height))).then(|| {
            let [top, left] =
                [rows - height, columns - width].map(|room| if room > 0 { below(room) } else { 0 });
            [top, left, top + height, left + width]
        })
    }
}

impl Kernel for Cropper {
    fn compute(&self, ctx: &mut Context<'_>) -> Result<()> {
        let (size, boxes) = (ctx.input_of_rank(0, 1)?.to_i64s()?, ctx.input_of_rank(1, 3)?);
        let [rows @ 0..0x7fff_ffff, columns @ 0..0x7fff_ffff, _] = size[..] else {
            bail!(
                InvalidArgument,
                "image_size must be a height, a width and a depth, got {size:?}"
            );
        };
        ensure!(
            boxes.shape()[2] == 4,
            "bounding_boxes must have shape [batch,n,4], got {}",
            boxes.shape()
        );
        let boxes = boxes.as_slice::<f32>()?;
        ensure!(
            boxes.iter().all(|edge| (0.0..=1.0).contains(edge)),
            "All bounding box coordinates must be in [0, 1]"
        );
        ensure!(
            !boxes.is_empty() || self.defaults_to_image,
            "without bounding boxes, use_image_if_no_bounding_boxes must be set"
        );
        let covered = self.covered.map_or_else(|| ctx.scalar_input(2), Ok)?;
        ensure!(covered >= 0.0, "min_object_covered must be non-negative, got {covered}");

        let (mut crop, side) = ([0, 0, rows, columns], |edge: usize| size[edge % 2] as f32);
        let mut objects: Vec<Edges> = boxes
            .chunks(4)
            .map(|edges| std::array::from_fn(|i| (edges[i] * side(i)) as i64))
            .collect();
        if objects.is_empty() {
            objects.push(crop);
        }
        let mut random = Sampler::new(self.source.reserve(ctx, self.attempts.into())?);
        for _ in 0..self.attempts {
            ctx.step().check()?;
            let proposal = self.propose([rows, columns], &mut random);
            if let Some(good) =
                proposal.filter(|&crop| objects.iter().any(|&object| covers(crop, object, covered)))
            {
                crop = good;
                break;
            }
        }
        let (dtype, shares) = (ctx.output_dtype(0), [0, 1, 2, 3].map(|i| crop[i] as f32 / side(i)));
        let all_channels = if dtype == DType::U8 { 255 } else { -1 };
        ctx.set_outputs([
            Tensor::from_i64s(dtype, [3], &[crop[0], crop[1], 0])?,
            Tensor::from_i64s(dtype, [3], &[crop[2] - crop[0], crop[3] - crop[1], all_channels])?,
            Tensor::from_slice([1, 1, 4], &shares)?,
        ])
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn gives_tensorflows_crop_for_a_seed() {
        flowstone_runtime::case_table::check(
            super::register,
            "StatelessSampleDistortedBoundingBox | int32 [40, 50, 3] | float32 [[[0, 0, 0.5, 0.5]]] | float32 0.5 | int32 [1, 2] => int32 [3, 7, 0] | int32 [28, 25, -1] | float32 [[[0.075, 0.14, 0.775, 0.64]]]
             SampleDistortedBoundingBox seed=1 seed2=2 use_image_if_no_bounding_boxes=true | int32 [40, 50, 3] | float32[1,0,4] [] => int32 [6, 1, 0] | int32 [16, 16, -1] | float32 [[[0.15, 0.02, 0.55, 0.34]]]
             SampleDistortedBoundingBox | int32 [40, 50, 3] | float32[1,0,4] [] => INVALID_ARGUMENT",
        );
    }
}
