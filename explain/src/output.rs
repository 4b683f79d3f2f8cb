//! Writing pages and snapshots without harm to the files that are there.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

/// A file's kind shows within this many bytes.
const HEAD_BYTES: u64 = 512;

/// A kind of file that the program writes. It replaces only an earlier file of its kind, and only once it is whole, so
/// a forgotten name does not cost the script or the recording that comes next on the command line.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub enum Output {
    Page,
    Snapshot,
}

impl Output {
    /// Whether `path` may be written.
    ///
    /// # Errors
    ///
    /// It holds something else, or cannot be read.
    pub fn check(self, path: &Path) -> io::Result<()> {
        let mut head = Vec::new();
        if path.is_file() {
            File::open(path)?.take(HEAD_BYTES).read_to_end(&mut head)?;
        }
        let has = |part: &[u8]| head.windows(part.len()).any(|window| window == part);
        let (noun, is_ours) = match self {
            Self::Page => ("page", head.starts_with(b"<!DOCTYPE html>") && has(b"<title>highwater")),
            // Our entry is the first of the pickle.
            Self::Snapshot => ("snapshot", head.starts_with(&[0x80]) && has(b"highwater") && has(b"dropped_entries")),
        };
        if is_ours || head.is_empty() {
            return Ok(());
        }
        let why =
            format!("it would be overwritten, and is no {noun} of highwater's: give the {noun} a name of its own");
        Err(io::Error::new(io::ErrorKind::AlreadyExists, why))
    }

    /// Puts what `write` writes at `path`, or leaves that as it was.
    ///
    /// # Errors
    ///
    /// Those of [`check`](Self::check), of `write` and of the file system.
    pub fn write(self, path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        self.check(path)?;
        // A pipe or a terminal has nothing to lose.
        if path.exists() && !path.is_file() {
            return write(&mut File::create(path)?);
        }
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().unwrap_or(&path);
        let mut draft =
            tempfile::Builder::new().prefix(".highwater").make_in(folder, |draft| File::create_new(draft))?;
        if let Ok(earlier) = fs::metadata(&path) {
            draft.as_file().set_permissions(earlier.permissions())?;
        }
        write(draft.as_file_mut())?;
        draft.persist(&path).map(drop).map_err(|failure| failure.error)
    }
}
