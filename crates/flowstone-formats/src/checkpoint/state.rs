//! The checkpoints of a folder, and the `checkpoint` file that names the latest.

use std::fs;
use std::path::{Path, PathBuf};

use flowstone_tensor::{Result, bail};

use super::bundle::index_path;
use super::values::write_failure;
use super::{exists, publish, table};
use crate::files::{self, discard, failure, folder_of, with_suffix};
use crate::proto::CheckpointState;
use crate::{decode_message, text};

const STATE_FILE: &str = "checkpoint";

fn read_state(folder: &Path) -> Result<Option<CheckpointState>> {
    let path = folder.join(STATE_FILE);
    if !path.is_file() {
        return Ok(None);
    }
    let state = text::to_binary("CheckpointState", &files::read(&path)?).and_then(decode_message);
    state.map(Some).map_err(|error| error.context(path.display()))
}

/// The last part of a path, which may be another system's.
fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// The prefix of the checkpoint that a folder's `checkpoint` file names, if it has that file.
/// The file often holds another machine's path, and must not lead a stranger's graph into
/// another folder, so only the last part of the path counts.
pub fn latest(folder: &Path) -> Result<Option<PathBuf>> {
    let Some(CheckpointState { model_checkpoint_path: named, .. }) = read_state(folder)? else {
        return Ok(None);
    };
    let prefix = folder.join(file_name(&named));
    if !exists(&prefix) {
        bail!(
            NotFound,
            "{} names the checkpoint '{named}', which is not beside it; copy it into that \
             folder, or name a checkpoint by its prefix",
            folder.join(STATE_FILE).display()
        );
    }
    Ok(Some(prefix))
}

/// The prefix of the checkpoint to which a file belongs, going by its name.
pub fn prefix_of(file: &Path) -> Option<PathBuf> {
    let path = file.to_str()?;
    let unsharded = || {
        let (rest, shards) = path.rsplit_once("-of-")?;
        let (rest, shard) = rest.rsplit_once('-')?;
        let is_count = |text: &str| {
            text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'?')
        };
        (is_count(shard) && is_count(shards)).then(|| rest.strip_suffix(".data").unwrap_or(rest))
    };
    let prefix = path.strip_suffix(".index").or(path.strip_suffix(".meta")).or_else(unsharded);
    prefix.or(table::is_table(file).then_some(path)).map(PathBuf::from)
}

/// Makes a checkpoint the latest in its folder's `checkpoint` file, and then deletes all but the
/// last `max_to_keep` of those that the file lists there. With 0, it deletes none. Those whose names
/// differ in more than the number at the end are only dropped from the list.
pub fn record(prefix: &Path, max_to_keep: usize) -> Result<()> {
    let _lock = publish::lock_folder(prefix)?;
    let index = index_path(prefix);
    let (folder, newest) = (folder_of(&index), prefix.to_string_lossy());
    let newest = file_name(&newest);
    let listed = read_state(folder)?.unwrap_or_default().all_model_checkpoint_paths;
    let listed = listed.iter().map(|path| file_name(path));
    let (mut names, broken): (Vec<_>, Vec<_>) =
        listed.filter(|name| *name != newest).partition(|name| exists(&folder.join(name)));
    names.push(newest);
    let surplus = if max_to_keep == 0 { 0 } else { names.len().saturating_sub(max_to_keep) };
    let (old, kept) = names.split_at(surplus);
    let line = |field, name: &str| format!("{field}: \"{}\"\n", name.as_bytes().escape_ascii());
    let write_state = |names: &[&str]| {
        let all: String =
            names.iter().map(|name| line("all_model_checkpoint_paths", name)).collect();
        let state = line("model_checkpoint_path", newest) + &all;
        files::replace(&folder.join(STATE_FILE), |out| {
            out.write_all(state.as_bytes()).map_err(write_failure)
        })
    };
    // The folder may also hold checkpoints that someone else made under another name.
    let stem = |name: &str| name.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned();
    let is_doomed = |name: &&str| !kept.contains(name) && stem(name) == stem(newest);
    let doomed: Vec<_> = broken.iter().chain(old).copied().filter(is_doomed).collect();
    if !doomed.is_empty() {
        // They stay listed until they are gone, so that the next call finishes what a crash began.
        write_state(&[&doomed, kept].concat())?;
        doomed.iter().try_for_each(|name| delete(folder, &folder.join(name)))?;
    }
    write_state(kept)
}

fn delete(folder: &Path, prefix: &Path) -> Result<()> {
    // Without these, what a crash leaves of the rest is not taken for a checkpoint.
    [".meta", ".index"].into_iter().for_each(|suffix| discard(&with_suffix(prefix, suffix)));
    let paths = fs::read_dir(folder).map_err(failure(folder))?.flatten().map(|entry| entry.path());
    paths.filter(|path| prefix_of(path).as_deref() == Some(prefix)).for_each(|path| discard(&path));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::{Saved, write};

    #[test]
    fn recording_keeps_the_last_few() {
        let folder = tempfile::tempdir().unwrap();
        let prefix = |step: i32| folder.path().join(format!("modèle \"a\"-{step}"));
        for step in [1, 10, 100, 100] {
            write(&prefix(step), &[Saved::whole("step", step.into())]).unwrap();
            record(&prefix(step), 2).unwrap();
            assert_eq!(latest(folder.path()), Ok(Some(prefix(step))));
        }
        assert_eq!([1, 10, 100].map(|step| exists(&prefix(step))), [false, true, true]);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 5);
    }

    #[test]
    fn another_machines_path_means_the_checkpoint_beside_it() {
        let folder = tempfile::tempdir().unwrap();
        let prefix = folder.path().join("m-5");
        write(&prefix, &[Saved::whole("x", 1.into())]).unwrap();
        write(&folder.path().join("other/m-6"), &[]).unwrap();
        for named in ["/home/user/m-5", r"C:\\runs\\m-5", "other/m-6"] {
            let state = format!("model_checkpoint_path: '{named}'");
            fs::write(folder.path().join(STATE_FILE), state).unwrap();
            assert_eq!(
                latest(folder.path()).ok(),
                named.ends_with('5').then(|| Some(prefix.clone()))
            );
        }
    }
}
