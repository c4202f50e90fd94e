//! Hoists a recurrent cell's product with its input out of the loop.
//!
//! One product for the whole sequence reads the weights once, where a step's own would read them
//! all for a few rows. A step finds its share by where its input lies in the sequence's buffer, so
//! nothing is assumed of lists or indices.

use std::sync::{Arc, OnceLock};

use flowstone_math::OutOfMemory;
use flowstone_math::epilogue::{Addend, Epilogue};
use flowstone_math::gemm::{self, Matrix, PackedMatrix, Right};
use flowstone_runtime::flow::{Flow, FlowNode, Role, plain_operation};
use flowstone_runtime::prelude::*;

use super::exhausted;
use super::pattern::{Fusion, Operands, Patterns, install};

/// With more rows in a step, its own product is efficient enough.
const MOST_ROWS: usize = 24;
/// The most products that are held for a sequence.
const MOST_HELD: usize = 16 << 20;

pub(super) fn run(flow: &mut Flow) -> bool {
    let Some(patterns) = Patterns::around(flow, &["TensorListGetItem", "TensorArrayRead"]) else {
        return false;
    };
    let cells: Vec<Cell> = flow.ids().filter_map(|id| Cell::of(&patterns, id)).collect();
    let fusions = cells.into_iter().map(|cell| cell.hoist(flow)).collect();
    install(flow, fusions)
}

/// A product in a loop, of a step's input or of that joined with the state.
struct Cell {
    members: Vec<NodeId>,
    item: Output,
    state: Option<Output>,
    /// The tensor outside the loop that the items are cut from.
    sequence: Output,
    weights: Weights,
}

impl Cell {
    fn of(flow: &Patterns<'_>, id: NodeId) -> Option<Cell> {
        let node = flow.made_by(id.into(), &["MatMul"])?;
        let matrix = flow
            .floats(node.inputs[1])
            .filter(|weights| weights.rank() == 2 && !weights.is_empty())?;
        if node.attr("transpose_a") != Ok(false) || node.attr("transpose_b") != Ok(false) {
            return None;
        }
        let (item, state, members) = match flow.made_by(node.inputs[0], &["ConcatV2"]) {
            None => (node.inputs[0], None, vec![id]),
            Some(join) => {
                let [item, state, axis] = join.inputs[..] else { return None };
                let [1 | -1] = flow.integers(axis, &[])?[..] else { return None };
                (item, Some(state), vec![node.inputs[0].node, id])
            }
        };
        let weights =
            Weights { matrix: matrix.clone(), is_joined: state.is_some(), packed: OnceLock::new() };
        Some(Cell { members, item, state, sequence: sequence_of(flow, item)?, weights })
    }

    fn hoist(self, flow: &mut Flow) -> Fusion {
        let Cell { members, item, state, sequence, weights } = self;
        let (name, weights) = (flow[members[members.len() - 1]].name.clone(), Arc::new(weights));
        let mut add = |op: &str, role: Role, input: Output| -> Output {
            let operation = plain_operation(op, &[DType::F32], &[DType::F32]);
            flow.push(FlowNode::new(name.clone(), operation, role, vec![input])).into()
        };
        let shared = weights.clone();
        let project = move |ctx: &mut Context<'_>| {
            let products = shared.project(ctx.input(0))?;
            ctx.set_output(0, products)
        };
        let products = add("SequenceProduct", Role::Built(Arc::new(project)), sequence);
        let [sequence, products] =
            [sequence, products].map(|value| add("Enter", Role::Enter { invariant: true }, value));
        let kernel = move |operands: &mut Operands<'_, '_>| {
            let Some(share) =
                share(operands.get(item), operands.get(sequence), operands.get(products))
            else {
                return Ok(None);
            };
            match state {
                Some(state) => {
                    weights.add_state(operands.get(item).shape()[1], operands.get(state), &share)
                }
                None => Ok(Some(share)),
            }
        };
        let operands = [item, sequence, products].into_iter().chain(state).collect();
        Fusion { op: "StepProduct", members, operands, kernel: Box::new(kernel) }
    }
}

/// The tensor outside the loop that was unstacked into the list or array that `item` is read from.
fn sequence_of(flow: &Patterns<'_>, item: Output) -> Option<Output> {
    let read =
        flow.made_by(item, &["TensorListGetItem", "TensorArrayReadV2", "TensorArrayReadV3"])?;
    let mut inside = read.inputs[if read.op() == "TensorListGetItem" { 0 } else { 2 }];
    // An invariant may come through the loop's own switch, and a few conditions.
    for _ in 0..4 {
        if matches!(flow[inside.node].role, Role::Switch | Role::Identity) {
            inside = flow[inside.node].inputs[0];
        }
    }
    let Role::Enter { invariant: true } = flow[inside.node].role else { return None };
    let unstack = &flow[flow[inside.node].inputs[0].node];
    let sequence = match (&unstack.role, unstack.op()) {
        (Role::Kernel, "TensorListFromTensor") => unstack.inputs[0],
        (Role::Kernel, "TensorArrayScatterV2" | "TensorArrayScatterV3") => unstack.inputs[2],
        _ => return None,
    };
    let is_value = flow.dtype(sequence) == DType::F32 && !flow.is_ref(sequence);
    (is_value && flow.constant(sequence).is_none()).then_some(sequence)
}

/// The products of `item`, if it is a step of `sequence` and those were computed.
fn share(item: &Tensor, sequence: &Tensor, products: &Tensor) -> Option<Tensor> {
    if products.is_empty() || item.shape()[..] != sequence.shape()[1..] {
        return None;
    }
    let offset = item.buffer_id()?.checked_sub(sequence.buffer_id()?)?;
    let step = offset / item.byte_size();
    (offset % item.byte_size() == 0 && step < sequence.shape()[0])
        .then(|| products.row(step).ok())?
}

struct Weights {
    matrix: Tensor,
    /// Whether rows for the state follow those for the input.
    is_joined: bool,
    /// The rows for the input and for the state, divided for the first input's width.
    packed: OnceLock<Result<[PackedMatrix; 2], OutOfMemory>>,
}

impl Weights {
    fn packed(&self, inputs: usize) -> Result<Option<&[PackedMatrix; 2]>> {
        let (values, rows, columns) =
            (self.matrix.as_slice()?, self.matrix.shape()[0], self.matrix.shape()[1]);
        if inputs > rows || self.is_joined == (inputs == rows) {
            return Ok(None);
        }
        let pack = |first: usize, rows: usize| {
            PackedMatrix::new(Matrix::new(&values[first * columns..], rows, columns), None)
        };
        let packed =
            self.packed.get_or_init(|| Ok([pack(0, inputs)?, pack(inputs, rows - inputs)?]));
        Ok(Some(packed.as_ref().map_err(|&problem| exhausted(problem))?)
            .filter(|[input, _]| input.shape()[0] == inputs))
    }

    /// The product of every step's input; empty where the steps should do their own.
    fn project(&self, sequence: &Tensor) -> Result<Tensor> {
        let columns = self.matrix.shape()[1];
        let [steps, rows @ 1..=MOST_ROWS, inputs] = sequence.shape()[..] else {
            return Ok(Tensor::default());
        };
        if (steps * rows).saturating_mul(columns) > MOST_HELD || sequence.buffer_id().is_none() {
            return Ok(Tensor::default());
        }
        // Under a memory limit there may be room for single steps only.
        let (Some([weights, _]), Ok(mut out)) =
            (self.packed(inputs)?, Tensor::scratch(DType::F32, [steps, rows, columns]))
        else {
            return Ok(Tensor::default());
        };
        let left = Matrix::new(sequence.as_slice()?, steps * rows, inputs);
        gemm::multiply(left, Right::Packed(weights), &Epilogue::default(), out.as_mut_slice()?)
            .map_err(exhausted)?;
        Ok(out)
    }

    /// The step's `share` of the input's products, plus the product of `state`.
    fn add_state(&self, inputs: usize, state: &Tensor, share: &Tensor) -> Result<Option<Tensor>> {
        let rows = share.shape()[0];
        let fits = |[_, weights]: &&[PackedMatrix; 2]| *state.shape() == [rows, weights.shape()[0]];
        let Some([_, weights]) = self.packed(inputs)?.filter(fits) else { return Ok(None) };
        let mut out = Tensor::scratch(DType::F32, share.shape())?;
        let left = Matrix::new(state.as_slice()?, rows, weights.shape()[0]);
        let epilogue =
            Epilogue { addend: Addend::Values(share.as_slice()?), ..Epilogue::default() };
        gemm::multiply(left, Right::Packed(weights), &epilogue, out.as_mut_slice()?)
            .map_err(exhausted)?;
        Ok(Some(out))
    }
}
