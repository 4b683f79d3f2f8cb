//! `highwater check`: the conformance suite and the copy rates, on the user's own device.
//!
//! This process loads no driver. It asks a worker, which is this program again, for one case at a time, and
//! starts another worker when one is lost.

mod findings;
mod protocol;
mod report;
mod share;
mod supervisor;
mod worker;

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::text::{escaped, pretty_json};
use findings::{CaseResult, Checked, Findings, Verdict};
use protocol::{Ending, Facts, Listing, Request, Status};
use supervisor::Supervisor;
pub use worker::work;

pub const WORKER_COMMAND: &str = "check-worker";

/// As for arguments that clap refuses.
const COULD_NOT_START: u8 = 2;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 passed, 1 failed, 2 could not start, 3 too little memory for some cases.")]
pub struct Args {
    /// A device such as cuda:0, a backend such as cuda, or a list of them with commas [default: all]
    device: Option<String>,
    /// Run only the cases whose names contain this text
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// A case that takes longer than this counts as hung
    #[arg(long, default_value_t = 30, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Print JSON, with every case
    #[arg(long)]
    json: bool,
}

/// Returns the exit status. `python` is the interpreter, if this process is one.
pub fn run(args: &Args, python: Option<&Path>) -> u8 {
    let reported = check(args, python).and_then(|findings| {
        let text = if args.json { pretty_json(&findings.to_json()) } else { findings.to_string() };
        match writeln!(io::stdout(), "{text}") {
            // A reader that has seen enough must not change the verdict.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(findings.verdict()),
        }
    });
    match reported {
        Ok(Verdict::Passed) => 0,
        Ok(Verdict::Failed) => 1,
        Ok(Verdict::Incomplete) => 3,
        Err(error) => {
            let _ = writeln!(io::stderr(), "highwater: {}", escaped(&crate::text::with_causes(&error)));
            COULD_NOT_START
        }
    }
}

fn check(args: &Args, python: Option<&Path>) -> Result<Findings> {
    let mut supervisor = Supervisor::new(Duration::from_secs(args.timeout.into()), python);
    let mut findings = Findings::new(args.only.clone());
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}")?)
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(200));

    let mut plan = Vec::new();
    for id in discover(args.device.as_deref(), &mut supervisor, &mut findings, &bar)? {
        let mut names = worker::case_names(&id)?;
        names.retain(|name| args.only.as_ref().is_none_or(|text| name.contains(text)));
        plan.push((id, names));
    }
    let count: usize = plan.iter().map(|(_, names)| names.len()).sum();
    bar.set_length(count as u64);
    ensure!(
        plan.is_empty() || count > 0,
        "no case has {:?} in its name: --json lists them all",
        args.only.as_deref().unwrap_or_default()
    );
    for (id, names) in plan {
        findings.devices.push(check_device(id, names, &mut supervisor, &bar)?);
    }
    Ok(findings)
}

/// The ids of the devices in `list`. Each name has a worker of its own, so that one driver cannot hide the others.
fn discover(
    list: Option<&str>,
    supervisor: &mut Supervisor,
    findings: &mut Findings,
    bar: &ProgressBar,
) -> Result<Vec<String>> {
    let names: Vec<_> = match list {
        Some(list) => list.split(',').map(str::trim).collect(),
        None => highwater::backends().collect(),
    };
    let mut ids = Vec::new();
    for name in names {
        bar.set_message(format!("looking for {}", escaped(name)));
        match supervisor.ask(&Request::List { name: name.to_owned() })? {
            Ok(Listing::Devices(found)) => {
                let new: Vec<_> = found.into_iter().filter(|id| !ids.contains(id)).collect();
                ids.extend(new);
            }
            Ok(Listing::Unavailable(reason)) if list.is_some() => bail!("{name} is unavailable: {reason}"),
            Ok(Listing::Unavailable(reason)) => findings.unavailable.push((name.to_owned(), reason)),
            Ok(Listing::Unknown(message)) => bail!(message),
            Err(lost) => {
                let cases = vec![CaseResult::new("load_the_driver", lost, supervisor.take_output(), None)];
                findings.devices.push(Checked { id: name.to_owned(), facts: None, cases });
            }
        }
        supervisor.dismiss();
    }
    Ok(ids)
}

fn check_device(id: String, names: Vec<String>, supervisor: &mut Supervisor, bar: &ProgressBar) -> Result<Checked> {
    bar.set_message(id.clone());
    let mut checked = Checked { id: id.clone(), facts: None, cases: Vec::new() };
    match supervisor.ask::<Option<Facts>>(&Request::Describe { device: id.clone() })? {
        Ok(facts) => checked.facts = facts,
        Err(lost) => checked.cases.push(CaseResult::new("describe_the_device", lost, supervisor.take_output(), None)),
    }
    for name in names {
        bar.set_message(format!("{id} {name}"));
        let start = Instant::now();
        let answer = supervisor.ask(&Request::Run { device: id.clone(), case: name.clone() })?;
        let ending: Ending = answer.unwrap_or_else(|lost| lost);
        let result = CaseResult::new(&name, ending, supervisor.take_output(), Some(start.elapsed()));
        if result.ending.status.is_failure() {
            // Some errors stick to a context, and would fail every later case.
            supervisor.dismiss();
        }
        if result.ending.status == Status::Hung {
            // Many of these make a long run, which the user may not sit out.
            let _ = bar.suspend(|| writeln!(io::stderr(), "{id}: {name} hung, and the check goes on"));
        }
        checked.cases.push(result);
        bar.inc(1);
    }
    // Its context holds memory of the card.
    supervisor.dismiss();
    Ok(checked)
}
