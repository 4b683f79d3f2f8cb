//! The verdict on a device, in sentences. The report and the page show these same ones.

use serde::Serialize;

use super::program;
use crate::analysis::{Cause, DeviceExplanation, Doubt, Failure, Growth, GrowthKind, Keeper, Rounds, Share, Trend};
use crate::cards::Card;
use crate::recording::{Format, Keeping, Kind, Lack, UNKNOWN};
use crate::text::{counted, duration, listed, roughly, shown, size, size_rounded_up};

const SITES_NAMED: usize = 3;
const CARDS_NAMED: usize = 3;
const KEEPERS_NAMED: usize = 4;
const MODULES_NAMED: usize = 4;

#[derive(Serialize)]
pub struct Finding {
    /// It is empty for one that goes on under the heading before.
    pub heading: &'static str,
    pub text: String,
}

impl DeviceExplanation {
    pub(crate) fn title(&self) -> String {
        if let Some(name) = self.name.as_deref().filter(|_| self.course.is_some()) {
            return shown(name);
        }
        let name = self.name.as_deref().map_or(String::new(), |name| format!(" ({})", shown(name)));
        if self.kind == Kind::Cpu { "The CPU".to_owned() } else { format!("Device {}{name}", self.index) }
    }

    pub(crate) fn fatal_failure(&self) -> Option<&Failure> {
        self.failure.as_ref().filter(|failure| failure.is_final)
    }

    pub(crate) fn headline(&self) -> String {
        if let Some(headline) = self.logged_headline().filter(|_| self.is_logged) {
            return headline;
        }
        let (title, peak) = (self.title(), size(self.peak_requested_bytes));
        let lacks_a_peak = self
            .lacks
            .iter()
            .any(|lack| matches!(lack, Lack::OldestEvents | Lack::EarlierBuffers | Lack::SmallBuffers));
        let blocks = self.blocks_bytes().map(|bytes| format!(" in use and {} reserved", size(bytes)));
        let more = if lacks_a_peak { " or more" } else { "" }.to_owned() + &blocks.unwrap_or_default();
        match &self.failure {
            Some(failure) if failure.is_final && self.events == 0 => {
                format!("{title} ran out of memory, with {peak} in use.")
            }
            Some(failure) if failure.is_final => format!("{title} ran out of memory, and peaked at {peak}{more}."),
            Some(_) => format!("{title} peaked at {peak}{more}. It refused a request, and the program went on."),
            None if self.events == 0 => format!("{title} held {peak} at the one moment that the file shows."),
            None => format!("{title} peaked at {peak}{more}, in {}.", counted(self.events, "event")),
        }
    }

    /// What comes before the holders: the request that failed, and why.
    pub(crate) fn causes(&self) -> Vec<Finding> {
        let Some(failure) = &self.failure else { return Vec::new() };
        let piled = match failure.piled_bytes {
            0 => String::new(),
            bytes if self.course.is_some() => format!(" About {} had piled up over time.", size(bytes)),
            bytes => format!(" Of the live buffers, {} had piled up from step to step.", size(bytes)),
        };
        let why = self
            .logged_why(failure)
            .filter(|_| self.is_logged)
            .unwrap_or_else(|| if self.course.is_some() { program::why(failure) } else { why(failure) });
        let keepers =
            failure.keepers.iter().filter(|keeper| keeper.bytes >= failure.live_bytes / 20).take(KEEPERS_NAMED);
        let keepers = Vec::from_iter(keepers.map(kept));
        let keepers = (!keepers.is_empty()).then(|| ("Kept by", format!("{}.", keepers.join("; "))));
        let all = [("Request", request(failure)), ("Why", why + &piled)].into_iter().chain(keepers);
        all.map(|(heading, text)| Finding { heading, text }).collect()
    }

    /// What the peak is made of, where the job was recorded with that. The page has it beside the verdict.
    pub(crate) fn makeup(&self) -> Vec<Finding> {
        let rows = [("Kind", &self.by_kind, usize::MAX), ("Module", &self.by_module, MODULES_NAMED)];
        let is_large = |share: &Share| share.bytes >= self.peak_requested_bytes / 200;
        let finding = |(heading, shares, most): (_, &Vec<Share>, _)| {
            let large = shares.iter().filter(|share| is_large(share)).take(most);
            let large = Vec::from_iter(large.map(|share| format!("{} {}", shown(&share.name), size(share.bytes))));
            shares
                .iter()
                .any(|share| share.name != "other" && is_large(share))
                .then(|| Finding { heading, text: large.join(", ") })
        };
        rows.into_iter().filter_map(finding).chain(self.unused()).collect()
    }

    pub(crate) fn leak_warning(&self, advice: &str) -> String {
        format!("{} may be leaking. {} {advice}", self.title(), self.trend().text)
    }

    /// What comes after them: the trend, what would fit, and what to change.
    pub(crate) fn conclusions(&self, format: Format) -> Vec<Finding> {
        let headings = ["Change"].into_iter().chain(std::iter::repeat(""));
        let advice = self.advice.iter().zip(headings).map(|(text, heading)| Finding { heading, text: text.clone() });
        let fit = match self.course {
            Some(_) => self.programs_need(&self.cards_with_room()),
            None => (!(self.is_logged && self.lacks_live_bytes())).then(|| self.fit(format)),
        };
        let fit = fit.map(|text| Finding { heading: if self.is_lower_bound { "Needs" } else { "Fits" }, text });
        // Most programs have no steps, and what they never freed says more than a doubt.
        let is_told =
            self.events > 0 && (self.course.is_none() || self.trend != Trend::Unknown || !self.suspects.is_empty());
        is_told.then(|| self.trend()).into_iter().chain(self.unfreed()).chain(fit).chain(advice).collect()
    }

    /// Whether what grew was collected by a loop, and freed after it. What steps pile up is freed too, as the job returns.
    pub(crate) fn is_growth_over(&self) -> bool {
        matches!(self.rounds, Rounds::Loop(..)) && self.growing.first().is_some_and(|growth| growth.is_let_go)
    }

    fn trend(&self) -> Finding {
        let (over, unit) = match &self.rounds {
            Rounds::Steps(count) if self.course.is_some() => (counted(*count, "frame"), "frame"),
            Rounds::Steps(count) => (counted(*count, "step"), "step"),
            Rounds::Loop(count, _) if self.trend == Trend::Growing => (format!("{count} rounds of a loop"), "round"),
            Rounds::Loop(count, line) => (format!("{count} rounds of the loop around {line}"), "round"),
        };
        let gains = |growing: &[Growth]| {
            let (named, more) = growing.split_at(growing.len().min(SITES_NAMED));
            let first = |first: &Growth| {
                let how = if first.kind == GrowthKind::Larger { " in ever larger buffers" } else { "" };
                format!("{} gains {} a {unit}{how}", first.label, size(first.bytes_per_step))
            };
            let others = named.iter().skip(1).map(|other| format!("{} {}", other.label, size(other.bytes_per_step)));
            let more_bytes = size(more.iter().map(|other| other.bytes_per_step).sum());
            let more = (!more.is_empty()).then(|| format!("{} {more_bytes}", counted(more.len(), "other")));
            listed(&Vec::from_iter(named.first().map(first).into_iter().chain(others).chain(more)))
        };
        let (heading, text) = match (self.trend, &self.rounds, self.suspects.first()) {
            (Trend::Growing, ..) => {
                let full = self.full_in.map_or(String::new(), |(steps, seconds, what)| {
                    let time = seconds.map_or(String::new(), |seconds| format!(", or {}", duration(seconds)));
                    let verb = if what == "limit" { "reached" } else { "full" };
                    let keeper = self.growing.first().and_then(|growth| growth.keeper.as_ref());
                    let is_bounded = keeper.is_some_and(|keeper| keeper.keeping == Keeping::Deque);
                    let unless = if is_bounded { ", unless their deque is full first" } else { "" };
                    format!(" At that rate the {what} is {verb} in about {}{time}{unless}.", roughly(steps, unit))
                });
                // A leak may begin late in a job.
                let gaining = self.growing.first().and_then(|it| it.bytes.checked_div(it.bytes_per_step));
                let is_late = |&gaining: &u64| self.steps.is_some_and(|steps| steps > 20 && gaining < steps as u64 / 2);
                let last =
                    gaining.filter(is_late).map_or(String::new(), |gaining| format!("about the last {gaining} of "));
                let end = if self.is_growth_over() { " It was let go after the loop." } else { "" };
                ("Growing", format!("Over {last}{over}, {}.{end}{full}", gains(&self.growing)))
            }
            _ if let Some(Doubt::Graph(keeper)) = &self.doubt => {
                let graph =
                    "keeps an autograd graph that each step adds to, and its nodes take RAM. Keep .item() or .detach()";
                ("Leaks", format!("No tensors pile up here over {over}, but {} {graph}.", shown(keeper)))
            }
            _ if let Some(Doubt::Resident(bytes)) = self.doubt => {
                let outside = "outside the recorded buffers, as a data loader's worker or another library's malloc can";
                ("Leaks", format!("None shows here over {over}, but the job gained {} of RAM {outside}.", size(bytes)))
            }
            _ if self.doubt == Some(Doubt::OnlyLatest) => {
                ("Leaks", format!("None shows over the last {over}, and the earlier ones are not kept."))
            }
            (Trend::Steady, ..) if let Some(Growth { label, most_bytes: bytes, .. }) = self.bounded.first() => {
                let pile = format!("{label} piles up as much as {}, and then stops or lets it go", size(*bytes));
                ("Steady", format!("Nothing keeps growing over {over}. {pile}."))
            }
            (Trend::Steady, ..) if self.slight.is_empty() => ("Steady", format!("Nothing piles up over {over}.")),
            (Trend::Steady, ..) => ("Steady", format!("Little piles up over {over}: {}.", gains(&self.slight))),
            (_, _, Some(Growth { label, most_bytes, is_let_go, .. })) if self.course.is_some() => {
                let end = if *is_let_go { "but is also let go" } else { "but not steadily" };
                ("Leaks", format!("Cannot tell. Over {over}, {label} rises to {}, {end}.", size(*most_bytes)))
            }
            (_, _, Some(Growth { label, most_bytes, is_let_go: true, .. })) => {
                let pile = format!("{label} piles up as much as {} and lets it go again", size(*most_bytes));
                ("Leaks", format!("None is sure. Over {over}, {pile}, as a list does that each epoch resets."))
            }
            (_, _, Some(Growth { label, bytes, .. })) => (
                "Leaks",
                format!(
                    "Cannot tell. Over {over}, {label} gained up to {}, but the file does not show that it goes on growing. Record more steps.",
                    size(*bytes)
                ),
            ),
            (_, Rounds::Loop(..), _) => {
                ("Leaks", format!("None shows over {over}, but the file does not show whether those are whole steps."))
            }
            (_, Rounds::Steps(0), _) if self.lacks.contains(&Lack::Stacks) => (
                "Leaks",
                "Cannot tell: with no stacks, the file does not show what is a step and what is a layer.".to_owned(),
            ),
            (_, Rounds::Steps(0), _) => ("Leaks", "Cannot tell: the file shows no steps that repeat.".to_owned()),
            (_, Rounds::Steps(1 | 2), _) => ("Leaks", format!("Cannot tell from {over}. Record five or more.")),
            _ => (
                "Leaks",
                format!("None shows over {over}, but they do not explain the peak, which is in no usual step."),
            ),
        };
        Finding { heading, text }
    }

    /// A sentence, after a space, or nothing.
    fn cards_with_room(&self) -> String {
        let cards = Card::ALL.iter().filter(|card| self.cards.contains(&card.id)).map(|card| card.name.to_owned());
        match (Vec::from_iter(cards.take(CARDS_NAMED)), self.kind) {
            (_, Kind::Cpu | Kind::Other) => String::new(),
            // A job that died elsewhere may have been about to need as much here.
            _ if self.is_lower_bound && !self.is_logged && self.lacks.iter().all(|&lack| lack == Lack::Stacks) => {
                String::new()
            }
            _ if !self.is_lower_bound
                && Card::ALL.iter().all(|card| !card.is_for(self.kind) || self.cards.contains(&card.id)) =>
            {
                " With a context, that fits any card of its kind that highwater knows.".to_owned()
            }
            (cards, _) if cards.is_empty() => " No card that highwater knows is large enough.".to_owned(),
            (cards, _) if self.is_lower_bound => format!(" With a context, it may fit {} or larger.", cards.join(", ")),
            (cards, _) => format!(" With a context, that fits {} or larger.", cards.join(", ")),
        }
    }

    fn fit(&self, format: Format) -> String {
        let Some(limit) = self.smallest_limit_bytes else {
            return "No limit was found: the job is beyond any card, or too slow to replay.".to_owned();
        };
        let allocator = if format.is_pytorch() { "PyTorch" } else { "the recording" };
        let recorded = (self.recorded_peak_reserved_bytes)
            .map_or(String::new(), |bytes| format!(", where {allocator} reserved {}", size(bytes)));
        let with = if self.fatal_failure().is_some() { " with that request" } else { "" };
        let cards = self.cards_with_room();
        if self.is_logged {
            return self.logged_need(&cards);
        }
        let why = match self.lacks.iter().find(|&&lack| lack != Lack::Stacks) {
            _ if self.fatal_failure().is_some() => "since the job died early",
            Some(Lack::History) => "from one moment",
            Some(Lack::SmallBuffers) => "since the recording lacks some buffers",
            Some(_) => "since the recording lacks its start",
            None if self.is_lower_bound => "since the job died early",
            None => "",
        };
        let bound = if why.is_empty() { String::new() } else { format!(" It is a lower bound, {why}.") };
        let growth = if self.trend == Trend::Growing && !self.is_lower_bound {
            if self.is_growth_over() { " A longer loop needs more." } else { " A longer run needs more." }
        } else {
            ""
        };
        format!("highwater's pool needs a limit of {}{with}{recorded}.{bound}{cards}{growth}", size_rounded_up(limit))
    }
}

fn kept(Keeper { name, keeping, bytes, .. }: &Keeper) -> String {
    let how = match keeping {
        Keeping::Tensor | Keeping::Deque => "",
        Keeping::View => " through small views",
        Keeping::Exception => " through a stored exception",
        Keeping::Graph => " through its autograd graph",
    };
    format!("{}, {}{how}", shown(name), size(*bytes))
}

fn request(failure: &Failure) -> String {
    let via = failure.via.as_deref().map_or(String::new(), |via| format!(", through {}", shown(via)));
    let site = if failure.site == UNKNOWN { String::new() } else { format!(" at {}{via}", failure.label) };
    let count =
        if failure.count > 1 { format!(" It is the last of {} that failed.", failure.count) } else { String::new() };
    format!("{}{site}.{count}", size(failure.requested_bytes))
}

fn why(failure: &Failure) -> String {
    let (live, reserved) = (size(failure.live_bytes), failure.reserved_bytes.unwrap_or(0));
    let idle_bytes = reserved.saturating_sub(failure.live_bytes);
    let (idle, free) = (size(idle_bytes), failure.device_free_bytes);
    let left = free.map_or(String::new(), |free| format!(", and the device had {} left", size(free)));
    match (failure.cause, free) {
        (Cause::LiveBytes, Some(free)) if failure.requested_bytes <= free.saturating_add(idle_bytes) => format!(
            "Live buffers held {live} of the {} that the program could have, and the rest lay in small pieces.",
            size(reserved.saturating_add(free))
        ),
        (Cause::LiveBytes, Some(free)) => format!(
            "Live buffers held {live} of the {} that the program could have, so {} was missing. Fragmentation was not the cause.",
            size(reserved.saturating_add(free)),
            size(failure.requested_bytes.saturating_sub(free.saturating_add(idle_bytes)))
        ),
        (Cause::LiveBytes, None) => format!("Live buffers held {live}, and there was no room beside them."),
        (Cause::Fragmentation, _) => {
            let largest =
                failure.largest_idle_bytes.map_or(String::new(), |bytes| format!(" of {} at most", size(bytes)));
            format!("Fragmentation: beside {live} of live buffers, {idle} was idle, but in pieces{largest}{left}.")
        }
        (Cause::OtherStreams, _) => {
            format!("Beside {live} of live buffers, {idle} was idle, but kept for other streams{left}.")
        }
        (Cause::PrivatePools, _) => {
            format!(
                "Beside {live} of live buffers, {idle} was idle, but kept for CUDA graphs or other private pools{left}."
            )
        }
        (Cause::OtherProcesses, _) if let Some(others) = failure.others_bytes => {
            format!("Other processes held {} of the card. This one's live buffers held {live}{left}.", size(others))
        }
        (Cause::OtherProcesses, Some(_)) => format!(
            "The allocator held {}{left}. No common card has that size, and the next has {}: other processes most likely \
             held the rest.",
            size(reserved),
            size(failure.total_bytes.unwrap_or(0))
        ),
        (Cause::OtherProcesses, None) => format!(
            "The allocator held only {} of the card's {}, so other processes held the rest, or a memory fraction was set.",
            size(reserved),
            size(failure.total_bytes.unwrap_or(0))
        ),
        (Cause::Limit, _) => {
            let limit =
                failure.limit_bytes.map_or("a limit".to_owned(), |bytes| format!("the limit of {}", size(bytes)));
            let reserved = if idle_bytes > 0 { format!(" of the {} reserved", size(reserved)) } else { String::new() };
            let would_fit = failure.limit_bytes >= Some(failure.live_bytes.saturating_add(failure.requested_bytes));
            let rounding = if would_fit { " The allocator grows by larger pieces than this request." } else { "" };
            format!(
                "Live buffers held {live}{reserved}{left}, so {limit} was in the way, and not the device.{rounding}"
            )
        }
        (Cause::Unknown, _) => format!("Live buffers held {live}. The file does not say what the device had left."),
    }
}
