//! Adding nodes: one at a time, or the gradients of some.

use crate::prelude::*;

pub(crate) struct TF_OperationDescription<'g> {
    graph: &'g TF_Graph,
    op: String,
    name: String,
    device: String,
    arguments: Vec<Vec<TF_Output<'g>>>,
    controls: Vec<Option<&'g TF_Operation>>,
    pub(crate) attrs: Attrs,
}

type Description<'g> = TF_OperationDescription<'g>;

/// Other names could not be told from tensors and control inputs once the graph is written out.
fn check_name(name: &str) -> Result<()> {
    let legal = !name.is_empty() && !name.starts_with('^') && !name.contains(':');
    ensure!(legal, "Illegal node name '{name}'");
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn TF_NewOperation(graph: &TF_Graph, op: Text, name: Text) -> Box<Description<'_>> {
    Box::new(Description {
        graph,
        op: op.get().into(),
        name: name.get().into(),
        device: String::new(),
        arguments: vec![],
        controls: vec![],
        attrs: Attrs::default(),
    })
}

#[unsafe(no_mangle)]
extern "C" fn TF_SetDevice(node: &mut Description<'_>, device: Text) {
    node.device = device.get().into();
}

#[unsafe(no_mangle)]
extern "C" fn TF_AddInput<'g>(node: &mut Description<'g>, input: TF_Output<'g>) {
    node.arguments.push(vec![input]);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TF_AddInputList<'g>(
    node: &mut Description<'g>,
    inputs: *const TF_Output<'g>,
    count: c_int,
) {
    node.arguments.push(slice(inputs, count).to_vec());
}

#[unsafe(no_mangle)]
extern "C" fn TF_AddControlInput<'g>(
    node: &mut Description<'g>,
    control: Option<&'g TF_Operation>,
) {
    node.controls.push(control);
}

#[unsafe(no_mangle)]
extern "C" fn TF_ColocateWith(node: &mut Description<'_>, other: &TF_Operation) {
    let mut classes: Vec<String> = node.attrs.get("_class").unwrap_or_default();
    classes.push(format!("loc:@{}", other.name.to_string_lossy()));
    node.attrs.set("_class", classes);
}

#[unsafe(no_mangle)]
extern "C" fn TF_FinishOperation<'g>(
    node: Box<Description<'g>>,
    status: Status<'_>,
) -> Option<&'g TF_Operation> {
    report(status, || {
        let Description { graph: owner, op, name, device, arguments, controls, attrs } = *node;
        let mut graph = owner.shared.write();
        let add = || {
            check_name(&name)?;
            let mut builder = graph.op(&op).name(&name).device(device).attrs(&attrs);
            for argument in &arguments {
                builder = builder.input_list(owner.output_ids::<Vec<_>>(argument)?);
            }
            builder.after(owner.node_ids::<Vec<_>>(&controls)?).finish()
        };
        let id = add().map_err(|error| error.at_node(&name))?;
        Ok(Some(owner.operation(&graph, id)))
    })
}
