//! Small graphs that are well typed, so that they reach the kernels, but whose attributes, shapes
//! and values are anything. `SHOW_GRAPH=1` prints each one.

#![no_main]

use std::sync::LazyLock;

use flowstone::{
    AttrValue, Attrs, DType, DTypes, Graph, NodeId, Output, PartialShape, RunOptions, Session,
    Shape, Tensor,
};
use flowstone_fuzz::limited;
use flowstone_graph::{AttrDef, AttrKind, OpSchema, Operation};
use libfuzzer_sys::arbitrary::Unstructured;

const MAX_NODES: usize = 5;
const SIZES: [usize; 8] = [1, 2, 3, 2, 0, 4, 1, 5];
const INTEGERS: [i64; 16] = [
    1,
    0,
    2,
    -1,
    3,
    4,
    -2,
    7,
    1,
    1,
    70_000,
    1 << 40,
    i32::MAX as i64,
    i32::MIN as i64,
    i64::MAX,
    i64::MIN,
];
const REALS: [f32; 8] = [0.5, 0.0, 1.0, -2.0, 1e30, -1e-30, f32::INFINITY, f32::NAN];
const STRINGS: [&[u8]; 12] = [
    b"",
    b"a",
    b"1,2",
    b"-1.5",
    b"UTF-8",
    b"(a*)b",
    b"ij,jk->ik",
    b"...a->a...",
    b"\xff\0",
    "é 😀".as_bytes(),
    b"\n\x0c\n\n\n\x01a\x12\x05\x1a\x03\n\x01\x07",
    b"%s",
];

static OPS: LazyLock<Vec<&'static OpSchema>> = LazyLock::new(|| {
    let registry = flowstone::registry();
    let schemas = registry.ops().into_iter().filter_map(|(name, _)| OpSchema::builtin(name));
    // These would fill the log.
    schemas.map(|schema| &**schema).filter(|schema| !schema.name.starts_with("Print")).collect()
});

struct Maker<'a> {
    bytes: Unstructured<'a>,
    graph: Graph,
    feeds: Vec<(Output, Tensor)>,
    made: Vec<NodeId>,
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut maker =
        Maker { bytes: Unstructured::new(data), graph: Graph::new(), feeds: vec![], made: vec![] };
    let options = limited(maker.below(2) == 1);
    for _ in 0..=maker.below(MAX_NODES) {
        let node = maker.node();
        maker.made.extend(node);
    }
    let Maker { graph, feeds, made, .. } = maker;
    if std::env::var_os("SHOW_GRAPH").is_some() {
        for node in graph.to_def().nodes {
            eprintln!("{} = {}{:?} {:?}", node.name, node.op, node.inputs, node.attrs);
        }
        feeds
            .iter()
            .for_each(|(feed, value)| eprintln!("{} <- {value:?}", graph.output_name(*feed)));
    }
    let outputs = |&id: &NodeId| (0..graph[id].output_types().len()).map(move |at| id.output(at));
    let fetches: Vec<_> = made.iter().flat_map(outputs).collect();
    let (feeds, values): (Vec<_>, Vec<_>) = feeds.into_iter().unzip();
    let session = Session::with_options(graph, options).unwrap();
    let mut options = RunOptions::default();
    options.sole_user = true;
    if let Ok(plan) = session.prepare(&feeds, &fetches, &made) {
        (0..2).for_each(|_| drop(session.run_plan(&plan, values.clone(), &options)));
    }
});

impl Maker<'_> {
    fn below(&mut self, limit: usize) -> usize {
        self.bytes.choose_index(limit).unwrap_or(0)
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    fn node(&mut self) -> Option<NodeId> {
        let schema = self.pick(&OPS);
        let mut attrs = Attrs::default();
        let list_length = 1 + self.below(4);
        for def in &schema.attrs {
            let is_length = schema
                .inputs
                .iter()
                .chain(&schema.outputs)
                .any(|arg| arg.count.as_ref() == Some(&def.name));
            if is_length {
                attrs.set(&def.name, self.below(4) as i64);
            } else if def.default.is_none() || self.below(4) == 3 {
                let length = if self.below(4) == 3 { self.below(7) } else { list_length };
                let items = (0..if def.is_list { length } else { 1 }).map(|_| self.attr(def));
                let mut items = items.collect::<Option<Vec<_>>>()?;
                attrs.set(
                    &def.name,
                    if def.is_list { AttrValue::List(items) } else { items.remove(0) },
                );
            }
        }
        let operation = Operation::builtin(&schema.name, attrs).ok()?;
        let inputs = operation.input_types().iter().map(|edge| self.input(edge.dtype, edge.is_ref));
        let inputs = inputs.collect::<Option<Vec<_>>>()?;
        let node = self.graph.op(&schema.name).inputs(inputs).attrs(operation.attrs());
        node.after(self.made.last().copied()).finish().ok()
    }

    fn attr(&mut self, def: &AttrDef) -> Option<AttrValue> {
        Some(match def.kind {
            _ if !def.allowed.is_empty() => self.pick(&def.allowed),
            AttrKind::String => flowstone::Bytes::from(self.pick(&STRINGS)).into(),
            AttrKind::Int => self.pick(&INTEGERS).into(),
            AttrKind::Float => self.pick(&REALS).into(),
            AttrKind::Bool => self.pick(&[false, true]).into(),
            AttrKind::Type => self.pick(&Vec::from_iter(DTypes::ALL.iter())).into(),
            AttrKind::Shape => match self.below(6) {
                5 => PartialShape::UNKNOWN.into(),
                rank => PartialShape::from_i64s(&Vec::from_iter(
                    (0..rank).map(|_| self.pick(&INTEGERS)),
                ))
                .into(),
            },
            AttrKind::Tensor => self.tensor(DType::F32)?.into(),
            AttrKind::Func => return None,
        })
    }

    /// An earlier node's output, an initialised variable, a constant or a feed.
    fn input(&mut self, dtype: DType, is_ref: bool) -> Option<Output> {
        let edges = self.made.iter().flat_map(|&id| {
            self.graph[id]
                .output_types()
                .iter()
                .zip(0..)
                .map(move |(edge, at)| (*edge, id.output(at)))
        });
        let earlier: Vec<_> =
            edges.filter(|(edge, _)| edge.dtype == dtype && (edge.is_ref || !is_ref)).collect();
        if !earlier.is_empty() && self.below(4) != 3 {
            return Some(self.pick(&earlier).1);
        }
        if is_ref || dtype == DType::Resource {
            let held =
                if is_ref { dtype } else { self.pick(&[DType::F32, DType::I32, DType::F64]) };
            let value = self.tensor(held)?;
            let variable = self.graph.op(if is_ref { "VariableV2" } else { "VarHandleOp" });
            let variable =
                variable.attr("dtype", held).attr("shape", PartialShape::from(value.shape()));
            let inputs = [variable.output().ok()?, self.graph.constant(value).ok()?];
            let assign = self.graph.op(if is_ref { "Assign" } else { "AssignVariableOp" });
            self.made.push(assign.inputs(inputs).finish().ok()?);
            return Some(inputs[0]);
        }
        let value = self.tensor(dtype)?;
        if self.below(2) == 0 {
            return self.graph.constant(value).ok();
        }
        let name = self.graph.unique_name("x");
        let feed = self.graph.placeholder(&name, dtype, PartialShape::UNKNOWN).ok()?;
        self.feeds.push((feed, value));
        Some(feed)
    }

    fn tensor(&mut self, dtype: DType) -> Option<Tensor> {
        let rank = self.pick(&[0, 1, 2, 1, 0, 3, 4, 5]);
        let shape: Shape = (0..rank).map(|_| self.pick(&SIZES)).collect();
        let len = shape.elements().ok()?;
        // A few values, repeated, keep the input short.
        let picks: Vec<usize> = (0..len.min(8)).map(|_| self.below(256)).collect();
        let picks = picks.into_iter().cycle().take(len);
        let bytes = |pick: usize| match dtype {
            DType::F32 => REALS[pick % REALS.len()].to_le_bytes().to_vec(),
            DType::F64 => f64::from(REALS[pick % REALS.len()]).to_le_bytes().to_vec(),
            _ => i128::from(INTEGERS[pick % INTEGERS.len()]).to_le_bytes()[..dtype.size()].to_vec(),
        };
        match dtype {
            DType::String => {
                Tensor::strings(&shape, picks.map(|pick| STRINGS[pick % STRINGS.len()]))
            }
            _ if dtype.is_pod() => {
                Tensor::from_bytes(dtype, &shape, &Vec::from_iter(picks.flat_map(bytes)))
            }
            _ => Tensor::zeros(dtype, shape),
        }
        .ok()
    }
}
