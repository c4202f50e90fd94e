//! Opening, finding and replacing files, with errors that name them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use flowstone_tensor::{Budget, Bytes, Error, Result, bail, error};

/// Gives the path to open in place of the one that a graph asked for, or refuses it.
pub type Guard<'a> = &'a dyn Fn(&Path) -> Result<PathBuf>;

/// The [`Guard`] that refuses nothing.
pub fn allow_all(path: &Path) -> Result<PathBuf> {
    Ok(path.to_owned())
}

/// Makes the failure of an operation on `path` an error that names it.
pub fn failure(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(path.display(), &cause)
}

/// `path` with text after its last character.
pub fn with_suffix(path: &Path, suffix: impl AsRef<OsStr>) -> PathBuf {
    let mut joined = path.as_os_str().to_owned();
    joined.push(suffix);
    joined.into()
}

/// The folder that holds a file.
pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Opens a regular file, and gives its size. A pipe or a device might never end.
pub fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = fs::metadata(path).map_err(failure(path))?;
    if !metadata.is_file() {
        bail!(FailedPrecondition, "{} is not a regular file", path.display());
    }
    Ok((File::open(path).map_err(failure(path))?, metadata.len()))
}

/// The contents of a regular file.
pub fn read(path: &Path) -> Result<Bytes> {
    let (mut file, size) = open(path)?;
    let _charge = Budget::charge(size as usize)?;
    let mut contents = Vec::new();
    file.read_to_end(&mut contents).map_err(failure(path))?;
    Ok(contents.into())
}

/// Writes a file so that a crash or a full disk leaves either the old contents or the new.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let staged = with_suffix(path, format!(".{}.tmp", std::process::id()));
    create_durably(&staged, write)?;
    rename_durably(&staged, path).inspect_err(|_| discard(&staged))
}

/// Writes a new file through to the disk, or leaves none.
pub(crate) fn create_durably(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    // What a crash left here may be a link to data that is still in use.
    discard(path);
    let mut out = BufWriter::new(File::create_new(path).map_err(failure(path))?);
    let written = write(&mut out)
        .and_then(|()| out.flush().and_then(|()| out.get_ref().sync_all()).map_err(failure(path)));
    written.inspect_err(|_| discard(path))
}

pub(crate) fn rename_durably(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).map_err(failure(to))?;
    sync_folder(folder_of(to));
    Ok(())
}

/// Not every system can sync a folder, and there is nothing else to try.
pub(crate) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// Removes a file that nothing needs, if it is there.
pub(crate) fn discard(path: &Path) {
    let _ = fs::remove_file(path);
}

/// The sorted paths that fit a pattern with `*`, `?`, `[a-z]` and `\` escapes.
pub fn matching(pattern: &Path, guard: Guard<'_>) -> Result<Vec<PathBuf>> {
    let is_fixed = |part: &&OsStr| !part.to_string_lossy().contains(['*', '?', '[', '\\']);
    let fixed: PathBuf = pattern.iter().take_while(is_fixed).collect();
    if fixed == pattern {
        let exists = !pattern.as_os_str().is_empty() && guard(pattern)?.exists();
        return Ok(exists.then(|| pattern.to_owned()).into_iter().collect());
    }
    guard(&Path::new(".").join(fixed))?;
    let paths = glob::glob(&to_glob(&pattern.to_string_lossy())).map_err(|cause| {
        error!(InvalidArgument, "pattern '{}': {}", pattern.display(), cause.msg)
    })?;
    let mut paths: Vec<_> = paths.filter_map(Result::ok).collect();
    paths.iter().try_for_each(|path| guard(path).map(drop))?;
    paths.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    Ok(paths)
}

/// TensorFlow's patterns have escapes and `[^a]`, and no recursive `**`.
fn to_glob(pattern: &str) -> String {
    let (mut glob, mut letters) = (String::new(), pattern.chars());
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => glob += &glob::Pattern::escape(&letters.next().unwrap_or('\\').to_string()),
            '^' if glob.ends_with('[') => glob.push('!'),
            '*' if glob.ends_with('*') => {}
            _ => glob.push(letter),
        }
    }
    glob
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_do_in_tensorflow() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("d")).unwrap();
        for name in ["a1", "a2", "a*", "d/a3"] {
            fs::write(folder.path().join(name), "").unwrap();
        }
        let cases: [(&str, &[&str]); 6] = [
            ("a?", &["a*", "a1", "a2"]),
            ("a[^1*]", &["a2"]),
            (r"a\*", &["a*"]),
            ("**/a?", &["d/a3"]),
            ("a1", &["a1"]),
            ("b", &[]),
        ];
        for (pattern, names) in cases {
            let expected: Vec<_> = names.iter().map(|name| folder.path().join(name)).collect();
            assert_eq!(matching(&folder.path().join(pattern), &allow_all), Ok(expected));
        }
    }

    #[test]
    fn a_failed_replacement_keeps_the_old_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        fs::write(&path, "old").unwrap();
        assert!(replace(&path, |_| bail!(ResourceExhausted, "the disk is full")).is_err());
        assert_eq!(read(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
