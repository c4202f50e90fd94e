//! Calls, conditionals and loops, in every combination of their two forms.

use flowstone::{DType, Dataflow, Graph, Output, Result, Session, Tensor, gradients};
use flowstone_graph::{Body, FuncRef};

use crate::{check, check_twice};

type Block<'a> = &'a dyn Fn(&mut Graph, &[Output]) -> Result<Vec<Output>>;

/// A way to run a block on some values.
#[derive(Clone, Copy, Debug)]
enum Form {
    Call,
    If,
    Switch,
    While,
    Frame,
}

const FORMS: [Form; 5] = [Form::Call, Form::If, Form::Switch, Form::While, Form::Frame];

/// `values` are a state and a weight. Branches go by the state's sign, and loops make three rounds.
fn wrap(form: Form, graph: &mut Graph, values: &[Output], block: Block<'_>) -> Result<Vec<Output>> {
    let here = graph.apply("Identity", &[values[0]])?.node;
    let zero = graph
        .op("Const")
        .attr("dtype", DType::F64)
        .attr("value", Tensor::from(0.0))
        .after([here])
        .output()?;
    let is_positive = graph.apply("Greater", &[values[0], zero])?;
    let otherwise = |graph: &mut Graph, values: &[Output]| {
        Ok(vec![graph.apply("Cos", &[values[0]])?, values[1]])
    };
    match form {
        Form::Call => {
            let function = define(graph, block)?;
            let call =
                graph.op("PartitionedCall").inputs(values.to_vec()).attr("Tout", [DType::F64; 2]);
            let call = call.attr("f", function).finish()?;
            Ok(vec![call.output(0), call.output(1)])
        }
        Form::If => {
            let (then, otherwise) = (define(graph, block)?, define(graph, &otherwise)?);
            let node = graph
                .op("If")
                .input(is_positive)
                .input_list(values.to_vec())
                .attr("Tout", [DType::F64; 2]);
            let node = node.attr("then_branch", then).attr("else_branch", otherwise).finish()?;
            Ok(vec![node.output(0), node.output(1)])
        }
        Form::Switch => {
            let switches =
                each(graph, values, |graph, value| graph.apply("Switch", &[value, is_positive]))?;
            let side =
                |index| Vec::from_iter(switches.iter().map(|switch| switch.node.output(index)));
            let (no, yes) = (otherwise(graph, &side(0))?, block(graph, &side(1))?);
            no.into_iter().zip(yes).map(|(no, yes)| graph.apply("Merge", &[no, yes])).collect()
        }
        Form::While => {
            let function = define(graph, block)?;
            let body = |graph: &mut Graph, now: &[Output]| {
                let call = graph.op(&function.name).inputs(now[..2].to_vec()).finish()?;
                Ok(vec![call.output(0), now[1], count_up(graph, now[2])?])
            };
            let results = graph.while_loop(
                &[values[0], values[1], zero],
                |graph, now| is_early(graph, now[2]),
                body,
            )?;
            Ok(results[..2].to_vec())
        }
        Form::Frame => {
            let name = format!("frame_{}", graph.len());
            let enter = |graph: &mut Graph, value, is_constant: bool| {
                graph
                    .op("Enter")
                    .input(value)
                    .attr("frame_name", &*name)
                    .attr("is_constant", is_constant)
                    .output()
            };
            let entered =
                each(graph, &[values[0], zero], |graph, value| enter(graph, value, false))?;
            let merges =
                each(graph, &entered, |graph, value| graph.apply("Merge", &[value, value]))?;
            let (goes_on, weight) = (is_early(graph, merges[1])?, enter(graph, values[1], true)?);
            let goes_on = graph.apply("LoopCond", &[goes_on])?;
            let switches =
                each(graph, &merges, |graph, value| graph.apply("Switch", &[value, goes_on]))?;
            let now = each(graph, &switches, |graph, switch| {
                graph.apply("Identity", &[switch.node.output(1)])
            })?;
            let weight = graph.op("Identity").input(weight).after([now[0].node]).output()?;
            for (merge, next) in
                merges.iter().zip([block(graph, &[now[0], weight])?[0], count_up(graph, now[1])?])
            {
                let next = graph.apply("NextIteration", &[next])?;
                graph.edit(merge.node, |merge| merge.inputs[1] = next)?;
            }
            Ok(vec![graph.apply("Exit", &[switches[0]])?, values[1]])
        }
    }
}

fn each(
    graph: &mut Graph,
    values: &[Output],
    build: impl Fn(&mut Graph, Output) -> Result<Output>,
) -> Result<Vec<Output>> {
    values.iter().map(|&value| build(graph, value)).collect()
}

fn with_constant(graph: &mut Graph, op: &str, value: Output, constant: f64) -> Result<Output> {
    let constant =
        graph.op("Const").attr("dtype", DType::F64).attr("value", Tensor::from(constant));
    let constant = constant.after([value.node]).output()?;
    graph.apply(op, &[value, constant])
}

fn count_up(graph: &mut Graph, count: Output) -> Result<Output> {
    with_constant(graph, "AddV2", count, 1.0)
}

fn is_early(graph: &mut Graph, count: Output) -> Result<Output> {
    with_constant(graph, "Less", count, 2.5)
}

fn define(graph: &mut Graph, block: Block<'_>) -> Result<FuncRef> {
    let mut inner = Graph::with_library(graph.library().clone());
    let arguments = vec![
        inner.placeholder("state", DType::F64, [])?,
        inner.placeholder("weight", DType::F64, [])?,
    ];
    let results = block(&mut inner, &arguments)?;
    *graph.library_mut() = (**inner.library()).clone();
    let name = format!("block_{}", graph.library().functions().len());
    let body = Body { graph: inner, arguments, results, control_results: vec![] };
    graph.library_mut().add_function(body.to_function(&name)?)?;
    Ok(FuncRef::new(name))
}

/// `sin(state * weight)`, which changes sign often enough to take both branches.
fn wave(graph: &mut Graph, values: &[Output]) -> Result<Vec<Output>> {
    let product = graph.apply("Mul", values)?;
    Ok(vec![graph.apply("Sin", &[product])?, values[1]])
}

fn nest(
    forms: &[Form],
    graph: &mut Graph,
    values: &[Output],
    core: Block<'_>,
) -> Result<Vec<Output>> {
    match forms {
        [] => core(graph, values),
        [form, inner @ ..] => {
            wrap(*form, graph, values, &|graph, values| nest(inner, graph, values, core))
        }
    }
}

type Check = fn(&Graph, &[Output], &[(Output, Tensor)]) -> Result<()>;

fn check_nesting(forms: &[Form], check: Check) {
    let run = |state: f64| {
        let mut graph = Graph::new();
        let values = [
            graph.placeholder("state", DType::F64, [])?,
            graph.placeholder("weight", DType::F64, [])?,
        ];
        let y = nest(forms, &mut graph, &values, &wave)?[0];
        check(&graph, &[y], &[(values[0], state.into()), (values[1], (-1.3).into())])
    };
    for state in [0.7, -0.4] {
        run(state).unwrap_or_else(|error| panic!("{forms:?} from {state}: {error}"));
    }
}

#[test]
fn every_form_inside_every_other() {
    for outer in FORMS {
        check_nesting(&[outer], check);
        FORMS.into_iter().for_each(|inner| check_nesting(&[outer, inner], check));
    }
}

#[test]
fn deeper_nests() {
    use Form::*;
    for forms in [
        [Frame, Switch, Switch],
        [Frame, Switch, Frame],
        [Frame, Frame, Switch],
        [Frame, Frame, While],
        [Switch, Frame, If],
        [While, Switch, Call],
    ] {
        check_nesting(&forms, check);
    }
}

#[test]
fn gradients_of_gradients() {
    FORMS.into_iter().for_each(|form| check_nesting(&[form], check_twice));
}

#[test]
fn a_random_op_runs_once_for_both_directions() -> Result<()> {
    let scale = |graph: &mut Graph, values: &[Output]| {
        let shape = graph.apply("Shape", &[values[0]])?;
        let noise = graph.op("RandomUniform").input(shape).attr("dtype", DType::F64).output()?;
        Ok(vec![graph.apply("Mul", &[values[0], noise])?, values[1]])
    };
    for form in FORMS {
        let mut graph = Graph::new();
        let one = graph.constant(1.0)?;
        let y = wrap(form, &mut graph, &[one, one], &scale)?[0];
        let slope = gradients(&mut graph, &[y], &[one])?[0].unwrap();
        let names = [y, slope].map(|tensor| graph.output_name(tensor));
        let values = Session::new(graph)?.run([], &[&names[0], &names[1]], &[])?;
        flowstone_runtime::testing::assert_close(&values[0], &values[1], 1e-12);
    }
    Ok(())
}

#[test]
fn a_variable_read_in_a_loop_collects_every_round() -> Result<()> {
    let mut graph = Graph::new();
    let handle = graph
        .op("VarHandleOp")
        .attr("dtype", DType::F64)
        .attr("shape", flowstone::Shape::SCALAR)
        .output()?;
    let (zero, one, two) = (graph.constant(0.0)?, graph.constant(1.0)?, graph.constant(2.0)?);
    graph.op("AssignVariableOp").name("init").inputs([handle, two]).finish()?;
    let multiply = |graph: &mut Graph, now: &[Output]| {
        let weight = graph.op("ReadVariableOp").input(handle).attr("dtype", DType::F64).output()?;
        Ok(vec![graph.apply("Mul", &[now[0], weight])?, count_up(graph, now[1])?])
    };
    let cube = graph.while_loop(&[one, zero], |graph, now| is_early(graph, now[1]), multiply)?[0];
    let slope = gradients(&mut graph, &[cube], &[handle])?[0].unwrap();
    let (name, session) = (graph.output_name(slope), Session::new(graph)?);
    session.run([], &[], &["init"])?;
    assert_eq!(session.run([], &[&name], &[])?, [12.0.into()]);
    Ok(())
}

#[test]
fn a_tensor_inside_a_loop_is_refused() -> Result<()> {
    let mut graph = Graph::new();
    let one = graph.constant(1.0)?;
    let y = wrap(Form::Frame, &mut graph, &[one, one], &wave)?[0];
    let inside = graph.output_named("Sin")?;
    for (y, x) in [(y, inside), (inside, one)] {
        assert!(gradients(&mut graph, &[y], &[x]).unwrap_err().message().contains("inside a loop"));
    }
    Ok(())
}

#[test]
fn symbolic_gradient_differentiates_a_function() -> Result<()> {
    let mut graph = Graph::new();
    let function = define(&mut graph, &wave)?;
    let inputs = [0.0, 3.0, 1.0, 5.0].map(|value| graph.constant(value).unwrap());
    let node = graph.op("SymbolicGradient").name("slope").inputs(inputs).attr("f", function);
    node.attr("Tout", [DType::F64; 2]).finish()?;
    assert_eq!(
        Session::new(graph)?.run([], &["slope:0", "slope:1"], &[])?,
        [3.0.into(), 5.0.into()]
    );
    Ok(())
}
