//! `TF_LoadSessionFromSavedModel`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use flowstone::ModelFiles;
use flowstone_graph::ImportOptions;

use crate::prelude::*;
use crate::session::{TF_Session, TF_SessionOptions, run_options};

#[unsafe(no_mangle)]
unsafe extern "C" fn TF_LoadSessionFromSavedModel(
    options: &TF_SessionOptions,
    init_options: Option<&TF_Buffer>,
    folder: Text,
    tags: *const Text,
    tag_count: c_int,
    graph: &TF_Graph,
    meta_graph: Option<&mut TF_Buffer>,
    status: Status<'_>,
) -> Option<Box<TF_Session>> {
    report(status, || {
        ensure!(graph.shared.read().is_empty(), "Graph is non-empty");
        let tags: Vec<String> = slice(tags, tag_count).iter().map(|tag| tag.get().into()).collect();
        let files = ModelFiles::find(Path::new(OsStr::from_bytes(folder.bytes())), &tags)?;
        let (meta, def) = files.read()?;
        graph.shared.write().import(def, &ImportOptions::default())?;
        let session = options.start(graph.retain())?;
        files.initialize(&session.session, &meta, &run_options(init_options)?)?;
        if let Some(out) = meta_graph {
            out.set(files.meta_graph_bytes()?.into())?;
        }
        Ok(Some(session))
    })
}
