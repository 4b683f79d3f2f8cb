//! What changed between two runs.

use std::cmp::Reverse;
use std::fmt::{self, Formatter};

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::{Value, json};

use crate::analysis::{DeviceExplanation, Explanation, Holder};
use crate::text::size;

const ROWS: usize = 10;

/// Two explanations side by side. Its message is a report for a person.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison<'a> {
    devices: Vec<Pair<'a>>,
}

#[derive(Clone, Debug, Serialize)]
struct Pair<'a> {
    index: i64,
    before: Option<&'a DeviceExplanation>,
    after: Option<&'a DeviceExplanation>,
    /// The holders of the peak that differ, by the largest difference first.
    changes: Vec<Change<'a>>,
}

#[derive(Clone, Debug, Serialize)]
struct Change<'a> {
    site: &'a str,
    before_bytes: u64,
    after_bytes: u64,
    #[serde(skip)]
    holder: &'a Holder,
}

impl Explanation {
    /// What changed from this run to `after`.
    ///
    /// ```
    /// # let run = |bytes: u32| highwater::explain::Recording::read(
    /// #     format!("Action,Pointer,Size,Location\nallocate,0x1,{bytes},model.py:40\n").as_bytes(),
    /// # ).map(|recording| recording.explain());
    /// let (before, after) = (run(1024)?, run(4096)?);
    /// let comparison = before.compare(&after);
    /// assert!(comparison.to_string().contains("+3.0 KiB  model.py:40"));
    /// assert!(comparison.to_json().contains(r#""after_bytes": 4096"#));
    /// # Ok::<(), highwater::explain::Error>(())
    /// ```
    pub fn compare<'a>(&'a self, after: &'a Self) -> Comparison<'a> {
        let cards = |run: &'a Self| Vec::from_iter(run.devices.iter().filter(|device| device.index >= 0));
        // A job with one card is the same job on another.
        let renamed = match (&cards(self)[..], &cards(after)[..]) {
            ([before], [after]) => Some((before.index, after.index)),
            _ => None,
        };
        let mut pairs = IndexMap::<i64, [Option<&DeviceExplanation>; 2]>::new();
        for (side, run) in [self, after].into_iter().enumerate() {
            for device in &run.devices {
                let index = renamed.filter(|_| device.index >= 0).map_or(device.index, |(_, after)| after);
                pairs.entry(index).or_default()[side] = Some(device);
            }
        }
        let pair =
            |(index, [before, after]): (i64, [_; 2])| Pair { index, before, after, changes: changes([before, after]) };
        Comparison { devices: pairs.into_iter().map(pair).collect() }
    }
}

impl Comparison<'_> {
    /// All of it as indented JSON, with a `version`. [`Explanation::compare`] has an example.
    pub fn to_json(&self) -> String {
        super::versioned(self)
    }

    pub(super) fn page_data(&self) -> Vec<Value> {
        let data = |pair: &Pair<'_>| {
            let indices = [pair.before, pair.after].map(|side| side.map(|device| device.index));
            json!({ "indices": indices, "headline": pair.headline(), "figures": pair.figures(), "changes": pair.holders() })
        };
        self.devices.iter().map(data).collect()
    }
}

/// Sites are matched by their short paths, since the runs may lie in different folders.
fn changes(sides: [Option<&DeviceExplanation>; 2]) -> Vec<Change<'_>> {
    let mut all = IndexMap::<String, Change<'_>>::new();
    for (side, device) in sides.into_iter().enumerate() {
        for holder in device.iter().flat_map(|device| &device.holders) {
            let change = all.entry(holder.label.replace('\\', "/")).or_insert(Change {
                site: &holder.site,
                before_bytes: 0,
                after_bytes: 0,
                holder,
            });
            *(if side == 0 { &mut change.before_bytes } else { &mut change.after_bytes }) += holder.bytes;
        }
    }
    let mut changes = with_moved_lines_joined(all.into_values().collect());
    changes.retain(|change| change.before_bytes != change.after_bytes);
    changes.sort_by_key(|change| Reverse(change.before_bytes.abs_diff(change.after_bytes)));
    changes
}

/// An edit shifts the lines below it. Where a function has lost as many lines as it has gained, they are paired in order.
fn with_moved_lines_joined(changes: Vec<Change<'_>>) -> Vec<Change<'_>> {
    let (mut kept, mut functions) = (Vec::new(), IndexMap::<_, [Vec<_>; 2]>::new());
    for change in changes {
        let Holder { site, function, .. } = change.holder;
        match site.rsplit_once(':').and_then(|(path, line)| Some((path, line.parse::<u32>().ok()?, function.as_ref()?)))
        {
            Some((path, line, function)) if change.before_bytes == 0 || change.after_bytes == 0 => {
                let file = path.rsplit(['/', '\\']).next();
                functions.entry((file, function)).or_default()[usize::from(change.before_bytes == 0)]
                    .push((line, change));
            }
            _ => kept.push(change),
        }
    }
    for mut sides in functions.into_values() {
        sides.iter_mut().for_each(|side| side.sort_by_key(|&(line, _)| line));
        let [lost, gained] = sides.map(|side| side.into_iter().map(|(_, change)| change));
        if lost.len() == gained.len() {
            kept.extend(lost.zip(gained).map(|(old, new)| Change { before_bytes: old.before_bytes, ..new }));
        } else {
            kept.extend(lost.chain(gained));
        }
    }
    kept
}

fn difference(before: u64, after: u64) -> String {
    format!("{}{}", if after < before { "-" } else { "+" }, size(before.abs_diff(after)))
}

impl fmt::Display for Comparison<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let sections = Vec::from_iter(self.devices.iter().map(Pair::to_string));
        f.write_str(&if sections.is_empty() {
            "Neither run shows a use of memory.".to_owned()
        } else {
            sections.join("\n\n")
        })
    }
}

impl DeviceExplanation {
    /// The main figures, each with its name and the word for its absence.
    pub(super) fn figures(&self) -> [(&'static str, Option<u64>, &'static str); 5] {
        [
            ("peak", Some(self.peak_requested_bytes), ""),
            ("peak reserved", self.recorded_peak_reserved_bytes, "unknown"),
            ("smallest limit", self.smallest_limit_bytes, "unknown"),
            ("growth a step", self.steps.map(|_| self.growing.iter().map(|it| it.bytes_per_step).sum()), "unknown"),
            ("failed request", self.failure.as_ref().map(|failure| failure.requested_bytes), "none"),
        ]
    }
}

/// A name, its figure in each run, and the change.
type Row = [String; 4];

impl Pair<'_> {
    fn headline(&self) -> String {
        let [first, second] = [self.before, self.after].map(|side| side.map(|it| it.peak_requested_bytes));
        let title = self.after.or(self.before).map(DeviceExplanation::title).unwrap_or_default();
        match (first, second) {
            (Some(first), Some(second)) if first == second => {
                format!("{title} peaked at {} in both runs.", size(first))
            }
            (Some(first), Some(second)) => {
                let (gap, way) = (size(first.abs_diff(second)), if second < first { "lower" } else { "higher" });
                format!("{title} peaked {gap} {way} in the second run, at {}.", size(second))
            }
            (Some(bytes), None) => format!("{title} is only in the first run, at {}.", size(bytes)),
            (None, bytes) => format!("{title} is only in the second run, at {}.", size(bytes.unwrap_or(0))),
        }
    }

    fn figures(&self) -> Vec<Row> {
        let Some((before, after)) = self.before.zip(self.after) else { return Vec::new() };
        let both = before.figures().into_iter().zip(after.figures());
        let rows = both.filter(|(first, second)| first.1.or(second.1).is_some());
        Vec::from_iter(rows.map(|((name, first, absent), (_, second, _))| {
            let [a, b] = [first, second].map(|bytes| bytes.map_or(absent.to_owned(), size));
            [name.to_owned(), a, b, first.zip(second).map_or(String::new(), |(a, b)| difference(a, b))]
        }))
    }

    fn holders(&self) -> Vec<Row> {
        let (listed, others) = self.changes.split_at(self.changes.len().min(ROWS));
        let rows = listed.iter().map(|change| (change.holder.label.clone(), change.before_bytes, change.after_bytes));
        let sum = |bytes: fn(&Change<'_>) -> u64| others.iter().map(bytes).sum::<u64>();
        let rest = (!others.is_empty())
            .then(|| (format!("{} others", others.len()), sum(|it| it.before_bytes), sum(|it| it.after_bytes)));
        rows.chain(rest).map(|(label, a, b)| [label, size(a), size(b), difference(a, b)]).collect()
    }
}

impl fmt::Display for Pair<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some((_, after)) = self.before.zip(self.after) else { return f.write_str(&self.headline()) };
        write!(f, "{:18}{:>12}{:>12}{:>12}", after.title(), "first", "second", "change")?;
        for [name, first, second, change] in self.figures() {
            f.write_str(format!("\n  {name:16}{first:>12}{second:>12}{change:>12}").trim_end())?;
        }
        if self.changes.is_empty() {
            return write!(f, "\n  The same lines hold the same bytes at the peak.");
        }
        for (row, [label, first, second, change]) in self.holders().into_iter().enumerate() {
            let heading = if row == 0 { "at the peak" } else { "" };
            write!(f, "\n  {heading:16}{first:>12}{second:>12}{change:>12}  {label}")?;
        }
        Ok(())
    }
}
