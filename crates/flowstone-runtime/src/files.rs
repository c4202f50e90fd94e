//! Which files a graph may touch. A model is data, not a program with the user's rights.

use std::path::{Component, Path, PathBuf};

use flowstone_tensor::{Error, Result, bail, ensure};

/// The files and folders that a graph may read and write. The default allows nothing.
#[derive(Clone, Debug, Default)]
pub struct FileAccess {
    unrestricted: bool,
    readable: Vec<PathBuf>,
    writable: Vec<PathBuf>,
}

impl FileAccess {
    /// Everything that the process may touch, as in TensorFlow.
    pub fn unrestricted() -> FileAccess {
        FileAccess { unrestricted: true, ..FileAccess::default() }
    }

    /// Allows reading a file, or everything under a folder.
    pub fn allow_read(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.readable.push(resolve(path.as_ref())?);
        Ok(())
    }

    /// Allows writing and reading a file, or everything under a folder. It need not exist yet.
    pub fn allow_write(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.writable.push(resolve(path.as_ref())?);
        self.allow_read(path)
    }

    /// The path to open for reading, or `PERMISSION_DENIED`.
    pub fn check_read(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        self.check(path.as_ref(), &self.readable, "read")
    }

    /// The path to open for writing, or `PERMISSION_DENIED`.
    pub fn check_write(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        self.check(path.as_ref(), &self.writable, "write")
    }

    fn check(&self, path: &Path, allowed: &[PathBuf], verb: &str) -> Result<PathBuf> {
        if self.unrestricted {
            return Ok(path.to_owned());
        }
        let resolved = resolve(path)?;
        if !allowed.iter().any(|root| resolved.starts_with(root)) {
            bail!(
                PermissionDenied,
                "the graph may not {verb} {}; to let it, pass --allow-{verb} with that path or \
                 its folder (allow_{verb} in the API)",
                resolved.display()
            );
        }
        Ok(resolved)
    }
}

/// The absolute path with `..` and links resolved, even if its end doesn't exist yet.
fn resolve(path: &Path) -> Result<PathBuf> {
    let failed = |error| Error::io(format_args!("'{}'", path.display()), &error);
    let mut resolved = PathBuf::new();
    for part in std::path::absolute(path).map_err(failed)?.components() {
        if part == Component::ParentDir {
            resolved.pop();
            continue;
        }
        resolved.push(part);
        if resolved.is_symlink() {
            // Writing through a dangling link would create its target, wherever that is.
            ensure!(resolved.exists(), "{} is a link that leads nowhere", resolved.display());
            resolved = resolved.canonicalize().map_err(failed)?;
        }
    }
    Ok(resolved)
}

#[cfg(all(test, unix))]
mod tests {
    use flowstone_tensor::Code;

    use super::*;

    #[test]
    fn dots_and_links_do_not_lead_out() {
        let root = tempfile::tempdir().unwrap();
        let model = root.path().join("model");
        std::fs::create_dir(&model).unwrap();
        std::os::unix::fs::symlink(root.path(), model.join("up")).unwrap();
        std::os::unix::fs::symlink(root.path().join("new"), model.join("dangling")).unwrap();
        let mut files = FileAccess::default();
        files.allow_write(&model).unwrap();
        assert!(files.check_write(model.join("a/../new/file")).is_ok());
        assert!(files.check_write(model.join("dangling")).is_err());
        for outside in ["../secret", "up/secret", "missing/../../secret", "../model2/file"] {
            let error = files.check_read(model.join(outside)).unwrap_err();
            assert_eq!(error.code(), Code::PermissionDenied, "{outside}");
            assert!(error.message().contains("--allow-read"));
        }
    }
}
