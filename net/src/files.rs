//! Replaces small files, such as credentials and configs, atomically.

use std::fs::{File, Permissions};
use std::io;
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// Replaces or creates a file, so that a crash leaves either the old contents or the new. The file gets
/// exactly the permissions in `mode`, whatever the umask is.
pub fn replace_file(path: &Path, contents: &str, mode: u32) -> io::Result<()> {
    write_and_rename(path, contents, mode)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display())))
}

/// Works on the plain `File`, because tempfile's own methods would add the temporary name to every error.
fn write_and_rename(path: &Path, contents: &str, mode: u32) -> io::Result<()> {
    let dir = path.parent().unwrap_or(path);
    let create = |draft: &Path| File::options().write(true).create_new(true).mode(mode).open(draft);
    let mut draft = tempfile::Builder::new().make_in(dir, create)?;
    let file = draft.as_file_mut();
    file.set_permissions(Permissions::from_mode(mode))?;
    file.write_all(contents.as_bytes())?;
    file.sync_all()?;
    draft.persist(path)?;
    // The new name survives a power cut only once its directory is synced. `dir` is empty for a bare file name.
    File::open(Path::new(".").join(dir))?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;

    #[test]
    fn a_replaced_file_has_the_new_contents_and_exactly_the_new_mode() {
        let dir = TempDir::new().unwrap();
        let path = dir.path().join("file");
        for (contents, mode) in [("the first", 0o666), ("second", 0o600)] {
            replace_file(&path, contents, mode).unwrap();
            assert_eq!(fs::read_to_string(&path).unwrap(), contents);
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, mode);
        }
        assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_failure_names_only_the_target_and_leaves_no_temporary_file() {
        let dir = TempDir::new().unwrap();
        let orphan = dir.path().join("missing/file");
        let error = replace_file(&orphan, "", 0o600).unwrap_err();
        let expected = format!("cannot write {}: No such file or directory (os error 2)", orphan.display());
        assert_eq!(error.to_string(), expected);

        let directory = dir.path().join("directory");
        fs::create_dir(&directory).unwrap();
        assert!(replace_file(&directory, "", 0o600).is_err());
        assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    }
}
