//! The folder that a training run saves to and resumes from.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use flowstone::{Model, Result};
use flowstone_formats::checkpoint;
use flowstone_formats::files::{self, failure, with_suffix};
use flowstone_tensor::bail;

use super::marks;
use crate::terminal::say;

/// What TensorFlow's own training loops call their checkpoints, before the step number.
const STEM: &str = "model.ckpt-";

pub(super) struct Checkpoints {
    folder: PathBuf,
    keep: usize,
    meta_graph: Vec<u8>,
    saved_step: Option<u64>,
    /// Held until the process ends, however it does.
    _lock: File,
}

impl Checkpoints {
    /// Takes the folder for this run alone, and clears away what an interrupted save left.
    pub(super) fn open(model: &mut Model, folder: &Path, keep: usize) -> Result<Checkpoints> {
        let meta_graph = model.prepare_to_save()?;
        fs::create_dir_all(folder).map_err(failure(folder))?;
        let path = folder.join(".train.lock");
        let lock = File::create(&path).map_err(failure(&path))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!(Aborted, "another `flowstone train` is using {}", folder.display());
        }
        for entry in fs::read_dir(folder).map_err(failure(folder))?.flatten() {
            if entry.file_name().to_str().is_some_and(is_leftover) {
                let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
            }
        }
        Ok(Checkpoints { folder: folder.into(), keep, meta_graph, saved_step: None, _lock: lock })
    }

    /// Restores the latest checkpoint, if there is one, and gives its step number, if it has one.
    pub(super) fn resume(&mut self, model: &Model) -> Result<Option<u64>> {
        let Some(prefix) = checkpoint::latest(&self.folder)? else { return Ok(None) };
        model.restore(&prefix).map_err(|error| {
            error
                .context(format_args!("resuming from {}", prefix.display()))
                .note("To start afresh, name another --checkpoint-dir.")
        })?;
        say(format_args!("resumed from {}", prefix.display()))?;
        let step = marks::step_in_name(&prefix);
        self.saved_step = step.filter(|&step| self.prefix(step) == prefix);
        Ok(step)
    }

    fn prefix(&self, step: u64) -> PathBuf {
        self.folder.join(format!("{STEM}{step}"))
    }

    /// Saves, and gives the prefix. The state file names a checkpoint only once it is complete,
    /// and older ones are deleted only after that.
    pub(super) fn save(&mut self, model: &Model, step: u64) -> Result<PathBuf> {
        let prefix = self.prefix(step);
        if self.saved_step != Some(step) {
            let meta = with_suffix(&prefix, ".meta");
            model.save(&prefix)?;
            files::replace(&meta, |out| out.write_all(&self.meta_graph).map_err(failure(&meta)))?;
            checkpoint::record(&prefix, self.keep)?;
            self.saved_step = Some(step);
        }
        Ok(prefix)
    }
}

/// Whether a file or folder is one that a save makes only on its way.
fn is_leftover(name: &str) -> bool {
    let numbered =
        name.strip_prefix(STEM).map(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit()));
    let is_temporary = |rest: &str| {
        rest.starts_with("_temp") || rest.starts_with(".staged-") || rest.ends_with(".tmp")
    };
    numbered.is_some_and(is_temporary) || name.starts_with("checkpoint.") && name.ends_with(".tmp")
}
