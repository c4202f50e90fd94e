//! What the fuzz targets share.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use flowstone::{OptLevel, SessionOptions};

/// What tensors may hold. An allocation far beyond it is a finding.
pub const MEMORY_LIMIT: usize = 16 << 20;

/// Writes a file into a folder that only this process uses.
pub fn scratch_file(name: &str, contents: &[u8]) -> PathBuf {
    static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());
    let path = FOLDER.path().join(name);
    std::fs::write(&path, contents).unwrap();
    path
}

/// The limits under which someone would run a stranger's model. It may write no file.
pub fn limited(compiles: bool) -> SessionOptions {
    let mut options = SessionOptions::default();
    options.threads = 1;
    options.opt = Some(if compiles { OptLevel::JitAlways } else { OptLevel::None });
    options.timeout = Some(Duration::from_millis(100));
    options.memory_limit = Some(MEMORY_LIMIT);
    options
}
