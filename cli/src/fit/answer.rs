//! The runs that a question takes, and the files that they leave.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use highwater::explain::{Explanation, Output};

use super::ending::End;
use super::job::Job;
use super::largest::{Search, Try};
use super::report::Report;
use super::trial::{Trial, Variant, allocator_settings};
use super::{Args, Verdict, say};
use crate::files::{self, shown};
use crate::text::size;

/// Of a quiet run that failed, this much of the end of its output is shown.
const SHOWN_OUTPUT_BYTES: usize = 4000;

pub fn give(args: &Args, python: Option<&Path>) -> Result<Verdict> {
    let kind = args.output.as_deref().map(Output::named).transpose().map_err(|cure| anyhow::anyhow!("-o: {cure}"))?;
    files::check_outputs(&Vec::from_iter(&args.baseline), &Vec::from_iter(kind.map(|kind| (kind, &args.output))))?;
    let folder = args.output.as_deref().and_then(|path| std::path::absolute(path).ok()?.parent().map(PathBuf::from));
    ensure!(
        folder.is_none_or(|folder| tempfile::tempfile_in(folder).is_ok()),
        "-o names a folder that cannot be written to"
    );
    let baseline = args.baseline.as_deref().map(|path| files::read(path).map(|it| it.explain())).transpose()?;
    let job = Job::new(args, python)?;
    ensure!(
        !args.largest || job.has_blank(),
        "--largest needs {{}} in the script's arguments, as in --batch-size {{}}"
    );

    let (trial, value) = if args.largest { largest(&job)? } else { (Trial::run(&job, Variant::default())?, None) };
    let mut verdict = trial.verdict();
    let report = Report { job: &job, trial: &trial, value, expandable: None };
    let is_expandable = allocator_settings().1.replace(' ', "").contains("expandable_segments:True");
    let expandable = (report.may_another_allocator_help() && !is_expandable).then(|| {
        say("its tensors alone would fit, so it is run again with expandable segments");
        Trial::run(&job, Variant { value, has_expandable_segments: true, is_quiet: true })
    });
    let expandable = expandable.transpose()?;
    say(&Report { expandable: expandable.as_ref(), ..report }.to_string());

    if let (Some(baseline), true) = (baseline, verdict != Verdict::Unknown && trial.is_whole()) {
        verdict = Some(compare(args, &baseline, &trial)?).filter(|&it| it != Verdict::Fits).unwrap_or(verdict);
    }
    if let (Some(kind), Some(path)) = (kind, &args.output) {
        keep(&job, &trial, kind, path)?;
    }
    Ok(verdict)
}

/// Gives the run of the greatest value that fits, or else the one that ended the search.
fn largest(job: &Job) -> Result<(Trial, Option<u64>)> {
    let (mut search, mut best, mut value) = (None, None, 1);
    loop {
        let trial = Trial::run(job, Variant { value: Some(value), is_quiet: true, ..Variant::default() })?;
        let (Some((_, usage)), verdict @ (Verdict::Fits | Verdict::TooLarge)) = (trial.fullest(), trial.verdict())
        else {
            // Batch normalisation refuses a batch of one.
            if value == 1 && matches!(trial.end, End::Exited(_)) && trial.fullest().is_some() {
                value = 2;
                continue;
            }
            _ = io::stderr().write_all(&trial.output[trial.output.len().saturating_sub(SHOWN_OUTPUT_BYTES)..]);
            return Ok((trial, Some(value)));
        };
        let (outside_bytes, fits) = (usage.outside_bytes(), verdict == Verdict::Fits);
        let held_bytes = usage.peak_bytes - outside_bytes;
        let needed_bytes = trial.device.as_ref().map_or(held_bytes, |device| device.peak_requested_bytes);
        say(&format!("{value} {}, with a peak of {}", if fits { "fits" } else { "does not fit" }, size(needed_bytes)));
        let search = search.get_or_insert_with(|| Search::new(job.args.card.total_bytes.saturating_sub(outside_bytes)));
        if let Some(less) = search.fitting.filter(|less| needed_bytes < less.needed_bytes / 2) {
            anyhow::bail!(
                "{value} needs less than {} did, so the job does not do the same work. Is its data too short?",
                less.value
            );
        }
        search.add(Try { value, needed_bytes, held_bytes }, fits);
        let (kept, kept_value) = best.take().filter(|_| !fits).unwrap_or((trial, value));
        let Some(next) = search.next() else {
            ensure!(
                search.failing.is_some(),
                "even {value} fits, so {{}} does not seem to decide how much memory the job takes"
            );
            if search.fitting.is_some() {
                writeln!(io::stdout(), "{kept_value}")?;
                let more = if search.is_lost_between_tensors() {
                    ". With expandable segments or highwater run, more may"
                } else {
                    ""
                };
                say(&format!("the largest that fits is {kept_value}, and {} does not{more}", kept_value + 1));
            }
            return Ok((kept, Some(kept_value)));
        };
        (best, value) = (Some((kept, kept_value)), next);
    }
}

fn compare(args: &Args, baseline: &Explanation, trial: &Trial) -> Result<Verdict> {
    let peak =
        |run: &Explanation| run.devices.iter().filter(|it| it.index >= 0).map(|it| it.peak_requested_bytes).max();
    let now = trial.recorded.first().map(|first| first.recording.explain());
    let (Some(before @ 1..), Some(now), Some(after)) = (peak(baseline), &now, now.as_ref().and_then(peak)) else {
        anyhow::bail!("--baseline compares the peaks of PyTorch's tensors on a card, and one of the two runs has none");
    };
    let growth = 100.0 * (after as f64 / before as f64 - 1.0);
    let (allowed, change) =
        (args.max_growth, format!("the peak is {}, and the baseline's {}", size(after), size(before)));
    if growth <= allowed {
        say(&format!("{change}, so it has not grown by more than {allowed}%"));
        return Ok(Verdict::Fits);
    }
    say(&format!("the baseline is the first run below, and this one the second\n{}", baseline.compare(now)));
    say(&format!("FAILED: {change}. It has grown by {growth:.1}%, where {allowed}% is allowed"));
    Ok(Verdict::TooLarge)
}

/// Of several processes, it is that with the highest peak.
fn keep(job: &Job, trial: &Trial, kind: Output, path: &Path) -> Result<()> {
    let Some(first) = trial.recorded.first() else {
        say(&format!("{} is not written, since only PyTorch's tensors are recorded and there were none", shown(path)));
        return Ok(());
    };
    let title = format!("{} on a virtual {}", job.name(), job.args.card.name);
    files::write(kind, path, |file| match kind {
        Output::Page => file.write_all(first.recording.page(&title).as_bytes()),
        _ => first.recording.write_pickle(file),
    })?;
    say(&format!("see {}", shown(path)));
    Ok(())
}
