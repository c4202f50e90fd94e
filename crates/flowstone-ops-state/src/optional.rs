//! Optionals: a tuple of tensors, or nothing.

use flowstone_runtime::prelude::*;

use crate::nested::{self, Add, container};

pub(crate) fn register(registry: &mut Registry) {
    use Effects::Pure;
    registry
        .op("OptionalNone")
        .effects(Pure)
        .shape(shape::scalar)
        .compute([], |ctx| ctx.set_output(0, Optional::tensor(None)?));
    registry.op("OptionalFromValue").effects(Pure).shape(shape::scalar).compute([], |ctx| {
        let components = (0..ctx.num_inputs()).map(|index| ctx.take_input(index)).collect();
        ctx.set_output(0, Optional::tensor(Some(components))?)
    });
    registry.op("OptionalHasValue").effects(Pure).shape(shape::scalar).compute([], |ctx| {
        let has_value = container::<Optional>(ctx.input(0))?.components.is_some();
        ctx.set_output(0, has_value.into())
    });
    registry.op("OptionalGetValue").effects(Pure).shape(|node| node.attr("output_shapes")).kernel(
        Cpu,
        [],
        get_value,
    );
}

/// The value of an optional tensor.
pub struct Optional {
    components: Option<Vec<Tensor>>,
    depth: usize,
}

impl Optional {
    pub(crate) const KIND: &str = "Optional";

    /// A scalar variant that holds these components, or nothing.
    pub fn tensor(components: Option<Vec<Tensor>>) -> Result<Tensor> {
        let deeper = |depth: usize, component| Ok(depth.max(nested::depth_around(component)?));
        let depth: Result<usize> = components.iter().flatten().try_fold(0, deeper);
        Ok(Variant::new(Optional { depth: depth?, components }).into())
    }

    pub(crate) fn depth(&self) -> usize {
        self.depth
    }
}

impl VariantValue for Optional {
    fn kind(&self) -> &'static str {
        Optional::KIND
    }

    fn zeros_like(&self) -> Result<Variant> {
        let zeros =
            self.components.as_ref().map(|all| all.iter().map(nested::zeros_like).collect());
        Ok(Variant::new(Optional { components: zeros.transpose()?, depth: self.depth }))
    }

    fn add(&self, other: &Variant, add: Add<'_>) -> Result<Variant> {
        let other = other.get::<Optional>()?;
        let components = match (&self.components, &other.components) {
            (None, None) => None,
            (Some(a), Some(b)) if a.len() == b.len() => {
                Some(a.iter().zip(b).map(|(a, b)| nested::sum(a, b, add)).collect::<Result<_>>()?)
            }
            _ => {
                bail!(InvalidArgument, "Cannot add optionals with different numbers of components")
            }
        };
        Ok(Variant::new(Optional { components, depth: self.depth.max(other.depth) }))
    }
}

fn get_value(node: &Build<'_>) -> Result<impl Kernel + use<>> {
    let shapes: Vec<PartialShape> = node.attr("output_shapes")?;
    ensure!(shapes.len() == node.output_types().len(), "each output type needs one shape");
    Ok(move |ctx: &mut Context<'_>| {
        let optional = ctx.take_input(0);
        let Some(components) = &container::<Optional>(&optional)?.components else {
            bail!(InvalidArgument, "The given optional does not have a value.");
        };
        for (index, (component, shape)) in components.iter().zip(&shapes).enumerate() {
            let actual = component.shape();
            ensure!(
                shape.accepts(actual),
                "component {index} must have shape {shape}, got {actual}"
            );
        }
        ctx.set_outputs(components.iter().cloned())
    })
}

#[cfg(test)]
mod tests {
    use flowstone_runtime::testing::{Harness, attrs};

    use super::*;

    #[test]
    fn gives_back_only_what_it_holds() {
        let harness = Harness::new(register);
        let some = harness.eval("OptionalFromValue", attrs! {}, [[1, 2].into()]).unwrap();
        let none = harness.eval("OptionalNone", attrs! {}, []).unwrap();
        let get = |optional: &Tensor, dtype: DType, size: usize| {
            let attrs = attrs! { output_types: [dtype], output_shapes: [Shape::from([size])] };
            harness.eval("OptionalGetValue", attrs, [optional.clone()]).ok()
        };
        assert_eq!(get(&some, DType::I32, 2), Some([1, 2].into()));
        assert_eq!(get(&nested::zeros_like(&some).unwrap(), DType::I32, 2), Some([0, 0].into()));
        for (optional, dtype, size) in
            [(&none, DType::I32, 2), (&some, DType::F32, 2), (&some, DType::I32, 3)]
        {
            assert_eq!(get(optional, dtype, size), None);
        }
        assert_eq!(harness.eval("OptionalHasValue", attrs! {}, [none]), Ok(false.into()));
    }

    #[test]
    fn nesting_has_a_limit() {
        let nest = |inner, _| Optional::tensor(Some(vec![inner]));
        assert!((0..101).try_fold(Tensor::from(1), nest).is_ok());
        assert_eq!((0..102).try_fold(1.into(), nest).unwrap_err().code(), Code::ResourceExhausted);
    }
}
