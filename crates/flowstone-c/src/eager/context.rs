//! `TFE_Context`: the resources, kernels and functions that eager ops share.

use flowstone_graph::{FunctionDef, Library};

use crate::catalog::TF_DeviceList;
use crate::function::TF_Function;
use crate::prelude::*;
use crate::session::{TF_NewSessionOptions, TF_Session, TF_SessionOptions, TF_SetConfig};

/// A session over a graph that has functions and no nodes.
pub(crate) type TFE_Context = TF_Session;
type TFE_ContextOptions = TF_SessionOptions;

impl TFE_Context {
    pub(super) fn library(&self) -> Arc<Library> {
        self.graph.shared.read().library().clone()
    }

    fn add_function(&self, function: FunctionDef) -> Result<()> {
        self.graph.shared.write().library_mut().add_function(function)
    }
}

#[unsafe(no_mangle)]
extern "C" fn TFE_NewContextOptions() -> Box<TFE_ContextOptions> {
    TF_NewSessionOptions()
}

#[unsafe(no_mangle)]
extern "C" fn TFE_DeleteContextOptions(_: Option<Box<TFE_ContextOptions>>) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn TFE_ContextOptionsSetConfig(
    options: &mut TFE_ContextOptions,
    config: *const c_void,
    length: usize,
    status: Status<'_>,
) {
    TF_SetConfig(options, config, length, status);
}

/// Asynchrony permits an op to finish after its call. Ours never do, which keeps that contract.
#[unsafe(no_mangle)]
extern "C" fn TFE_ContextOptionsSetAsync(_: &mut TFE_ContextOptions, _: c_uchar) {}

/// With one device, no policy ever applies.
#[unsafe(no_mangle)]
extern "C" fn TFE_ContextOptionsSetDevicePlacementPolicy(_: &mut TFE_ContextOptions, _: c_int) {}

#[unsafe(no_mangle)]
extern "C" fn TFE_NewContext(
    options: &TFE_ContextOptions,
    status: Status<'_>,
) -> Option<Box<TFE_Context>> {
    report(status, || options.start(Arc::default()).map(Some))
}

#[unsafe(no_mangle)]
extern "C" fn TFE_DeleteContext(context: Option<Box<TFE_Context>>) {
    guard(|| drop(context));
}

#[unsafe(no_mangle)]
extern "C" fn TFE_ContextListDevices(
    _: &TFE_Context,
    status: Status<'_>,
) -> Option<Box<TF_DeviceList>> {
    report(status, || Ok(TF_DeviceList::local()))
}

#[unsafe(no_mangle)]
extern "C" fn TFE_ContextClearCaches(context: &TFE_Context) {
    guard(|| context.session.clear_eager_kernels());
}

#[unsafe(no_mangle)]
extern "C" fn TFE_ContextAddFunction(
    context: &TFE_Context,
    function: &TF_Function,
    status: Status<'_>,
) {
    report(status, || context.add_function(function.def.clone()));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TFE_ContextAddFunctionDef(
    context: &TFE_Context,
    proto: *const c_void,
    length: usize,
    status: Status<'_>,
) {
    report(status, || context.add_function(FunctionDef::decode(bytes(proto, length))?));
}

#[unsafe(no_mangle)]
extern "C" fn TFE_ContextHasFunction(context: &TFE_Context, name: Text) -> bool {
    context.library().has_function(&name.get())
}
