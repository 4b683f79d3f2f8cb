//! Which program is meant, and the environment in which the loaders find the probe.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use highwater_probe::Settings;
use rustix::fs::{Access, access};
use serde_json::json;
use tempfile::TempDir;

use crate::files::shown;
use crate::preload;
use crate::run::{ENTER_PACKAGE, PYTHON, RecordArgs};

pub const LIBRARY_NAME: &str = "libhighwater_probe.so";

pub struct Program {
    path: PathBuf,
    /// With its own name first.
    words: Vec<OsString>,
}

impl Program {
    /// `None` for what the Python package records. `python` is the interpreter, if this process is one.
    pub fn of(args: &RecordArgs, python: Option<&Path>) -> Result<Option<Self>> {
        let words = args.job.command.clone();
        let (name, is_module) = (Path::new(&words[0]), args.job.is_module);
        let is_runnable = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
        // A launcher beside this Python has its packages, even if the environment is not activated.
        let search = env::var_os("PATH").unwrap_or_default();
        let folders = python.and_then(Path::parent).map(Path::to_owned).into_iter().chain(env::split_paths(&search));
        let folders = folders.filter(|_| name.components().count() == 1).chain([".".into()]);
        let is_script = is_module || name == "-" || name.extension() == Some(OsStr::new("py"));
        match folders.map(|folder| folder.join(name)).find(is_runnable).filter(|_| !is_script) {
            _ if args.environment => Ok(None),
            // As a shell does, for a script that does not name its interpreter.
            Some(path) if is_bare_script(&head(&path)) => {
                let first = ["sh".into(), path.into_os_string()];
                Ok(Some(Self {
                    path: "/bin/sh".into(),
                    words: first.into_iter().chain(words.into_iter().skip(1)).collect(),
                }))
            }
            Some(path) => Ok((args.native || !is_pythons(&path)).then_some(Self { path, words })),
            None if !is_script && !name.exists() => bail!("there is no script or program named {}", shown(name)),
            None if head(name).starts_with(b"\x7fELF") => bail!("{} is not executable: chmod +x it", shown(name)),
            None => {
                let path = python.unwrap_or(PYTHON.as_ref()).to_owned();
                let first = [path.clone().into()].into_iter().chain(is_module.then(|| "-m".into()));
                Ok(args.native.then(|| Self { path, words: first.chain(words).collect() }))
            }
        }
    }

    pub fn name(&self) -> String {
        shown(Path::new(self.path.file_name().unwrap_or_default()))
    }

    /// What the page is called.
    pub fn title(&self) -> String {
        let arguments = self.words[1..].iter().map(|word| word.to_string_lossy().into_owned());
        Vec::from_iter([self.name()].into_iter().chain(arguments)).join(" ")
    }

    /// What an output must not replace.
    pub fn files(&self) -> Vec<PathBuf> {
        self.words[1..].iter().map(PathBuf::from).chain([self.path.clone()]).filter(|path| path.is_file()).collect()
    }
}

fn head(path: &Path) -> Vec<u8> {
    let mut head = Vec::new();
    _ = path.is_file().then(|| File::open(path)?.take(256).read_to_end(&mut head));
    head
}

/// A program that may be run but not read has no head.
fn is_bare_script(head: &[u8]) -> bool {
    !head.is_empty() && !head.starts_with(b"#!") && !head.contains(&0)
}

/// Whether it is Python, or a script whose first line names that.
fn is_pythons(path: &Path) -> bool {
    let head = String::from_utf8_lossy(&head(path)).into_owned();
    let line = head.strip_prefix("#!").and_then(|rest| rest.lines().next()).unwrap_or_default();
    let mut names = line.split([' ', '/']).chain(path.file_name().and_then(OsStr::to_str));
    names.any(Settings::is_python)
}

/// The variables with which highwater's Python package, if there is one, records the Pythons that the program starts.
fn pythons_environment(words: &[OsString], python: Option<&Path>) -> Option<BTreeMap<String, String>> {
    let mut ask = Command::new(python.unwrap_or(PYTHON.as_ref()));
    ask.args(["-c", ENTER_PACKAGE, "record", "--environment"]).args(&words[1..]).stderr(Stdio::null());
    serde_json::from_slice(&ask.output().ok()?.stdout).ok()
}

/// The folder that has the probe, the socket in it, and the program's command.
pub fn prepare(
    args: &RecordArgs,
    program: &Program,
    words: &[OsString],
    python: Option<&Path>,
) -> Result<(TempDir, UnixListener, Command)> {
    ensure!(
        !highwater_probe::LIBRARY.is_empty(),
        "this build records only Python, since it is not for glibc on x86-64 or AArch64"
    );
    let folder = preload::folder_with(LIBRARY_NAME, highwater_probe::LIBRARY)?;
    let [library, socket, layers] =
        [LIBRARY_NAME, "socket", "vulkan/implicit_layer.d"].map(|it| folder.path().join(it));
    let manifest = json!({ "file_format_version": "1.1.2", "layer": {
        "name": "VK_LAYER_HIGHWATER_record",
        "type": "GLOBAL",
        "library_path": library,
        "api_version": "1.4.0",
        "implementation_version": "1",
        "description": "highwater record",
        "functions": { "vkNegotiateLoaderLayerInterfaceVersion": "highwater_negotiate" },
        "disable_environment": { "HIGHWATER_NO_LAYER": "1" },
    }});
    fs::create_dir_all(&layers).and_then(|()| fs::write(layers.join("highwater.json"), manifest.to_string()))?;
    let listener =
        UnixListener::bind(&socket).context("a socket is needed: set TMPDIR to a folder with a short path")?;

    let pythons = (!args.native).then(|| pythons_environment(words, python)).flatten();
    let settings = Settings {
        collector: std::process::id(),
        limit_bytes: args.card.map(|card| card.total_bytes).or(args.job.limit),
        context_bytes: args.card.map_or(0, |card| card.context_bytes()),
        spares_python: pythons.is_some(),
        socket: socket.to_string_lossy().into_owned(),
    };
    let mut command = Command::new(&program.path);
    command.arg0(&program.words[0]).args(&program.words[1..]).envs(pythons.unwrap_or_default());
    command.env(Settings::VARIABLE, settings.to_string());
    // Each goes last, so what the user has set comes first. OpenCL's last layer is the nearest to the program.
    for (name, unset, ours) in [
        ("LD_PRELOAD", None, library.as_os_str()),
        ("OPENCL_LAYERS", None, library.as_os_str()),
        ("XDG_CONFIG_DIRS", Some("/etc/xdg".into()), folder.path().as_os_str()),
        // AddressSanitizer otherwise refuses to start after a preloaded library.
        ("ASAN_OPTIONS", None, "verify_asan_link_order=0".as_ref()),
    ] {
        let theirs = env::var_os(name).filter(|list| !list.is_empty()).or(unset);
        command.env(name, Vec::from_iter(theirs.into_iter().chain([ours.to_owned()])).join(OsStr::new(":")));
    }
    Ok((folder, listener, command))
}
