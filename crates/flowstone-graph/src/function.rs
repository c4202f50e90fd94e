//! Between a [`FunctionDef`] and its body as a [`Graph`].

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use flowstone_tensor::{Result, bail, ensure, error};
use rustc_hash::FxHashMap;

use crate::operations::Operations;
use crate::{
    Arg, AttrValue, Attrs, FuncRef, FunctionDef, Graph, Library, NodeId, OpSchema, Output,
};

/// A function's nodes as a graph.
#[derive(Clone, Debug)]
pub struct Body {
    /// The nodes.
    pub graph: Graph,
    /// The tensors that stand for the arguments. In an instantiated function they are `_Arg`
    /// nodes, and come first.
    pub arguments: Vec<Output>,
    /// The results.
    pub results: Vec<Output>,
    /// Nodes that must run although no result needs them.
    pub control_results: Vec<NodeId>,
}

impl Body {
    /// The body of a function of `library`, with the function's attributes filled in.
    pub fn instantiate(library: &Arc<Library>, function: &FuncRef) -> Result<Body> {
        let def = library.function(&function.name)?;
        instantiate(library, def, function.attrs.clone())
            .map_err(|error| error.context(format_args!("in function '{}'", function.name)))
    }

    /// A function of the nodes that the results need.
    pub fn to_function(&self, name: &str) -> Result<FunctionDef> {
        let graph = &self.graph;
        let roots = self.results.iter().map(|r| r.node).chain(self.control_results.iter().copied());
        let arguments: HashSet<_> = self.arguments.iter().collect();
        roots.clone().try_for_each(|root| graph.get(root).map(drop))?;
        let computed = self.results.iter().filter(|r| !arguments.contains(r)).map(|r| r.node);
        let roots = computed.chain(self.control_results.iter().copied());
        let needed = graph.needed_by(roots, |output| arguments.contains(&output));
        let is_argument =
            |id: NodeId| graph[id].inputs.is_empty() && arguments.contains(&id.output(0));
        let ids =
            graph.nodes().map(|(id, _)| id).filter(|&id| needed[id.index()] && !is_argument(id));
        self.nodes_to_function(name, &ids.collect::<Vec<_>>())
    }

    /// A function of exactly these nodes, whose other inputs must be arguments.
    pub fn nodes_to_function(&self, name: &str, nodes: &[NodeId]) -> Result<FunctionDef> {
        let graph = &self.graph;
        let inside: HashSet<_> = nodes.iter().collect();
        let mut signature = OpSchema { name: name.into(), ..Default::default() };
        let mut argument_names = FxHashMap::default();
        for (i, &argument) in self.arguments.iter().enumerate() {
            let mut name = format!("input_{i}");
            while graph.find(&name).is_some() {
                name.push('_');
            }
            signature.inputs.push(Arg::fixed(&name, graph.dtype(argument)?));
            argument_names.entry(argument).or_insert(name);
        }
        let value = |output: Output| match argument_names.get(&output) {
            Some(name) => Ok(name.clone()),
            None if inside.contains(&output.node) => output_path(graph, output),
            None => bail!(
                InvalidArgument,
                "'{}' is neither an argument of function '{name}' nor computed in it",
                graph.output_name(output)
            ),
        };
        let control = |id: NodeId| match argument_names.get(&id.into()) {
            _ if inside.contains(&id) => Ok(graph[id].name.to_string()),
            Some(name) => Ok(name.clone()),
            None => bail!(InvalidArgument, "'{}' is outside function '{name}'", graph[id].name),
        };
        let mut function = FunctionDef::default();
        for &id in nodes {
            let node = graph.get(id)?;
            let data = node.inputs.iter().map(|&input| value(input));
            let controls = node.controls.iter().map(|&id| Ok(format!("^{}", control(id)?)));
            let inputs = data.chain(controls).collect::<Result<_>>()?;
            function.nodes.push(crate::NodeDef { inputs, ..graph.node_def(id) });
            signature.stateful |= node.schema().stateful;
        }
        for (i, &result) in self.results.iter().enumerate() {
            signature.outputs.push(Arg::fixed(format!("output_{i}"), graph.dtype(result)?));
            function.ret.push((format!("output_{i}"), value(result)?));
        }
        for (i, &id) in self.control_results.iter().enumerate() {
            function.control_ret.push((format!("effect_{i}"), control(id)?));
        }
        Ok(FunctionDef { signature, ..function })
    }
}

/// `node:output:index`, as function bodies name tensors.
fn output_path(graph: &Graph, output: Output) -> Result<String> {
    let (node, index) = (&graph[output.node], output.index as usize);
    node.check()?;
    for arg in &node.schema().outputs {
        let range = node.output_range(&arg.name)?;
        if range.contains(&index) {
            return Ok(format!("{}:{}:{}", node.name, arg.name, index - range.start));
        }
    }
    bail!(InvalidArgument, "node '{}' has no output {index}", node.name)
}

fn instantiate(library: &Arc<Library>, def: &FunctionDef, mut attrs: Attrs) -> Result<Body> {
    def.signature.complete(&mut attrs)?;
    let mut scope = Scope { graph: Graph::with_library(library.clone()), ..Default::default() };
    for arg in &def.signature.inputs {
        let first = scope.graph.len();
        for edge in Arg::expand(std::slice::from_ref(arg), &attrs)? {
            let index = scope.graph.len();
            let attrs = Attrs::default().with("T", edge.dtype).with("index", index);
            let name = scope.graph.unique_name(&arg.name);
            scope.graph.push_unconnected(
                &name,
                String::new(),
                Arc::new(library.operation("_Arg", attrs)),
            )?;
        }
        scope.arguments.insert(&arg.name, first..scope.graph.len());
    }
    let (first, mut operations) = (scope.graph.len(), Operations::default());
    for node in &def.nodes {
        let name = scope.graph.unique_name(&node.name);
        let attrs = substitute_all(&node.attrs, &attrs)?;
        let operation = operations.resolve(library, &node.op, attrs);
        let id = scope.graph.push_unconnected(&name, node.device.clone(), operation)?;
        ensure!(scope.nodes.insert(&node.name, id).is_none(), "Node '{}' is not unique", node.name);
    }
    for (at, node) in (first..).zip(&def.nodes) {
        for input in &node.inputs {
            if let Some(name) = input.strip_prefix('^') {
                let control = scope.node(name)?;
                scope.graph.nodes[at].controls.push(control);
            } else {
                let values = scope.values(input)?;
                scope.graph.nodes[at].inputs.extend(values);
            }
        }
    }
    scope.graph.check_from(first)?;
    let results = scope.results(def, &attrs)?;
    let control_results = def.control_ret.iter().map(|(_, name)| scope.node(name));
    Ok(Body {
        arguments: (0..first as u32).map(|i| NodeId(i).into()).collect(),
        results,
        control_results: control_results.collect::<Result<_>>()?,
        graph: scope.graph,
    })
}

/// The names that a function's body can use.
#[derive(Default)]
struct Scope<'a> {
    graph: Graph,
    arguments: FxHashMap<&'a str, Range<usize>>,
    nodes: FxHashMap<&'a str, NodeId>,
}

impl Scope<'_> {
    fn node(&self, name: &str) -> Result<NodeId> {
        let argument = || Some(NodeId(self.arguments.get(name)?.clone().next()? as u32));
        let found = self.nodes.get(name).copied().or_else(argument);
        found.ok_or_else(|| error!(InvalidArgument, "there is no node named '{name}'"))
    }

    /// The tensors of `argument`, `argument:index`, `node:output` or `node:output:index`.
    fn values(&self, path: &str) -> Result<Vec<Output>> {
        let missing = || error!(InvalidArgument, "there is no tensor named '{path}'");
        let (list, index) = match path.rsplit_once(':').map(|(list, i)| (list, i.parse::<u32>())) {
            Some((list, Ok(index))) => (list, Some(index as usize)),
            _ => (path, None),
        };
        let pick = |mut range: Range<usize>| match index {
            Some(index) => range.nth(index).map(|at| at..at + 1).ok_or_else(missing),
            None => Ok(range),
        };
        let Some((name, output)) = list.split_once(':') else {
            let range = pick(self.arguments.get(list).ok_or_else(missing)?.clone())?;
            return Ok(range.map(|at| NodeId(at as u32).into()).collect());
        };
        let id = *self.nodes.get(name).ok_or_else(missing)?;
        let range = match self.graph[id].output_range(output) {
            // The node cannot run, so which of its outputs is meant doesn't matter.
            Err(_) if self.graph[id].check().is_err() => 0..1,
            range => pick(range?)?,
        };
        Ok(range.map(|at| id.output(at)).collect())
    }

    fn results(&self, def: &FunctionDef, attrs: &Attrs) -> Result<Vec<Output>> {
        let paths: FxHashMap<_, _> = def.ret.iter().map(|(name, path)| (name, path)).collect();
        let mut results = Vec::new();
        for arg in &def.signature.outputs {
            let missing = || error!(InvalidArgument, "result '{}' has no value", arg.name);
            results.extend(self.values(paths.get(&arg.name).ok_or_else(missing)?)?);
        }
        let types = Arg::expand(&def.signature.outputs, attrs)?;
        ensure!(results.len() == types.len(), "{} results for {}", results.len(), types.len());
        for (i, (&result, expected)) in results.iter().zip(types).enumerate() {
            let actual = self.graph.output_type(result)?.unwrap_or(expected).dtype;
            ensure!(actual == expected.dtype, "result {i} is {actual}, expected {expected}");
        }
        Ok(results)
    }
}

fn substitute_all(attrs: &Attrs, given: &Attrs) -> Result<Attrs> {
    attrs.iter().map(|(name, value)| Ok((name, substitute(value, given)?))).collect()
}

fn substitute(value: &AttrValue, given: &Attrs) -> Result<AttrValue> {
    Ok(match value {
        AttrValue::Placeholder(name) => given
            .value(name)
            .ok_or_else(|| error!(InvalidArgument, "attribute '{name}' is missing"))?
            .clone(),
        AttrValue::Func(FuncRef { name, attrs }) => {
            FuncRef { name: name.clone(), attrs: substitute_all(attrs, given)? }.into()
        }
        AttrValue::List(items) => AttrValue::List(
            items.iter().map(|item| substitute(item, given)).collect::<Result<_>>()?,
        ),
        other => other.clone(),
    })
}

#[cfg(test)]
mod tests {
    use flowstone_tensor::DType;

    use super::*;

    #[test]
    fn a_body_survives_becoming_a_function() {
        let mut graph = Graph::new();
        let x = graph.placeholder("x", DType::F32, [4]).unwrap();
        graph.apply("Neg", &[x]).unwrap();
        let unique = graph.apply("Unique", &[x]).unwrap().node;
        let results = vec![unique.output(1), x];
        let body = Body { graph, arguments: vec![x], results, control_results: vec![] };
        let function = body.to_function("f").unwrap();
        assert_eq!(function.ret[0].1, "Unique:idx:0");

        let mut library = Library::default();
        library.add_function(function).unwrap();
        let body = Body::instantiate(&Arc::new(library), &FuncRef::new("f")).unwrap();
        assert_eq!(body.graph.len(), 2, "the unused node is dropped");
        assert_eq!(body.results, [NodeId(1).output(1), body.arguments[0]]);
    }
}
