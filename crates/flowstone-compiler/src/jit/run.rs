//! Running a compiled loop: moving values between its cells and the executor's slots.

use std::ffi::c_void;

use flowstone_runtime::native::{Host, NativeLoop, Stop};
use flowstone_runtime::prelude::*;
use smallvec::{SmallVec, smallvec};

use super::emit::{Code, GO_ON};
use super::liveness::Live;
use super::plan::Plan;

/// Native code returns after this many iterations, so that the executor can look at the clock.
const SCALAR_BUDGET: u64 = 1 << 16;
const KERNEL_BUDGET: u64 = 128;

pub(super) struct Native {
    pub(super) plan: Plan,
    pub(super) code: Code,
}

/// What the callback works on.
struct Running<'a, 'h> {
    plan: &'a Plan,
    host: &'a mut Host<'h>,
    cells: *mut u64,
    error: Option<Error>,
}

impl NativeLoop for Native {
    fn run(&self, host: &mut Host<'_>) -> Result<Option<Stop>> {
        let plan = &self.plan;
        let mut cells: SmallVec<[u64; 128]> = smallvec![0; plan.budget_cell() + 1];
        for &(slot, dtype) in &plan.entry {
            let bits = match dtype {
                Some(dtype) => host.value(slot).and_then(|value| bits_of(value, dtype)),
                None => host.is_live(slot).then_some(0),
            };
            let Some(bits) = bits else { return Ok(None) };
            cells[slot as usize] = bits;
        }
        let budget = if plan.batches.is_empty() { SCALAR_BUDGET } else { KERNEL_BUDGET };
        cells[plan.budget_cell()] = budget;
        let mut running = Running { plan, host, cells: cells.as_mut_ptr(), error: None };
        // SAFETY: the code was made from this plan, so it stays within its cells, and `callback`
        // gets the context that it expects.
        let next_op =
            unsafe { (self.code.entry)(running.cells, callback, (&raw mut running).cast()) }
                as usize;
        running.error.map_or(Ok(()), Err)?;
        plan.needed_from(next_op).for_each(|slot| spill(plan, &cells, host, slot));
        Ok(Some(Stop { iterations: budget - cells[plan.budget_cell()], next_op }))
    }

    fn native_ops(&self) -> usize {
        self.plan.native_ops()
    }
}

extern "C" fn callback(context: *mut c_void, batch: u64) -> u64 {
    // SAFETY: native code passes on the `Running` that it was given, and waits for this call.
    let Running { plan, host, cells, error } = unsafe { &mut *context.cast::<Running<'_, '_>>() };
    // SAFETY: `run` made this many cells, and nothing else touches them meanwhile.
    let cells = unsafe { std::slice::from_raw_parts_mut(*cells, plan.budget_cell() + 1) };
    let batch = &plan.batches[batch as usize];
    batch.spills.iter().for_each(|&slot| spill(plan, cells, host, slot));
    for hosted in &batch.ops {
        let stop = hosted.op as u64 + 1;
        let outcome = if hosted.passes_test {
            host.send_on(hosted.op).map(|()| true)
        } else {
            host.run(hosted.op)
        };
        match outcome {
            Ok(true) => {}
            outcome => {
                *error = outcome.err();
                return stop;
            }
        }
        for &(slot, dtype) in hosted.loads.iter().filter(|(slot, _)| host.is_live(*slot)) {
            let Some(bits) = host.value(slot).and_then(|value| bits_of(value, dtype)) else {
                return stop;
            };
            cells[slot as usize] = bits;
        }
        for &(slot, flag) in &hosted.probes {
            cells[plan.flag_cell(flag)] = host.is_live(slot).into();
        }
    }
    batch.carries.iter().for_each(|&index| host.carry(index));
    GO_ON
}

#[inline]
fn spill(plan: &Plan, cells: &[u64], host: &mut Host<'_>, slot: u32) {
    let live = match plan[slot].live {
        Live::When(flag) => cells[plan.flag_cell(flag)] as u8 != 0,
        live => live == Live::Always,
    };
    let bits = cells[slot as usize];
    match plan[slot].dtype {
        Some(DType::I32) => host.put(slot, bits as i32, live),
        Some(DType::F32) => host.put(slot, f32::from_bits(bits as u32), live),
        Some(DType::I64) => host.put(slot, bits as i64, live),
        Some(DType::F64) => host.put(slot, f64::from_bits(bits), live),
        _ => host.put(slot, bits as u8 != 0, live),
    }
}

/// The cell for a tensor, if it is a scalar of this type.
#[inline]
pub(super) fn bits_of(value: &Tensor, dtype: DType) -> Option<u64> {
    match *(value.rank() == 0 && value.dtype() == dtype).then(|| value.bytes())?.ok()? {
        [a] => Some(a.into()),
        [a, b, c, d] => Some(u32::from_le_bytes([a, b, c, d]).into()),
        ref bytes => Some(u64::from_le_bytes(bytes.try_into().ok()?)),
    }
}
