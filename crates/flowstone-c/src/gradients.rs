//! `TF_AddGradients`.

use flowstone::Gradients;

use crate::import::unused_scope;
use crate::prelude::*;

#[unsafe(no_mangle)]
unsafe extern "C" fn TF_AddGradientsWithPrefix<'g>(
    owner: &'g TF_Graph,
    prefix: Text,
    ys: *const TF_Output<'_>,
    y_count: c_int,
    xs: *const TF_Output<'_>,
    x_count: c_int,
    seeds: *const TF_Output<'_>,
    status: Status<'_>,
    out: *mut TF_Output<'g>,
) {
    report(status, || {
        let ys: Vec<_> = owner.output_ids(slice(ys, y_count))?;
        let xs: Vec<_> = owner.output_ids(slice(xs, x_count))?;
        let given: Vec<_> = owner.output_ids(slice(seeds, y_count))?;
        let seeds = Vec::from_iter((0..ys.len()).map(|i| given.get(i).copied()));
        let mut graph = owner.shared.write();
        let wanted = if prefix.is_null() { "gradients".into() } else { prefix.get() };
        let scope = unused_scope(&graph, &wanted);
        ensure!(
            prefix.is_null() || scope == wanted,
            "prefix [{wanted}] conflicts with a node's name"
        );
        let gradients = Gradients::new().seeds(&seeds).prefix(&scope).add(&mut graph, &ys, &xs)?;
        let none = TF_Output { operation: None, index: -1 };
        Ok(fill(
            out,
            x_count,
            gradients.iter().map(|found| found.map_or(none, |id| owner.output(&graph, id))),
        ))
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TF_AddGradients<'g>(
    graph: &'g TF_Graph,
    ys: *const TF_Output<'_>,
    y_count: c_int,
    xs: *const TF_Output<'_>,
    x_count: c_int,
    seeds: *const TF_Output<'_>,
    status: Status<'_>,
    out: *mut TF_Output<'g>,
) {
    TF_AddGradientsWithPrefix(graph, Text::default(), ys, y_count, xs, x_count, seeds, status, out);
}
