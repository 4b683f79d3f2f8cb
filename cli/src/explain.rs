//! `highwater explain`: what a recording shows, in words, as JSON or as a page.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use highwater::explain::{Explanation, Output, Recording};

use crate::files::{check_outputs, read, write};
use crate::progress;
use crate::text::escaped_json;

#[derive(clap::Args)]
pub struct Args {
    /// A snapshot (.pickle) or a profiler trace (.json) of PyTorch's, a snapshot of ours, or a CSV trace; gzipped or not
    file: PathBuf,
    /// A recording of a later run: show what changed
    later: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write a page with the timeline, the stacks and a flame graph
    #[arg(long, value_name = "OUT", conflicts_with = "later")]
    html: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    check_outputs(&Vec::from_iter([&args.file].into_iter().chain(&args.later)), &[(Output::Page, &args.html)])?;
    let (recording, explanation) = explain(&args.file)?;
    let saved = args.html.as_ref().map_or(Ok(()), |path| {
        let title = args.file.file_name().unwrap_or_default().to_string_lossy();
        write(Output::Page, path, |file| file.write_all(recording.page(&title).as_bytes()))
    });
    drop(recording);
    let report = match &args.later {
        Some(later) => {
            let (_, later) = explain(later)?;
            let comparison = explanation.compare(&later);
            if args.json { escaped_json(&comparison.to_json()) } else { comparison.to_string() }
        }
        None if args.json => escaped_json(&explanation.to_json()),
        None => explanation.to_string(),
    };
    let printed = writeln!(io::stdout(), "{report}");
    saved.and(Ok(printed?))
}

fn explain(path: &Path) -> anyhow::Result<(Recording, Explanation)> {
    let recording = read(path)?;
    let _spinner = progress::spinner("finding the holders and the smallest limit");
    let explanation = recording.explain();
    Ok((recording, explanation))
}
