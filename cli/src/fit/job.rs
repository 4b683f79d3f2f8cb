//! The command that `fit` is given, and what all its runs share.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tempfile::TempDir;

use super::Args;
use super::confine::{self, Confinement};
use crate::run::{ENTER_PACKAGE, PYTHON};
use crate::text::escaped;

/// The names under which programs look for the virtual card. The first is its own.
const LIBRARY_NAMES: [&str; 4] = ["libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so"];

pub struct Job<'a> {
    pub args: &'a Args,
    /// One that has highwater's package. With none, the command is a program of another kind.
    python: Option<PathBuf>,
    /// The job may write here. Each run has a folder in it.
    scratch: TempDir,
    pub confinement: Confinement,
    pub is_interrupted: Arc<AtomicBool>,
}

impl<'a> Job<'a> {
    pub fn new(args: &'a Args, python: Option<&Path>) -> Result<Self> {
        ensure!(!highwater_card::LIBRARY.is_empty(), "this build has no virtual card, since it is not for glibc");
        let is_interrupted = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, Arc::clone(&is_interrupted))?;
        }
        let scratch = crate::preload::folder_with(LIBRARY_NAMES[0], highwater_card::LIBRARY)?;
        let library = scratch.path().join(LIBRARY_NAMES[0]);
        LIBRARY_NAMES[1..]
            .iter()
            .try_for_each(|name| std::os::unix::fs::symlink(&library, scratch.path().join(name)))?;

        let is_script = args.is_module || args.command[0].as_encoded_bytes().ends_with(b".py");
        let has_package = || {
            let mut ask = Command::new(PYTHON);
            ask.args(["-P", "-c", "import highwater._fit"]).stderr(Stdio::null()).status().is_ok_and(|it| it.success())
        };
        // Without the package, that Python says how to get it.
        let python = python.map(PathBuf::from).or_else(|| (is_script || has_package()).then(|| PYTHON.into()));
        let confinement = if args.unconfined { Confinement::None } else { confine::choose(scratch.path())? };
        Ok(Self { args, python, scratch, confinement, is_interrupted })
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn library(&self) -> PathBuf {
        self.scratch().join(LIBRARY_NAMES[0])
    }

    pub fn has_blank(&self) -> bool {
        self.args.command.iter().any(|word| word.to_str().is_some_and(|word| word.contains("{}")))
    }

    /// With `value` in place of each `{}`.
    fn words(&self, value: Option<u64>) -> Vec<OsString> {
        let fill = |word: &OsString| Some(word.to_str()?.replace("{}", &value?.to_string()).into());
        self.args.command.iter().map(|word| fill(word).unwrap_or_else(|| word.clone())).collect()
    }

    /// The name of the script, or else of the program.
    pub fn name(&self) -> String {
        let script = self
            .args
            .command
            .iter()
            .find(|word| [b".py", b".sh"].iter().any(|end| word.as_encoded_bytes().ends_with(*end)));
        let path = Path::new(script.unwrap_or(&self.args.command[0]));
        escaped(&path.file_name().unwrap_or(path.as_os_str()).to_string_lossy())
    }

    /// Python's part is `highwater record`, which learns from the environment that the card is virtual.
    pub fn command(&self, value: Option<u64>) -> Command {
        let words = self.words(value);
        let mut command = Command::new(self.python.as_deref().map_or(&*words[0], Path::as_os_str));
        match self.python {
            Some(_) => command
                .args(["-c", ENTER_PACKAGE, "record", "--device", "cuda"])
                .args(self.args.is_module.then_some(OsStr::new("-m")))
                .args(words),
            None => command.args(&words[1..]),
        };
        command
    }
}
