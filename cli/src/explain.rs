//! `highwater explain`: what a recording shows, in words, as JSON or as a page.

use std::borrow::Cow;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use highwater::explain::{Explanation, Output, Recording};

use crate::files::{check_outputs, read, write};
use crate::progress;
use crate::text::escaped_json;

#[derive(clap::Args)]
pub struct Args {
    /// A snapshot, a profiler trace, a CSV trace, or a log with PyTorch's error message; - is standard input
    file: PathBuf,
    /// A recording of a later run: show what changed
    later: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write a page with the verdict, the timeline, the stacks and a flame graph
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    check_outputs(&Vec::from_iter([&args.file].into_iter().chain(&args.later)), &[(Output::Page, &args.html)])?;
    let (recording, explanation) = explain(&args.file)?;
    // A recording is large, and only the page needs two at once.
    let recording = args.html.is_some().then_some(recording);
    let later = args.later.as_deref().map(explain).transpose()?;
    let saved = args.html.iter().zip(&recording).try_for_each(|(path, recording)| {
        let page = match args.later.as_ref().zip(later.as_ref()) {
            Some((later_path, (later, _))) => {
                let paths = [&args.file, later_path];
                let are_namesakes = args.file.file_name() == later_path.file_name();
                let [first, second] =
                    paths.map(|path| if are_namesakes { path.to_string_lossy() } else { title(path) });
                recording.comparison_page(later, [&first, &second])
            }
            None => recording.page(&title(&args.file)),
        };
        write(Output::Page, path, |file| file.write_all(page.as_bytes()))
    });
    let report = match &later {
        Some((_, later)) => {
            let comparison = explanation.compare(later);
            if args.json { escaped_json(&comparison.to_json()) } else { comparison.to_string() }
        }
        None if args.json => escaped_json(&explanation.to_json()),
        None => explanation.to_string(),
    };
    let printed = writeln!(io::stdout(), "{report}");
    saved.and(Ok(printed?))
}

/// What a page calls the file.
pub fn title(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

fn explain(path: &Path) -> anyhow::Result<(Recording, Explanation)> {
    let recording = read(path)?;
    let _spinner = progress::spinner("finding the holders and the smallest limit");
    let explanation = recording.explain();
    Ok((recording, explanation))
}
