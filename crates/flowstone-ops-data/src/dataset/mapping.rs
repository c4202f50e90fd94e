//! Datasets that put each element through a function, now or ahead of time.

use flowstone_math::pool;
use flowstone_runtime::prelude::*;

use super::background::work_ahead;
use super::{Arguments, Call, Cardinality, Dataset, Element, Signature, batching, define};

/// What `AUTOTUNE` means for a prefetch.
const DEFAULT_PREFETCH: usize = 8;

pub(super) fn register(registry: &mut Registry) {
    define(registry, &["MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2"], map);
    define(registry, &["MapAndBatchDataset"], |args| batching::batch(args, map(args)?));
    define(registry, &["ScanDataset"], scan);
    define(registry, &["PrefetchDataset"], prefetch);
}

fn map(args: &Arguments<'_>) -> Result<Dataset> {
    map_with(args, args.call("f", "other_arguments")?, args.flag("preserve_cardinality")?)
}

/// A function ends the dataset by failing with `OUT_OF_RANGE`, unless it must keep its length.
fn apply(
    call: &Call,
    step: &Step,
    arguments: Element,
    keeps_length: bool,
) -> Result<Option<Element>> {
    match call.apply(step, arguments) {
        Err(error) if error.code() == Code::OutOfRange && keeps_length => Err(error
            .context("Function invocation produced OutOfRangeError")
            .with_code(Code::InvalidArgument)),
        Err(error) if error.code() == Code::OutOfRange => Ok(None),
        result => result.map(Some),
    }
}

/// The op's input through `call`, with as many calls at once as it asks for and there are threads.
pub(super) fn map_with(args: &Arguments<'_>, call: Call, keeps_length: bool) -> Result<Dataset> {
    let input = args.input()?;
    let cardinality = if keeps_length { input.cardinality } else { Cardinality::Unknown };
    let asked = args
        .optional("num_parallel_calls")
        .map_or(Ok(Some(1)), |_| args.tunable("num_parallel_calls", 1))?;
    let threads = asked.unwrap_or(usize::MAX).min(pool::threads());
    let work = move |step: &Step, element| apply(&call, step, element, keeps_length);
    if threads > 1 {
        return Ok(Dataset::new(cardinality, move |step| {
            work_ahead(input.open(step)?, threads, 4 * threads, work.clone())
        }));
    }
    Ok(input.transform(cardinality, move |input, step| {
        Ok(input.with_next(step, |element| work(step, element))?.flatten())
    }))
}

fn scan(args: &Arguments<'_>) -> Result<Dataset> {
    let (input, call, mut state) =
        (args.input()?, args.call("f", "other_arguments")?, args.list("initial_state")?);
    let keeps_length = args.flag("preserve_cardinality")?;
    let cardinality = if keeps_length { input.cardinality } else { Cardinality::Unknown };
    let dtypes: Vec<DType> = args.attrs().get("Tstate")?;
    Ok(input.transform(cardinality, move |input, step| {
        let advance = |element: Element| {
            apply(&call, step, state.iter().cloned().chain(element).collect(), keeps_length)
        };
        let Some(mut results) = input.with_next(step, advance)?.flatten() else { return Ok(None) };
        let element = results.split_off(state.len().min(results.len()));
        Signature { dtypes: dtypes.clone(), shapes: vec![] }
            .check_element(&results)
            .map_err(|e| e.context("the scan's state"))?;
        state = results;
        Ok(Some(element))
    }))
}

fn prefetch(args: &Arguments<'_>) -> Result<Dataset> {
    let (input, capacity) =
        (args.input()?, args.tunable("buffer_size", 0)?.unwrap_or(DEFAULT_PREFETCH));
    if capacity == 0 || pool::threads() == 1 {
        return Ok(input);
    }
    Ok(Dataset::new(input.cardinality, move |step| {
        work_ahead(input.open(step)?, 1, capacity, |_, element| Ok(Some(element)))
    }))
}
