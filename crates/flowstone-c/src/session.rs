//! `TF_Session`, its options, and `TF_SessionRun`.

use std::time::Duration;

use flowstone_formats::{Message, decode_message, proto};
use flowstone_runtime::{Effects, FileAccess, RunOptions, Session, SessionOptions, Trace};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::messages::RunMetadata;
use crate::partial::PartialRuns;
use crate::prelude::*;

#[derive(Default)]
pub(crate) struct TF_SessionOptions {
    target: String,
    config: proto::ConfigProto,
}

pub(crate) struct TF_Session {
    pub(crate) session: Session,
    pub(crate) graph: Arc<TF_Graph>,
    pub(crate) partial_runs: Mutex<PartialRuns>,
}

/// The feeds, fetches or targets of a run, which seldom need the heap.
type Few<T> = SmallVec<[T; 8]>;

impl TF_SessionOptions {
    pub(crate) fn start(&self, graph: Arc<TF_Graph>) -> Result<Box<TF_Session>> {
        if !self.target.is_empty() {
            bail!(Unimplemented, "Flowstone runs graphs in this process, not at '{}'", self.target);
        }
        let mut options = SessionOptions::default();
        options.threads = self.config.intra_op_parallelism_threads.try_into().unwrap_or_default();
        options.timeout = timeout(self.config.operation_timeout_in_ms);
        options.files = FileAccess::unrestricted();
        let session = Session::over(graph.shared.clone(), flowstone::registry(), options)?;
        Ok(Box::new(TF_Session { session, graph, partial_runs: Mutex::default() }))
    }
}

fn timeout(milliseconds: i64) -> Option<Duration> {
    (milliseconds > 0).then(|| Duration::from_millis(milliseconds as u64))
}

/// The options in an encoded `RunOptions`.
pub(crate) fn run_options(encoded: Option<&TF_Buffer>) -> Result<RunOptions> {
    let mut options = RunOptions::default();
    if let Some(encoded) = encoded {
        let proto = proto::RunOptions::decode(encoded.contents())
            .map_err(|cause| error!(InvalidArgument, "Unparseable RunOptions proto: {cause}"))?;
        options.timeout = timeout(proto.timeout_in_ms);
        options.trace = (proto.trace_level > 0).then(Trace::new);
    }
    Ok(options)
}

/// The values of feeds; see [`TF_Tensor::read`] for `kept`.
pub(crate) fn feed_values(values: &[Option<&TF_Tensor>], kept: bool) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::with_capacity(values.len());
    for (i, value) in values.iter().enumerate() {
        let Some(value) = value else { bail!(InvalidArgument, "the tensor of input {i} is null") };
        tensors.push(value.read(kept)?);
    }
    Ok(tensors)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn TF_NewSessionOptions() -> Box<TF_SessionOptions> {
    Box::default()
}

#[unsafe(no_mangle)]
extern "C" fn TF_DeleteSessionOptions(_: Option<Box<TF_SessionOptions>>) {}

#[unsafe(no_mangle)]
extern "C" fn TF_SetTarget(options: &mut TF_SessionOptions, target: Text) {
    options.target = target.get().into();
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn TF_SetConfig(
    options: &mut TF_SessionOptions,
    config: *const c_void,
    length: usize,
    status: Status<'_>,
) {
    report(status, || {
        options.config = decode_message(bytes(config, length))?;
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn TF_NewSession(
    graph: &TF_Graph,
    options: &TF_SessionOptions,
    status: Status<'_>,
) -> Option<Box<TF_Session>> {
    report(status, || options.start(graph.retain()).map(Some))
}

#[unsafe(no_mangle)]
extern "C" fn TF_CloseSession(session: Option<&TF_Session>, status: Status<'_>) {
    report(status, || {
        session.inspect(|session| session.session.close());
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn TF_DeleteSession(session: Option<Box<TF_Session>>, status: Status<'_>) {
    report(status, || {
        drop(session);
        Ok(())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TF_SessionRun(
    TF_Session { session, graph, .. }: &TF_Session,
    options: Option<&TF_Buffer>,
    inputs: *const TF_Output<'_>,
    input_values: *const Option<&TF_Tensor>,
    input_count: c_int,
    outputs: *const TF_Output<'_>,
    output_values: *mut Option<Box<TF_Tensor>>,
    output_count: c_int,
    targets: *const Option<&TF_Operation>,
    target_count: c_int,
    metadata: Option<&mut TF_Buffer>,
    status: Status<'_>,
) {
    report(status, || {
        fill(output_values, output_count, std::iter::repeat_with(|| None));
        let options = run_options(options)?;
        let feeds: Few<_> = graph.output_ids(slice(inputs, input_count))?;
        let fetches: Few<_> = graph.output_ids(slice(outputs, output_count))?;
        let targets: Few<_> = graph.node_ids(slice(targets, target_count))?;
        let plan = session.prepare(&feeds, &fetches, &targets)?;
        let values =
            feed_values(slice(input_values, input_count), plan.effects() >= Effects::Writes)?;
        let results = session.run_plan(&plan, values, &options)?;
        if let Some(metadata) = metadata {
            metadata.set(RunMetadata::of(options.trace.as_deref()).encode_to_vec())?;
        }
        fill(output_values, output_count, results.into_iter().map(TF_Tensor::new).map(Some));
        Ok(())
    });
}
