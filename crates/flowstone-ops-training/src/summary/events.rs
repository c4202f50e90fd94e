//! Event files.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::UNIX_EPOCH;

use flowstone_formats::Message;
use flowstone_formats::files::failure;
use flowstone_formats::proto::Event;
use flowstone_formats::proto::event::What;
use flowstone_formats::record::write_record;
use flowstone_runtime::prelude::*;

/// A file of events that TensorBoard reads. Each goes out whole as soon as it is written.
pub struct EventWriter {
    file: File,
    path: PathBuf,
}

fn seconds_now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl EventWriter {
    /// Starts a new file in `folder`, which is made if need be. `suffix` ends the file's name.
    pub fn create(folder: &Path, suffix: &str) -> Result<EventWriter> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        ensure!(
            !suffix.contains(['/', '\\']),
            "the suffix '{suffix}' is not part of a file's name"
        );
        fs::create_dir_all(folder).map_err(failure(folder))?;
        // TensorBoard reads files in the order of their names.
        let (now, process, serial) =
            (seconds_now(), std::process::id(), NEXT.fetch_add(1, Relaxed));
        let path = folder.join(format!("events.out.tfevents.{now:.6}.{process}.{serial}{suffix}"));
        let writer = EventWriter { file: File::create_new(&path).map_err(failure(&path))?, path };
        writer.write(0, What::FileVersion("brain.Event:2".into()))?;
        Ok(writer)
    }

    /// Adds an event, at the present time.
    pub fn write(&self, step: i64, what: What) -> Result<()> {
        self.append(&Event { wall_time: seconds_now(), step, what: Some(what) }.encode_to_vec())
    }

    /// Adds an encoded event.
    pub(super) fn append(&self, event: &[u8]) -> Result<()> {
        let mut record = Vec::new();
        write_record(&mut record, event)
            .and_then(|()| (&self.file).write_all(&record))
            .map_err(failure(&self.path))
    }
}
