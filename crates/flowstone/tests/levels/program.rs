//! Random graphs: statements that overwrite a fixed set of registers, nested in conditionals,
//! loops and calls of both generations.

use flowstone::{DType, Graph, NodeId, Output, PartialShape, Result, Tensor};
use flowstone_graph::{Body, FuncRef};
use proptest::prelude::RngExt;
use proptest::test_runner::TestRng;

/// Effects wait for the token and then renew it, so that their order is defined.
const TOKEN: usize = 0;
const INTEGERS: [usize; 2] = [1, 2];
const LONG: usize = 3;
const FLOATS: [usize; 2] = [4, 5];
const DOUBLE: usize = 6;
const TRUTH: usize = 7;
const VECTORS: [usize; 2] = [8, 9];
const LIST: usize = 10;
const COUNTER: usize = 11;
const SUM: usize = 12;
const WEIGHTS: usize = 13;
const STACK: usize = 14;

#[derive(Clone)]
struct Scope {
    registers: Vec<Output>,
    /// What constants wait for, in a V1 branch or loop.
    pivot: Option<NodeId>,
}

pub struct Program {
    pub graph: Graph,
    pub init: Vec<NodeId>,
    pub feeds: Vec<(Output, Tensor)>,
    pub fetches: Vec<Output>,
}

struct Writer<'a> {
    graph: Graph,
    rng: &'a mut TestRng,
}

pub fn random_program(rng: &mut TestRng) -> Result<Program> {
    let mut writer = Writer { graph: Graph::new(), rng };
    let vector = || Tensor::from([0.5f32, -1.0, 2.0, 0.25, 3.0]);
    let starts: [Tensor; 10] = [
        0.into(),
        27.into(),
        (-5).into(),
        9i64.into(),
        1.5f32.into(),
        (-0.25f32).into(),
        2.5f64.into(),
        true.into(),
        vector(),
        vector(),
    ];
    let (mut scope, mut feeds, mut init) =
        (Scope { registers: vec![], pivot: None }, vec![], vec![]);
    for start in starts {
        let value = writer.graph.constant(start.clone())?;
        if writer.below(3) > 0 {
            feeds.push((value, start));
        }
        scope.registers.push(value);
    }
    let graph = &mut writer.graph;
    let (shape, length) = (graph.constant([5])?, graph.constant(4)?);
    let list =
        graph.op("TensorListReserve").inputs([shape, length]).attr("element_dtype", DType::F32);
    scope.registers.push(list.output()?);
    for start in [0.into(), vector(), vector()] {
        let handle = graph
            .op("VarHandleOp")
            .attr("dtype", start.dtype())
            .attr("shape", PartialShape::UNKNOWN)
            .output()?;
        let start = graph.constant(start)?;
        init.push(graph.op("AssignVariableOp").inputs([handle, start]).finish()?);
        scope.registers.push(handle);
    }
    let unlimited = graph.constant(-1)?;
    scope
        .registers
        .push(graph.op("StackV2").input(unlimited).attr("elem_type", DType::I32).output()?);

    writer.block(&mut scope, 3)?;
    let mut fetches = scope.registers[..LIST].to_vec();
    let shape = writer.graph.constant([5])?;
    let stacked = writer.graph.op("TensorListStack").inputs([scope.registers[LIST], shape]);
    fetches.push(stacked.attr("element_dtype", DType::F32).output()?);
    fetches.push(writer.read(&mut scope, COUNTER)?);
    fetches.push(writer.read(&mut scope, SUM)?);
    // Leaving some out prunes parts of loops and branches.
    fetches.retain(|&fetch| fetch == scope.registers[TOKEN] || writer.below(4) > 0);
    fetches.push(scope.registers[TOKEN]);
    Ok(Program { graph: writer.graph, init, feeds, fetches })
}

impl Writer<'_> {
    fn below(&mut self, limit: usize) -> usize {
        self.rng.random_range(0..limit)
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    fn constant(&mut self, scope: &Scope, value: impl Into<Tensor>) -> Result<Output> {
        let value = value.into();
        self.graph
            .op("Const")
            .attr("dtype", value.dtype())
            .attr("value", value)
            .after(scope.pivot)
            .output()
    }

    fn cast(&mut self, value: Output, dtype: DType) -> Result<Output> {
        self.graph.op("Cast").input(value).attr("DstT", dtype).output()
    }

    /// A register of this type, or a constant, or a number cast from another type.
    fn number(&mut self, scope: &Scope, dtype: DType) -> Result<Output> {
        let value = match self.below(6) {
            0 | 1 => {
                let number = self.pick(&[-7, -1, 1, 2, 3, 8, 100_003, i32::MIN]);
                self.constant(scope, number)?
            }
            2 => scope.registers[1 + self.below(TRUTH)],
            _ => {
                scope.registers[match dtype {
                    DType::I32 => self.pick(&INTEGERS),
                    DType::F32 => self.pick(&FLOATS),
                    DType::I64 => LONG,
                    _ => DOUBLE,
                }]
            }
        };
        if self.graph.dtype(value)? == dtype { Ok(value) } else { self.cast(value, dtype) }
    }

    fn bounded(&mut self, scope: &Scope, limit: i32) -> Result<Output> {
        let operands = [self.number(scope, DType::I32)?, self.constant(scope, limit)?];
        self.graph.apply("FloorMod", &operands)
    }

    fn effect(
        &mut self,
        scope: &mut Scope,
        op: &str,
        inputs: &[Output],
        attr: Option<(&str, DType)>,
    ) -> Result<Output> {
        let token = self.graph.apply("Identity", &[scope.registers[TOKEN]])?;
        let node = self.graph.op(op).inputs(inputs.iter().copied()).after([token.node]);
        let node =
            attr.into_iter().fold(node, |node, (name, dtype)| node.attr(name, dtype)).finish()?;
        scope.registers[TOKEN] = self.graph.op("Identity").input(token).after([node]).output()?;
        Ok(node.into())
    }

    fn read(&mut self, scope: &mut Scope, variable: usize) -> Result<Output> {
        let dtype = if variable == COUNTER { DType::I32 } else { DType::F32 };
        self.effect(scope, "ReadVariableOp", &[scope.registers[variable]], Some(("dtype", dtype)))
    }

    fn block(&mut self, scope: &mut Scope, depth: usize) -> Result<()> {
        for _ in 0..1 + self.below(6) {
            match self.below(if depth == 0 { 9 } else { 13 }) {
                0..=3 => self.arithmetic(scope)?,
                4 => self.test(scope)?,
                5 | 6 => self.vector(scope)?,
                7 | 8 => self.state(scope)?,
                _ => self.nest(scope, depth - 1)?,
            }
        }
        Ok(())
    }

    fn arithmetic(&mut self, scope: &mut Scope) -> Result<()> {
        let target = 1 + self.below(DOUBLE);
        let dtype = self.graph.dtype(scope.registers[target])?;
        let (x, mut y) = (self.number(scope, dtype)?, self.number(scope, dtype)?);
        let common = [
            "AddV2",
            "Sub",
            "Mul",
            "Maximum",
            "Minimum",
            "SquaredDifference",
            "Neg",
            "Abs",
            "Square",
            "SelectV2",
            "Snapshot",
        ];
        let own: &[_] = match dtype.is_float() {
            true => &["RealDiv", "Sqrt", "FloorMod", "Tanh"],
            false => &[
                "Div",
                "FloorDiv",
                "FloorMod",
                "TruncateMod",
                "BitwiseXor",
                "BitwiseAnd",
                "Invert",
            ],
        };
        let op = if self.below(2) == 0 { self.pick(&common) } else { self.pick(own) };
        if dtype.is_integer() && (op.contains("Div") || op.contains("Mod")) {
            let [zero, four] = [0, 4].map(|number| Tensor::from_i64s(dtype, [], &[number]));
            let (zero, four) = (self.constant(scope, zero?)?, self.constant(scope, four?)?);
            let is_zero = self.graph.apply("Equal", &[y, zero])?;
            y = self.graph.apply("SelectV2", &[is_zero, four, y])?;
        }
        scope.registers[target] = match op {
            "Neg" | "Abs" | "Square" | "Sqrt" | "Tanh" | "Invert" | "Snapshot" => {
                self.graph.apply(op, &[x])?
            }
            "SelectV2" => self.graph.apply(op, &[scope.registers[TRUTH], x, y])?,
            _ => self.graph.apply(op, &[x, y])?,
        };
        Ok(())
    }

    fn test(&mut self, scope: &mut Scope) -> Result<()> {
        let dtype = self.pick(&[DType::I32, DType::I64, DType::F32, DType::F64]);
        let operands = [self.number(scope, dtype)?, self.number(scope, dtype)?];
        let op = self.pick(&["Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"]);
        let test = self.graph.apply(op, &operands)?;
        scope.registers[TRUTH] =
            match self.pick(&["LogicalAnd", "LogicalOr", "LogicalNot", "Identity"]) {
                op @ ("LogicalNot" | "Identity") => self.graph.apply(op, &[test])?,
                op => self.graph.apply(op, &[test, scope.registers[TRUTH]])?,
            };
        Ok(())
    }

    fn vector(&mut self, scope: &mut Scope) -> Result<()> {
        let (target, x) = (self.pick(&VECTORS), scope.registers[self.pick(&VECTORS)]);
        let list = scope.registers[LIST];
        match self.below(6) {
            0 => {
                let index = self.bounded(scope, 4)?;
                scope.registers[LIST] = self.graph.apply("TensorListSetItem", &[list, index, x])?;
            }
            1 => {
                let inputs = [list, self.bounded(scope, 4)?, self.constant(scope, [5])?];
                let item = self
                    .graph
                    .op("TensorListGetItem")
                    .inputs(inputs)
                    .attr("element_dtype", DType::F32);
                scope.registers[target] = item.output()?;
            }
            2 => {
                let inputs = [x, self.bounded(scope, 5)?];
                scope.registers[self.pick(&FLOATS)] = self.graph.apply("Gather", &inputs)?;
            }
            kind => {
                let y = match kind {
                    3 => self.read(scope, WEIGHTS)?,
                    4 => self.number(scope, DType::F32)?,
                    _ => scope.registers[self.pick(&VECTORS)],
                };
                let op = self.pick(&["AddV2", "Mul", "Maximum"]);
                let result = self.graph.apply(op, &[x, y])?;
                scope.registers[target] =
                    self.graph.op("IdentityN").inputs([result, y]).output()?;
            }
        }
        Ok(())
    }

    fn state(&mut self, scope: &mut Scope) -> Result<()> {
        let number = self.number(scope, DType::I32)?;
        let [counter, sum, stack] = [COUNTER, SUM, STACK].map(|register| scope.registers[register]);
        match self.below(5) {
            0 => _ = self.effect(scope, "AssignAddVariableOp", &[counter, number], None)?,
            1 => {
                _ = self.effect(
                    scope,
                    "AssignSubVariableOp",
                    &[sum, scope.registers[VECTORS[0]]],
                    None,
                )?
            }
            2 => scope.registers[INTEGERS[0]] = self.read(scope, COUNTER)?,
            3 => scope.registers[VECTORS[1]] = self.read(scope, SUM)?,
            _ => {
                self.effect(scope, "StackPushV2", &[stack, number], None)?;
                self.arithmetic(scope)?;
                scope.registers[INTEGERS[1]] =
                    self.effect(scope, "StackPopV2", &[stack], Some(("elem_type", DType::I32)))?;
            }
        }
        Ok(())
    }

    fn nest(&mut self, scope: &mut Scope, depth: usize) -> Result<()> {
        match self.below(7) {
            0 => self.switch(scope, depth),
            1 | 2 => self.frame(scope, depth),
            3 => {
                let [then, otherwise] =
                    [self.body(scope, depth, false)?, self.body(scope, depth, false)?];
                let node = self
                    .graph
                    .op("If")
                    .input(scope.registers[TRUTH])
                    .input_list(scope.registers.clone());
                let node = node.attr("then_branch", then).attr("else_branch", otherwise);
                finish_call(node, scope)
            }
            4 => {
                let branches =
                    (0..3).map(|_| self.body(scope, depth, false)).collect::<Result<Vec<_>>>()?;
                let index = self
                    .bounded(scope, -5)
                    .and_then(|index| self.graph.apply("Invert", &[index]))?;
                let node = self.graph.op("Case").input(index).input_list(scope.registers.clone());
                finish_call(node.attr("branches", branches), scope)
            }
            5 => {
                let body = self.body(scope, depth, false)?;
                finish_call(
                    self.graph
                        .op("StatefulPartitionedCall")
                        .input_list(scope.registers.clone())
                        .attr("f", body),
                    scope,
                )
            }
            _ => self.functional_loop(scope, depth),
        }
    }

    fn switch(&mut self, scope: &mut Scope, depth: usize) -> Result<()> {
        let truth = scope.registers[TRUTH];
        let switches = scope
            .registers
            .iter()
            .map(|&value| Ok(self.graph.apply("Switch", &[value, truth])?.node));
        let switches: Vec<_> = switches.collect::<Result<_>>()?;
        let mut branches = Vec::new();
        for way in 0..2 {
            let registers: Vec<_> = switches.iter().map(|switch| switch.output(way)).collect();
            let mut branch = Scope {
                pivot: Some(self.graph.apply("Identity", &[registers[TRUTH]])?.node),
                registers,
            };
            self.block(&mut branch, depth)?;
            branches.push(branch.registers);
        }
        for (register, merged) in scope.registers[..COUNTER].iter_mut().enumerate() {
            *merged = self.graph.apply("Merge", &[branches[0][register], branches[1][register]])?;
        }
        Ok(())
    }

    /// Counts down the last register, which the caller added.
    fn count_down(&mut self, scope: &mut Scope, depth: usize) -> Result<()> {
        let left = scope.registers.pop().expect("a counter");
        let (odd, one) = (self.constant(scope, 1)?, self.constant(scope, 1)?);
        if self.below(2) == 0 {
            let bit = self.graph.apply("BitwiseAnd", &[left, odd])?;
            scope.registers[TRUTH] = self.cast(bit, DType::Bool)?;
        }
        self.block(scope, depth)?;
        scope.registers.push(self.graph.apply("Sub", &[left, one])?);
        Ok(())
    }

    fn frame(&mut self, scope: &mut Scope, depth: usize) -> Result<()> {
        let (name, count) = (self.graph.unique_name("frame"), self.bounded(scope, 9)?);
        let (mut inner, mut merges) = (Scope { registers: vec![], pivot: None }, vec![]);
        for (register, &value) in scope.registers.iter().chain([&count]).enumerate() {
            let invariant = (COUNTER..=STACK).contains(&register);
            let enter = self
                .graph
                .op("Enter")
                .input(value)
                .after(scope.pivot)
                .attr("frame_name", name.as_str());
            let mut value = enter.attr("is_constant", invariant).output()?;
            if !invariant {
                value = self.graph.apply("Merge", &[value, value])?;
                merges.push((register, value.node));
            }
            inner.registers.push(value);
        }
        inner.pivot = Some(merges[0].1);
        let operands = [inner.registers[STACK + 1], self.constant(&inner, 0)?];
        let more = self
            .graph
            .apply("Greater", &operands)
            .and_then(|more| self.graph.apply("LoopCond", &[more]))?;
        for &(register, merge) in &merges {
            let switch = self.graph.apply("Switch", &[merge.into(), more])?;
            inner.registers[register] = self.graph.apply("Identity", &[switch.node.output(1)])?;
            if let Some(result) = scope.registers.get_mut(register) {
                *result = self.graph.apply("Exit", &[switch])?;
            }
        }
        inner.pivot = Some(inner.registers[self.pick(&[TOKEN, STACK + 1])].node);
        self.count_down(&mut inner, depth)?;
        for (register, merge) in merges {
            let next = self.graph.apply("NextIteration", &[inner.registers[register]])?;
            self.graph.edit(merge, |merge| merge.inputs[1] = next)?;
        }
        Ok(())
    }

    fn functional_loop(&mut self, scope: &mut Scope, depth: usize) -> Result<()> {
        let count = self.bounded(scope, 9)?;
        scope.registers.push(count);
        let body = self.body(scope, depth, true)?;
        let cond = self.function(scope, |writer, inner| {
            let operands = [inner.registers[STACK + 1], writer.constant(inner, 0)?];
            inner.registers = vec![writer.graph.apply("Greater", &operands)?];
            Ok(())
        })?;
        let node = self
            .graph
            .op("While")
            .input_list(scope.registers.clone())
            .attr("cond", cond)
            .attr("body", body)
            .finish()?;
        scope.registers = (0..=STACK).map(|register| node.output(register)).collect();
        Ok(())
    }

    fn body(&mut self, scope: &Scope, depth: usize, counts: bool) -> Result<FuncRef> {
        self.function(scope, |writer, inner| {
            if counts {
                return writer.count_down(inner, depth);
            }
            writer.block(inner, depth)?;
            inner.registers.truncate(COUNTER);
            Ok(())
        })
    }

    /// A function from the registers to what `write` leaves in them.
    fn function(
        &mut self,
        scope: &Scope,
        write: impl FnOnce(&mut Writer<'_>, &mut Scope) -> Result<()>,
    ) -> Result<FuncRef> {
        let mut writer =
            Writer { graph: Graph::with_library(self.graph.library().clone()), rng: self.rng };
        let mut arguments = Vec::new();
        for (index, &value) in scope.registers.iter().enumerate() {
            arguments.push(writer.graph.placeholder(
                format!("r{index}").as_str(),
                self.graph.dtype(value)?,
                PartialShape::UNKNOWN,
            )?);
        }
        let mut inner = Scope { registers: arguments.clone(), pivot: None };
        write(&mut writer, &mut inner)?;
        let library = writer.graph.library().as_ref().clone();
        let name = format!("f{}", library.functions().len());
        let body = Body {
            graph: writer.graph,
            arguments,
            results: inner.registers,
            control_results: vec![],
        };
        *self.graph.library_mut() = library;
        self.graph.library_mut().add_function(body.to_function(&name)?)?;
        Ok(FuncRef::new(name))
    }
}

fn finish_call(node: flowstone::NodeBuilder<'_>, scope: &mut Scope) -> Result<()> {
    use DType::{Bool, F32, F64, I32, I64, Variant};
    let node =
        node.attr("Tout", [I32, I32, I32, I64, F32, F32, F64, Bool, F32, F32, Variant]).finish()?;
    (0..COUNTER).for_each(|register| scope.registers[register] = node.output(register));
    Ok(())
}
