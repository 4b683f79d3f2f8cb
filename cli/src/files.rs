//! The files that users name.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use highwater::explain::{Output, Recording};

use crate::progress;
use crate::text::escaped;

pub fn shown(path: &Path) -> String {
    escaped(&path.to_string_lossy())
}

/// Refuses, before any work is done, an output that is an input, another output, or a file of another kind.
pub fn check_outputs(inputs: &[&PathBuf], outputs: &[(Output, &Option<PathBuf>)]) -> anyhow::Result<()> {
    let place = |path: &PathBuf| fs::canonicalize(path).or_else(|_| std::path::absolute(path));
    let mut taken = inputs.iter().copied().map(place).collect::<Result<Vec<_>, _>>()?;
    for (kind, path) in outputs.iter().filter_map(|(kind, path)| Some((kind, path.as_ref()?))) {
        ensure!(!taken.contains(&place(path)?), "{} would be overwritten: give each output its own name", shown(path));
        kind.check(path).with_context(|| format!("could not write {}", shown(path)))?;
        taken.push(place(path)?);
    }
    Ok(())
}

pub fn write(kind: Output, path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    kind.write(path, write).with_context(|| format!("could not write {}", shown(path)))
}

/// Reads a recording, under a progress bar if it is large. `-` is standard input.
pub fn read(path: &Path) -> anyhow::Result<Recording> {
    if path == "-" {
        return Recording::read(io::stdin().lock()).context("standard input");
    }
    let attempt = || {
        let file = File::open(path)?;
        let bar = progress::bar("reading", file.metadata()?.len(), 8 << 20);
        anyhow::Ok(Recording::read(bar.wrap_read(file))?)
    };
    attempt().with_context(|| shown(path))
}
