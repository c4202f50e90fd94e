//! A loop's plan as machine code: one straight line, with exits to the side.

use std::error::Error;
use std::ffi::c_void;

use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{
    AbiParam, Block, BlockArg, Function, InstBuilder, MemFlagsData, Signature, Value, types,
};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{Module, default_libcall_names};
use flowstone_runtime::native::{LoopView, OpView, Work};
use flowstone_runtime::prelude::{DType, Tensor};
use parking_lot::Mutex;

use super::arithmetic::{self, compare, constant, divides, register_type};
use super::liveness::{Flag, Live};
use super::plan::{Instruction, Plan};
use super::run::bits_of;

/// Does a batch, and gives [`GO_ON`] or the op to stop before.
pub(super) type Callback = extern "C" fn(context: *mut c_void, batch: u64) -> u64;
/// Runs iterations, and gives the op that it stopped before.
type Entry = unsafe extern "C" fn(cells: *mut u64, callback: Callback, context: *mut c_void) -> u64;

pub(super) const GO_ON: u64 = u64::MAX;

pub(super) struct Code {
    pub(super) entry: Entry,
    module: Mutex<Option<JITModule>>,
}

impl Drop for Code {
    fn drop(&mut self) {
        if let Some(module) = self.module.get_mut().take() {
            // SAFETY: `entry` is only called through a borrow of `self`, and none is left.
            unsafe { module.free_memory() };
        }
    }
}

impl Code {
    pub(super) fn new(view: &LoopView, plan: &Plan) -> Result<Code, Box<dyn Error>> {
        let verify = if cfg!(debug_assertions) { "true" } else { "false" };
        let flags = [("opt_level", "speed"), ("enable_verifier", verify)];
        let mut module = JITModule::new(JITBuilder::with_flags(&flags, default_libcall_names())?);
        let pointer = module.target_config().pointer_type();
        let signature = |parameters: &[_]| {
            let params = parameters.iter().copied().map(AbiParam::new).collect();
            Signature {
                params,
                returns: vec![AbiParam::new(types::I64)],
                ..module.make_signature()
            }
        };
        let (own, callback) = (signature(&[pointer; 3]), signature(&[pointer, types::I64]));
        let mut context = module.make_context();
        context.func.signature = own;
        write_loop(&mut context.func, callback, view, plan);
        let id = module.declare_anonymous_function(&context.func.signature)?;
        module.define_function(id, &mut context)?;
        module.finalize_definitions()?;
        // SAFETY: the function was just compiled with the signature of `Entry`.
        let entry =
            unsafe { std::mem::transmute::<*const u8, Entry>(module.get_finalized_function(id)) };
        Ok(Code { entry, module: Mutex::new(Some(module)) })
    }
}

struct Writer<'a> {
    code: FuncCursor<'a>,
    plan: &'a Plan,
    cells: Value,
    /// Returns its argument.
    exit: Block,
    constants: Vec<Option<&'a Tensor>>,
    values: Vec<Option<Value>>,
    flags: Vec<Option<Value>>,
}

fn write_loop(function: &mut Function, callback: Signature, view: &LoopView, plan: &Plan) {
    let callback_signature = function.import_signature(callback);
    let [start, top, exit] = [(); 3].map(|()| function.dfg.make_block());
    let pointer = function.signature.params[0].value_type;
    let [cells, callback, context] =
        [(); 3].map(|()| function.dfg.append_block_param(start, pointer));
    let mut constants = vec![None; plan.values.len()];
    view.constants.iter().for_each(|(slot, value)| constants[*slot as usize] = Some(value));
    let (values, flags) = (vec![None; plan.values.len()], vec![None; plan.flags.all.len()]);
    let mut writer =
        Writer { code: FuncCursor::new(function), plan, cells, exit, constants, values, flags };

    writer.code.insert_block(start);
    let mut initial: Vec<_> = plan.carries.iter().map(|&(_, port)| writer.value(port)).collect();
    initial.push(writer.load(plan.budget_cell(), DType::I64));
    writer.jump(top, &initial);

    writer.code.insert_block(top);
    let current: Vec<_> = initial
        .iter()
        .map(|&value| {
            let dfg = &mut writer.code.func.dfg;
            dfg.append_block_param(top, dfg.value_type(value))
        })
        .collect();
    plan.carries.iter().zip(&current).for_each(|(&(_, port), &value)| writer.define(port, value));
    let budget = current[plan.carries.len()];
    writer.store(plan.budget_cell(), budget);
    writer.need(budget, 0);
    for instruction in &plan.instructions {
        match *instruction {
            Instruction::Native(index) => writer.op(index, &view.ops[index]),
            Instruction::Batch(batch) => {
                let batch = constant(&mut writer.code, DType::I64, batch as i64);
                let call = writer.code.ins().call_indirect(
                    callback_signature,
                    callback,
                    &[context, batch],
                );
                let stop = writer.code.func.dfg.first_result(call);
                let goes_on =
                    compare(&mut writer.code, IntCC::Equal, stop, DType::I64, GO_ON as i64);
                writer.leave_unless(goes_on, stop);
            }
            Instruction::NeedTrue { slot, stop } => {
                let value = writer.value(slot);
                writer.need(value, stop);
            }
            Instruction::Need { live, expected, stop } => {
                let live = writer.flag(live);
                let holds =
                    compare(&mut writer.code, IntCC::Equal, live, DType::Bool, expected.into());
                writer.need(holds, stop);
            }
        }
    }
    let types =
        plan.carries.iter().map(|&(from, port)| (from, plan[port].dtype.unwrap_or(DType::Bool)));
    let mut next: Vec<_> = types.map(|(from, dtype)| writer.value_or_zero(from, dtype)).collect();
    let one = constant(&mut writer.code, DType::I64, 1);
    next.push(writer.code.ins().isub(budget, one));
    writer.jump(top, &next);

    writer.code.insert_block(exit);
    writer.code.func.layout.set_cold(exit);
    let stop = writer.code.func.dfg.append_block_param(exit, types::I64);
    writer.code.ins().return_(&[stop]);
}

impl Writer<'_> {
    fn jump(&mut self, block: Block, values: &[Value]) {
        self.code
            .ins()
            .jump(block, &values.iter().copied().map(BlockArg::Value).collect::<Vec<_>>());
    }

    fn leave_unless(&mut self, condition: Value, stop: Value) {
        let rest = self.code.func.dfg.make_block();
        self.code.ins().brif(condition, rest, &[], self.exit, &[stop.into()]);
        self.code.insert_block(rest);
    }

    fn need(&mut self, condition: Value, stop: usize) {
        let stop = constant(&mut self.code, DType::I64, stop as i64);
        self.leave_unless(condition, stop);
    }

    fn load(&mut self, cell: usize, dtype: DType) -> Value {
        self.code.ins().load(
            register_type(dtype),
            MemFlagsData::trusted(),
            self.cells,
            8 * cell as i32,
        )
    }

    fn store(&mut self, cell: usize, value: Value) {
        self.code.ins().store(MemFlagsData::trusted(), value, self.cells, 8 * cell as i32);
    }

    /// Stores are off the critical path, so every value goes to its cell and a stop needs no code.
    fn define(&mut self, slot: u32, value: Value) {
        self.values[slot as usize] = Some(value);
        self.store(slot as usize, value);
    }

    fn value(&mut self, slot: u32) -> Value {
        let dtype = self.plan[slot].dtype.expect("the plan gave it a register");
        let value = match (self.values[slot as usize], self.constants[slot as usize]) {
            (Some(value), _) => value,
            (None, Some(value)) => {
                let bits = bits_of(value, dtype).expect("a constant has its slot's type");
                constant(&mut self.code, dtype, bits.cast_signed())
            }
            (None, None) => self.load(slot as usize, dtype),
        };
        *self.values[slot as usize].insert(value)
    }

    /// A value that is never live has no register.
    fn value_or_zero(&mut self, slot: u32, dtype: DType) -> Value {
        match self.plan[slot].live {
            Live::Never => constant(&mut self.code, dtype, 0),
            _ => self.value(slot),
        }
    }

    fn flag(&mut self, live: Live) -> Value {
        let Live::When(index) = live else {
            return constant(&mut self.code, DType::Bool, (live == Live::Always).into());
        };
        // In order, so that no flag has to wait for another.
        for next in
            self.flags.iter().position(Option::is_none).unwrap_or(usize::MAX)..=index as usize
        {
            let value = self.compute_flag(next);
            self.store(self.plan.flag_cell(next as u32), value);
            self.flags[next] = Some(value);
        }
        self.flags[index as usize].expect("it was just computed")
    }

    fn compute_flag(&mut self, index: usize) -> Value {
        match self.plan.flags.all[index] {
            Flag::Seen(_) => self.load(self.plan.flag_cell(index as u32), DType::Bool),
            Flag::Both(a, b) => {
                let (a, b) = (self.flag(a), self.flag(b));
                self.code.ins().band(a, b)
            }
            Flag::Either(a, b) => {
                let (a, b) = (self.flag(a), self.flag(b));
                self.code.ins().bor(a, b)
            }
            Flag::Case { switch, selector, way, ways } => {
                let (value, dtype) =
                    (self.value(selector), self.plan[selector].dtype.unwrap_or(DType::Bool));
                // The last way also takes every selector that is out of range.
                let condition =
                    if way + 1 < ways { IntCC::Equal } else { IntCC::UnsignedGreaterThanOrEqual };
                let chosen = compare(&mut self.code, condition, value, dtype, way.into());
                let outer = self.flag(switch);
                if switch == Live::Always { chosen } else { self.code.ins().band(outer, chosen) }
            }
        }
    }

    fn op(&mut self, index: usize, op: &OpView) {
        let plan = self.plan;
        for slot in op.outputs.clone().chain(op.token) {
            self.flag(plan[slot].live);
        }
        let mut outputs =
            op.outputs.clone().filter(|&slot| plan[slot].live != Live::Never).peekable();
        let (Some(&first), Some(dtype)) = (outputs.peek(), op.dtype) else { return };
        match op.work {
            Work::Element(element) => {
                let operands: Vec<_> = op.inputs.iter().map(|&slot| self.value(slot)).collect();
                let from = plan[op.inputs[0]].dtype.unwrap_or(dtype);
                let divisor =
                    op.inputs.get(1).and_then(|&slot| self.constants[slot as usize]?.to_i64().ok());
                if divides(element, from) && divisor.is_none_or(|divisor| divisor == 0) {
                    let (live, nonzero) = (
                        self.flag(plan[first].live),
                        compare(&mut self.code, IntCC::NotEqual, operands[1], from, 0),
                    );
                    let safe =
                        self.code.ins().icmp(IntCC::UnsignedGreaterThanOrEqual, nonzero, live);
                    self.need(safe, index);
                }
                let value =
                    arithmetic::emit(&mut self.code, element, &operands, from, dtype, divisor);
                self.define(first, value);
            }
            Work::Merge => {
                let mut choice = None;
                for (position, &slot) in op
                    .inputs
                    .iter()
                    .enumerate()
                    .rev()
                    .filter(|(_, slot)| plan[**slot].live != Live::Never)
                {
                    let this =
                        [self.value(slot), constant(&mut self.code, DType::I32, position as i64)];
                    let live = self.flag(plan[slot].live);
                    let pick = |later: [Value; 2]| {
                        [0, 1].map(|i| self.code.ins().select(live, this[i], later[i]))
                    };
                    choice = Some(choice.map_or(this, pick));
                }
                outputs
                    .zip(choice.into_iter().flatten())
                    .for_each(|(slot, value)| self.define(slot, value));
            }
            _ => {
                let value = self.value(op.inputs[0]);
                outputs.for_each(|slot| self.define(slot, value));
            }
        }
    }
}
