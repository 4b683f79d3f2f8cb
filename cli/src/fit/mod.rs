//! `highwater fit`: runs a job on a virtual card, and says whether it fits the real one.

#[cfg(target_os = "linux")]
mod answer;
#[cfg(target_os = "linux")]
mod confine;
#[cfg(target_os = "linux")]
mod ending;
#[cfg(target_os = "linux")]
mod job;
#[cfg(target_os = "linux")]
mod largest;
#[cfg(target_os = "linux")]
mod notes;
#[cfg(target_os = "linux")]
mod report;
#[cfg(target_os = "linux")]
mod trial;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use highwater::explain::{Card, Maker};

use crate::text::{parse_size, say, size, with_causes};

/// A card that is given by its size is like this one in all else.
const MODEL: &str = "rtx4090";

#[derive(clap::Args)]
#[command(after_help = "The exit status is 0 if the job fits, 1 if it does not, and 2 if fit cannot tell.")]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub struct Args {
    /// The card, such as rtx4090, a100-80 or h100, or its size, such as 24GiB
    #[arg(long, value_parser = parse_card)]
    card: Target,
    /// How many of them the machine has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=64))]
    gpus: u32,
    /// Find the greatest whole number that fits in place of {} in the script's arguments, and print it
    #[arg(long, conflicts_with = "baseline")]
    largest: bool,
    /// Keep the recording: FILE.html is a page, and FILE.pickle a snapshot for explain and --baseline
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Fail also if the peak has grown since this earlier snapshot, and name the lines
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// How far it may have grown
    #[arg(long, value_name = "PERCENT", default_value = "1%", requires = "baseline", value_parser = parse_percent)]
    max_growth: f64,
    /// Run this many of the optimizer's steps, or to the script's end [default: until the peak has settled]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// Give up on a run after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    timeout: u64,
    /// Let the job write files and use the network, though its results are false
    #[arg(long)]
    unconfined: bool,
    /// Take SCRIPT for the name of a module, as `python -m` does
    #[arg(short = 'm')]
    is_module: bool,
    /// A Python script, a launcher such as torchrun, or a program that uses CUDA's driver, and then its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "SCRIPT")]
    command: Vec<OsString>,
}

/// The card that is asked about.
#[derive(Clone)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
struct Target {
    name: String,
    total_bytes: u64,
    like: Card,
}

/// Its number is the exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
enum Verdict {
    Fits = 0,
    TooLarge = 1,
    Unknown = 2,
}

fn parse_card(text: &str) -> Result<Target, String> {
    let is_nvidia = |card: &Card| card.maker == Maker::Nvidia;
    match (Card::named(text), parse_size(text), Card::named(MODEL)) {
        (Some(card), ..) if is_nvidia(&card) => {
            Ok(Target { name: card.name.into(), total_bytes: card.total_bytes, like: card })
        }
        (Some(_), ..) => Err("the virtual card is CUDA's, so it cannot stand in for this one".into()),
        (_, Ok(total_bytes @ 0x4000_0000..0x100_0000_0000), Some(like)) => {
            Ok(Target { name: format!("{} card", size(total_bytes)), total_bytes, like })
        }
        _ => {
            let ids = Vec::from_iter(Card::ALL.iter().filter(|card| is_nvidia(card)).map(|card| card.id));
            Err(format!("give a size from 1GiB to 1TiB, such as 24GiB, or one of {}", ids.join(", ")))
        }
    }
}

fn parse_percent(text: &str) -> Result<f64, String> {
    let percent = text.strip_suffix('%').and_then(|percent| percent.trim().parse::<f64>().ok());
    percent.filter(|percent| (0.0..f64::INFINITY).contains(percent)).ok_or_else(|| "write it as 2% or 0.5%".into())
}

/// Gives the exit status. `python` is the interpreter, if this process is one.
pub fn run(args: &Args, python: Option<&Path>) -> u8 {
    let outcome: anyhow::Result<Verdict> = cfg_select! {
        target_os = "linux" => answer::give(args, python),
        _ => (_ = (args, python), Err(anyhow::anyhow!("fit works only on Linux"))).1,
    };
    outcome.inspect_err(|error| say(&with_causes(error))).unwrap_or(Verdict::Unknown) as u8
}
