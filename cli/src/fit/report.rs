//! A run's answer, in words.

use std::fmt::{self, Formatter};
use std::os::unix::process::ExitStatusExt;

use highwater::explain::{Card, Maker, labelled, listed};
use highwater_card::Usage;

use super::Verdict;
use super::confine::Confinement;
use super::ending::End;
use super::job::Job;
use super::notes::{Stop, Use};
use super::trial::Trial;
use crate::text::{escaped, size};

const CARDS_NAMED: usize = 3;
/// Of the lines that only read a float.
const READERS_NAMED: usize = 3;
/// With less to spare than this and half of the estimates, those decide the answer.
const CLOSE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub struct Report<'a> {
    pub job: &'a Job<'a>,
    pub trial: &'a Trial,
    /// What stood for `{}`.
    pub value: Option<u64>,
    /// The same job with PyTorch's expandable segments.
    pub expandable: Option<&'a Trial>,
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let row = |f: &mut Formatter<'_>, heading, text: Option<String>| {
            text.map_or(Ok(()), |text| write!(f, "\n{}", labelled(heading, &text)))
        };
        let (trial, verdict) = (self.trial, self.trial.verdict());
        f.write_str(&self.headline())?;
        row(f, "Why", self.why_unknown().filter(|_| verdict == Verdict::Unknown))?;
        let Some((slot, usage)) = trial.fullest().filter(|_| !trial.tally.has_bare_pytorch) else { return Ok(()) };
        row(f, "Card", Some(self.card(slot, &usage)))?;
        trial.device.iter().try_for_each(|device| device.peak_rows().fmt(f))?;
        if verdict != Verdict::Unknown {
            row(f, "Cache", self.allocators(&usage))?;
            row(f, "Cards", trial.is_whole().then(|| self.cards(&usage)))?;
        }
        row(f, "Seen", self.seen())?;
        self.guesses(f)?;
        row(f, "Estimate", Some(self.estimates(&usage)))?;
        row(f, "Not sent", self.kept_back())
    }
}

impl Report<'_> {
    fn total_bytes(&self) -> u64 {
        self.job.args.card.total_bytes
    }

    fn tensor_bytes(&self) -> Option<u64> {
        self.trial.device.as_ref().map(|device| device.peak_requested_bytes)
    }

    /// Whether the job does not fit, though its tensors would.
    pub fn may_another_allocator_help(&self) -> bool {
        let least =
            self.tensor_bytes().zip(self.trial.fullest()).map(|(bytes, (_, usage))| bytes + usage.outside_bytes());
        self.trial.verdict() == Verdict::TooLarge
            && self.trial.is_whole()
            && self.trial.others_bytes().is_none()
            && least.is_some_and(|it| it <= self.total_bytes())
    }

    fn headline(&self) -> String {
        let (args, total_bytes) = (self.job.args, self.total_bytes());
        let job = self.job.name() + &self.value.map_or(String::new(), |value| format!(" with {value}"));
        let cards = if args.gpus == 1 {
            format!("one {}", args.card.name)
        } else {
            format!("{} × {}", args.gpus, args.card.name)
        };
        let usage = self.trial.fullest().unwrap_or_default().1;
        let (gap, each) =
            (size(usage.peak_bytes.abs_diff(total_bytes)), if args.gpus == 1 { "" } else { " on the fullest" });
        let is_bound = self.trial.notes.guesses.iter().any(|(kind, _)| *kind == Use::Bound);
        match self.trial.verdict() {
            Verdict::TooLarge if is_bound => format!(
                "{job} may not fit {cards}. It needs {gap} more{each} if the sizes that were made up are as large as they can be."
            ),
            Verdict::Fits if usage.was_short => format!("{job} fits {cards}, once PyTorch has given back its cache."),
            Verdict::Fits => format!("{job} fits {cards}, with {gap} to spare{each}."),
            Verdict::TooLarge if self.trial.is_whole() => {
                format!("{job} does not fit {cards}. It needs {gap} more{each}.")
            }
            Verdict::TooLarge => format!("{job} does not fit {cards}. It needs at least {gap} more{each}."),
            Verdict::Unknown => format!("cannot tell whether {job} fits {cards}."),
        }
    }

    /// Why the job was not seen whole.
    fn why_unknown(&self) -> Option<String> {
        let Trial { tally, notes, end, device, .. } = self.trial;
        if let Some(release) = &notes.unfit_pytorch {
            return Some(format!(
                "fit needs PyTorch 2.11 or later, built for CUDA, and this is {}. That build needs no GPU, and is the one on \
                 PyPI: pip install --force-reinstall torch --index-url https://pypi.org/simple",
                escaped(release)
            ));
        }
        if tally.has_bare_pytorch {
            return Some(
                "The job ran PyTorch in a Python that lacks highwater's package, or that ignores PYTHONPATH. Install \
                the package in that environment, and leave out -E and -I."
                    .into(),
            );
        }
        if !tally.lacks.is_empty() {
            return Some(format!(
                "The job called {}, which the virtual card lacks.",
                listed(&Vec::from_iter(tally.lacks.iter().map(|it| escaped(it))))
            ));
        }
        let mut causes = Vec::new();
        if self.trial.has_gone_on {
            causes
                .push("An earlier command was stopped, so what it would write later is missing. Ask about each alone.");
        } else if device.as_ref().is_some_and(|device| device.failure.is_some()) {
            causes.push("It ran out of memory under a limit of its own, such as a memory fraction.");
        } else if !notes.kept_back.is_empty() {
            causes.push("It may have failed because it was not let send.");
        } else if notes.guesses.iter().any(|(kind, _)| *kind != Use::Number) {
            causes.push("A made-up value may be the cause.");
        }
        causes.extend(match self.job.confinement {
            Confinement::Landlock => {
                Some("If it could not write a file, give it a relative path in its working folder.")
            }
            Confinement::Namespaces => {
                Some("If it could not write or rename a file, give it a new folder in its working one.")
            }
            Confinement::None => None,
        });
        Some(match *end {
            End::Exited(status) if !status.success() => {
                let signal = status.signal().map(|signal| format!("was ended by signal {signal}"));
                let how = signal.unwrap_or_else(|| format!("failed with status {}", status.code().unwrap_or(1)));
                format!("The job {how}. {}", causes.join(" "))
            }
            End::TimedOut => format!(
                "The job had neither ended nor settled after {} s. --timeout gives it longer.",
                self.job.args.timeout
            ),
            End::Stopped(Stop::Rising) => {
                "The job's peak was still rising when it was stopped. --steps lets it run longer.".into()
            }
            _ if self.trial.has_lost_part => format!(
                "Part of the job did not come to its end: a thread or a process failed, was killed, or was left running. {}",
                causes.join(" ")
            ),
            _ if notes.may_have_skipped_training() => format!(
                "Its optimizer never took a step, and training needs more. {}",
                match notes.guesses.is_empty() {
                    true => "Did it catch an error, or have too little data for a step?",
                    false => "A made-up value may have decided that, or a caught error, or too little data.",
                }
            ),
            _ if self.trial.is_filling() => {
                "It fitted when it was stopped, but memory piles up with each step. --steps shows whether that ends."
                    .into()
            }
            _ if self.trial.fullest().is_none() => {
                "The job never used a card. Does it move its model to \"cuda\"?".into()
            }
            _ => return None,
        })
    }

    fn card(&self, slot: usize, usage: &Usage) -> String {
        let held_bytes = usage.peak_bytes - usage.outside_bytes();
        let is_shared = usage.context_bytes > self.job.args.card.like.context_bytes();
        let mut parts = match self.tensor_bytes().filter(|&bytes| bytes <= held_bytes) {
            Some(bytes) if is_shared => vec![
                format!("{} of tensors", size(bytes)),
                format!("{} of cache or other processes' memory", size(held_bytes - bytes)),
            ],
            Some(bytes) => {
                vec![format!("{} of tensors", size(bytes)), format!("{} of PyTorch's cache", size(held_bytes - bytes))]
            }
            None => vec![format!("{} of allocations", size(held_bytes))],
        };
        parts.push(format!("about {} for the context{}", size(usage.context_bytes), if is_shared { "s" } else { "" }));
        parts.extend((usage.nccl_bytes > 0).then(|| format!("about {} for NCCL", size(usage.nccl_bytes))));
        let (which, used) =
            (if self.job.args.gpus == 1 { "It".into() } else { format!("Card {slot}") }, self.trial.tally.cards.len());
        let unused = if used < self.job.args.gpus as usize {
            format!(" The job used {used} of the cards.")
        } else {
            String::new()
        };
        let takes = if self.trial.is_whole() { "takes" } else { "had taken" };
        format!(
            "{which} has {}, and the job {takes} {}: {}.{unused}",
            size(self.total_bytes()),
            size(usage.peak_bytes),
            listed(&parts)
        )
    }

    /// Whether the allocator makes the difference.
    fn allocators(&self, usage: &Usage) -> Option<String> {
        let room_bytes = self.total_bytes().saturating_sub(usage.outside_bytes());
        let (tensor_bytes, device) = (self.tensor_bytes()?, self.trial.device.as_ref()?);
        if let Some(bytes) = self.trial.others_bytes().filter(|_| tensor_bytes <= room_bytes) {
            return Some(format!(
                "Several processes shared the card. The tensors above are the largest one's, and the others held {} more.",
                size(bytes)
            ));
        }
        if tensor_bytes > room_bytes {
            return Some(format!(
                "No allocator would help, since the tensors alone are {} too large.",
                size(tensor_bytes - room_bytes)
            ));
        }
        let left = size(room_bytes - tensor_bytes);
        if self.trial.verdict() == Verdict::Fits {
            return Some(format!(
                "PyTorch's own allocator will do. It gives its cache back when it must, and the tensors leave {left}."
            ));
        }
        let expandable = self.expandable.map(|trial| match (trial.verdict(), trial.fullest()) {
            (Verdict::Fits, _) => {
                format!(" It fits with {}=expandable_segments:True.", super::trial::allocator_settings().0)
            }
            (Verdict::TooLarge, Some((_, usage))) => {
                format!(" With expandable segments it needs {} more.", size(usage.peak_bytes - self.total_bytes()))
            }
            _ => " With expandable segments the job did not run to an answer.".into(),
        });
        let pool = device.smallest_limit_bytes.map(|limit| match limit.checked_sub(room_bytes) {
            Some(missing @ 1..) => format!(" Under highwater run it would need {} more.", size(missing)),
            _ => {
                format!(" A replay shows that it fits under highwater run, with {} to spare.", size(room_bytes - limit))
            }
        });
        let (expandable, pool) = (expandable.unwrap_or_default(), pool.unwrap_or_default());
        Some(format!(
            "The tensors would leave {left}, but PyTorch's allocator loses more than that between them.{expandable}{pool}"
        ))
    }

    fn cards(&self, usage: &Usage) -> String {
        let (held_bytes, like) = (usage.peak_bytes - usage.context_bytes, self.job.args.card.like);
        let contexts = usage.context_bytes / like.context_bytes();
        let holds = |card: &Card, bytes: u64| card.total_bytes >= bytes + contexts * card.context_bytes();
        let nvidias = Card::ALL.iter().filter(|card| card.maker == Maker::Nvidia);
        let names = |cards: Vec<&Card>| Vec::from_iter(cards.iter().take(CARDS_NAMED).map(|card| card.id.to_owned()));
        let roomy = Vec::from_iter(nvidias.clone().filter(|card| holds(card, held_bytes)));
        let least_bytes = self
            .tensor_bytes()
            .map_or(held_bytes, |bytes| bytes + usage.nccl_bytes + self.trial.others_bytes().unwrap_or(0));
        let is_open = |card: &&Card| {
            card.total_bytes > self.total_bytes()
                || self.trial.verdict() == Verdict::Fits && card.total_bytes < self.total_bytes()
        };
        let tight = names(
            nvidias
                .clone()
                .filter(is_open)
                .filter(|card| holds(card, least_bytes) && !holds(card, held_bytes))
                .collect(),
        );
        let maybe = if tight.is_empty() {
            String::new()
        } else {
            format!(" With less cache, {} may do too: ask with --card.", listed(&tight))
        };
        match roomy.len() {
            0 => format!("None that highwater knows has room for that.{maybe}"),
            count if count == nvidias.count() => "Every one that highwater knows has room for that.".into(),
            1..=CARDS_NAMED => format!("There is room for that on {}.{maybe}", listed(&names(roomy))),
            _ => format!("There is room for that on {} and larger ones.{maybe}", names(roomy).join(", ")),
        }
    }

    fn seen(&self) -> Option<String> {
        let Trial { notes, end, .. } = self.trial;
        let steps = format!("{} step{}", notes.steps, if notes.steps == 1 { "" } else { "s" });
        let mut text = match *end {
            _ if self.trial.has_lost_part && self.trial.verdict() == Verdict::Unknown => return None,
            _ if self.trial.has_lost_part => return Some(self.why_unknown()?.trim_end().to_owned()),
            End::Exited(status) if status.success() && notes.steps == 0 => "The job ran to its end.".into(),
            End::Exited(status) if status.success() => format!("The job ran to its end, in {steps}."),
            End::Stopped(Stop::Settled) if notes.steps == 0 => {
                "The job took no optimizer's step, and was stopped once its peak had long stood still.".into()
            }
            End::Stopped(Stop::Settled) => format!("The job was stopped after {steps}, since its peak had settled."),
            End::Stopped(Stop::Asked) => format!("The job was stopped after {steps}, as asked."),
            _ if self.trial.verdict() == Verdict::TooLarge => self.why_unknown()?.trim_end().to_owned(),
            _ => return (notes.steps > 0).then(|| format!("The job had taken {steps}.")),
        };
        if matches!(end, End::Stopped(_)) {
            text += match notes.steps {
                1.. if notes.has_evaluated => {
                    " It had evaluated the model. A later stage may need more, and --steps runs further."
                }
                1.. => {
                    " It had not evaluated the model yet. That or a later stage may need more, and --steps runs further."
                }
                0 => " Whatever comes later was not seen.",
            };
        }
        if self.trial.has_gone_on {
            text += " Its shell went on to the commands after each one that was stopped.";
        }
        if notes.untrained_bytes > 0 {
            let bytes = size(notes.untrained_bytes);
            text +=
                &format!(" Of its optimizers' weights, {bytes} had not been trained yet. Training those needs more.");
        }
        if notes.has_idle_optimizer && !notes.may_have_skipped_training() {
            text += " Its optimizer took no step, so this is no answer for training.";
        }
        if notes.is_varied {
            text += " The steps differ in size. If batches vary in length, a longer one than these would need more.";
        }
        Some(text)
    }

    /// A row, and a line for each place.
    fn guesses(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut places = Vec::<&(Use, String)>::new();
        for guess in &self.trial.notes.guesses {
            places.extend(places.iter().all(|earlier| earlier.1 != guess.1).then_some(guess));
        }
        let others = places.len().saturating_sub(places.partition_point(|it| it.0 < Use::Number) + READERS_NAMED);
        let text = match (places.is_empty(), self.trial.tally.has_read_back) {
            (false, _) => "These lines used values that were never computed, and may go otherwise on a card:",
            (true, true) => "Nothing was computed, so the program did not read back what it would on a card.",
            (true, false) => return Ok(()),
        };
        write!(f, "\n{}", labelled("Made up", text))?;
        for (kind, place) in &places[..places.len() - others] {
            let what = match kind {
                Use::Bound => "takes the most",
                Use::Size => "decides a size",
                Use::Branch => "decides a branch",
                Use::Count => "reads an integer",
                Use::Number => "reads a float",
            };
            write!(f, "\n{:11}{what:18}{place}", "")?;
        }
        if others > 0 { write!(f, "\n{:11}{:18}and {others} more", "", "") } else { Ok(()) }
    }

    fn estimates(&self, usage: &Usage) -> String {
        let mut parts = vec!["The context".to_owned()];
        parts.extend((usage.nccl_bytes > 0).then(|| "NCCL's buffers".to_owned()));
        parts.extend(
            (usage.cudnn_bytes > 0).then(|| format!("cuDNN's workspaces, of up to {},", size(usage.cudnn_bytes))),
        );
        let doubt_bytes = CLOSE_BYTES + (usage.context_bytes / 2 + usage.nccl_bytes + usage.cudnn_bytes) / 2;
        let needed_bytes = match self.tensor_bytes() {
            Some(bytes) if self.trial.verdict() == Verdict::Fits => bytes + usage.outside_bytes(),
            _ => usage.peak_bytes,
        };
        let is_close = (self.value.is_some() || needed_bytes.abs_diff(self.total_bytes()) < doubt_bytes)
            && self.trial.verdict() != Verdict::Unknown;
        let close = if is_close { " The answer is so close that a real card may give the other." } else { "" };
        let verb = if parts.len() == 1 { "is an estimate" } else { "are estimates" };
        format!("{} {verb}. A desktop or another program on the card takes more.{close}", listed(&parts))
    }

    fn kept_back(&self) -> Option<String> {
        let hosts = Vec::from_iter(self.trial.notes.kept_back.iter().cloned());
        (!hosts.is_empty())
            .then(|| format!("The job tried to send something to {}, and got an error instead.", listed(&hosts)))
    }
}
