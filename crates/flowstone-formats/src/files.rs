//! Opening, finding and replacing files, with errors that name them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use flowstone_tensor::{Budget, Bytes, Error, Result, bail, error};

/// A pattern that repeats `*/../` fits a number of paths that is exponential in its length.
const MAX_MATCHES: usize = 5_000_000;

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

/// The first bytes of a regular file: enough to tell its format, even after a long comment.
pub fn head(path: &Path) -> Result<Vec<u8>> {
    let mut head = Vec::new();
    open(path)?.0.take(64 << 10).read_to_end(&mut head).map_err(failure(path))?;
    Ok(head)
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

/// The sorted paths that fit a pattern with `*`, `?`, `[a-z]` and `\` escapes. Every folder that is
/// listed on the way passes through `guard`, and so does every result.
pub fn matching(pattern: &Path, guard: Guard<'_>) -> Result<Vec<PathBuf>> {
    let mut paths = vec![PathBuf::new()];
    for part in pattern {
        let text = part.to_string_lossy();
        if !text.contains(['*', '?', '[', '\\']) {
            paths.iter_mut().for_each(|path| path.push(part));
            continue;
        }
        let fitting = glob::Pattern::new(&to_glob(&text))
            .map_err(|cause| error!(InvalidArgument, "pattern '{text}': {}", cause.msg))?;
        for folder in std::mem::take(&mut paths) {
            let entries = fs::read_dir(guard(&Path::new(".").join(&folder))?).into_iter().flatten();
            let names = entries.flatten().map(|entry| entry.file_name());
            let names = names.filter(|name| fitting.matches(&name.to_string_lossy()));
            paths.extend(names.map(|name| folder.join(name)));
            if paths.len() > MAX_MATCHES {
                bail!(ResourceExhausted, "{} fits over {MAX_MATCHES} files", pattern.display());
            }
        }
    }
    paths.iter().try_for_each(|path| guard(path).map(drop))?;
    paths.retain(|path| path.exists());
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
