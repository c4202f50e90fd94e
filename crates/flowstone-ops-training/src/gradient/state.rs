//! Conditionals, tensor lists, optionals and TensorArrays.
//!
//! The gradient of a list is a list, in which an item that was never set counts as zeros. Where it
//! can, a rule reads a forward list's length and not the list, so that a loop need not keep it.

use super::formula::*;

/// An op on lists of the node's element type.
fn list_op<'a>(n: &'a Backward, op: &str, inputs: &[Term<'a>]) -> Result<Term<'a>> {
    let attrs = attrs! { element_dtype: n.attr::<DType>("element_dtype")? };
    Ok(n.build(&format!("TensorList{op}"), attrs, inputs))
}

fn any_shape(n: &Backward) -> Term<'_> {
    n.constant(-1)
}

fn row_shape(tensor: Term<'_>) -> Term<'_> {
    tensor.shape().tail(tensor.int(1))
}

/// A zero gradient for the first input.
fn zero_list(n: &Backward) -> Result<Term<'_>> {
    list_op(n, "Reserve", &[any_shape(n), n.input(0).then("TensorListLength")])
}

/// A list cut or padded to the length of the first input.
fn fit_length(list: Term<'_>) -> Term<'_> {
    list.with("TensorListResize", &[list.node().input(0).then("TensorListLength")])
}

/// The gradient of a TensorArray op goes through a second array, which sums what is written to it.
/// The flow values carry nothing but order.
fn tensor_array(n: &Backward, i: usize) -> Result<Term<'_>> {
    let action = n.op().trim_start_matches("TensorArray").trim_end_matches(['V', '2', '3']);
    let version = &n.op()["TensorArray".len() + action.len()..];
    let (last, d) = (n.inputs().len() - 1, n.gradient(0));
    let is_read = matches!(action, "Read" | "Gather" | "Concat");
    if i == 0 || (i == last && !is_read) {
        return Ok(if i == 0 { n.none() } else { d });
    }
    // The forward array may grow until the forward op has run.
    let flow = if is_read { n.input(last).after(d) } else { d.after(n.output(0)) };
    let source = attrs! { source: n.differentiation() };
    let array = n.build(&format!("TensorArrayGrad{version}"), source, &[n.input(0), flow]);
    let flow = flow.after(array);
    let (inverse, inputs) = match action {
        "Read" => ("Write", vec![array, n.input(1), d, flow]),
        "Gather" => ("Scatter", vec![array, n.input(1), d, flow]),
        "Concat" => ("Split", vec![array, d, n.output(1), flow]),
        "Write" => ("Read", vec![array, n.input(1), flow]),
        "Scatter" => ("Gather", vec![array, n.input(1), flow]),
        _ => ("Concat", vec![array, flow]),
    };
    let attrs = if is_read {
        attrs! {}
    } else {
        attrs! { dtype: n.input(i).dtype() }
    };
    Ok(n.build(&format!("TensorArray{inverse}{version}"), attrs, &inputs))
}

pub(super) const RULES: &[Entry] = &[
    ("Switch RefSwitch", |n, _| Ok(n.gradient(0).with("Merge", &[n.gradient(1)]))),
    ("Merge RefMerge", |n, i| {
        let was_taken = n.output(1).with("Equal", &[n.constant(i as i32)]);
        Ok(n.gradient(0).with("Switch", &[was_taken]).sibling(1))
    }),
    (
        "Assign AssignAdd AssignSub ScatterUpdate ScatterAdd ScatterSub LookupTableFindV2 \
         QueueDequeueV2 QueueDequeueManyV2 QueueDequeueUpToV2 IteratorGetNext StackPopV2",
        |n, _| Ok(n.none()),
    ),
    (
        "TensorArrayReadV2 TensorArrayWriteV2 TensorArrayGatherV2 TensorArrayScatterV2 \
         TensorArrayConcatV2 TensorArraySplitV2 TensorArrayReadV3 TensorArrayWriteV3 \
         TensorArrayGatherV3 TensorArrayScatterV3 TensorArrayConcatV3 TensorArraySplitV3",
        tensor_array,
    ),
    ("TensorListPushBack", |n, i| {
        let item = n.input(1);
        let shape = if item.dtype() == DType::Variant { any_shape(n) } else { item.shape() };
        Ok(list_op(n, "PopBack", &[n.gradient(0), shape])?.sibling(i))
    }),
    ("TensorListPopBack", |n, _| Ok(n.gradient(0).with("TensorListPushBack", &[n.gradient(1)]))),
    ("TensorListStack", |n, _| Ok(n.gradient(0).with("TensorListFromTensor", &[any_shape(n)]))),
    ("TensorListFromTensor", |n, _| list_op(n, "Stack", &[n.gradient(0), row_shape(n.input(0))])),
    ("TensorListGetItem", |n, _| {
        Ok(zero_list(n)?.with("TensorListSetItem", &[n.input(1), n.gradient(0)]))
    }),
    ("TensorListSetItem", |n, i| {
        let item = list_op(n, "GetItem", &[n.gradient(0), n.input(1), n.input(2).shape()])?;
        let rest = n.gradient(0).with("TensorListSetItem", &[n.input(1), item.then("ZerosLike")]);
        Ok(match i {
            0 if n.attr("resize_if_index_out_of_bounds")? => fit_length(rest),
            0 => rest,
            _ => item,
        })
    }),
    ("TensorListResize", |n, _| Ok(fit_length(n.gradient(0)))),
    ("TensorListGather", |n, _| {
        let sums = n
            .gradient(0)
            .with("UnsortedSegmentSum", &[n.input(1), n.input(0).then("TensorListLength")]);
        Ok(sums.with("TensorListFromTensor", &[any_shape(n)]))
    }),
    ("TensorListScatter TensorListScatterV2", |n, _| {
        list_op(n, "Gather", &[n.gradient(0), n.input(1), row_shape(n.input(0))])
    }),
    ("TensorListScatterIntoExistingList", |n, i| {
        let items = list_op(n, "Gather", &[n.gradient(0), n.input(2), row_shape(n.input(1))])?;
        let rest = n.gradient(0).with(n.op(), &[items.then("ZerosLike"), n.input(2)]);
        Ok(if i == 0 { fit_length(rest) } else { items })
    }),
    ("TensorListConcat TensorListConcatV2", |n, _| {
        Ok(n.gradient(0).with("TensorListSplit", &[any_shape(n), n.output(1)]))
    }),
    ("TensorListSplit", |n, _| {
        let shape = n.constant([-1]).with("ConcatV2", &[row_shape(n.input(0)), n.constant(0)]);
        list_op(n, "ConcatV2", &[n.gradient(0), shape, n.input(2)])
    }),
    ("OptionalFromValue", |n, i| {
        let types: Vec<_> = n.input_types().iter().map(|edge| edge.dtype).collect();
        let (shapes, is_handle) =
            (vec![PartialShape::UNKNOWN; types.len()], types[i] == DType::Resource);
        let values = n.build(
            "OptionalGetValue",
            attrs! { output_types: types, output_shapes: shapes },
            &[n.gradient(0)],
        );
        Ok(if is_handle { n.none() } else { values.sibling(i) })
    }),
    ("OptionalGetValue", |n, _| {
        let component = |at| {
            if n.output(at).dtype() == DType::Resource { n.output(at) } else { n.gradient(at) }
        };
        Ok(n.build(
            "OptionalFromValue",
            attrs! {},
            &(0..n.output_types().len()).map(component).collect::<Vec<_>>(),
        ))
    }),
];
