//! Chrome's trace format, one event at a time.
//!
//! Only the outermost object and the list of events are walked here. Each value in them is parsed by `serde_json`
//! from a slice, which is several times faster than from a reader, and borrows the names.

use std::borrow::Cow;
use std::fmt;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use serde::de::{self, IgnoredAny, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::mend::{mended, with_backslashes};
use crate::error::{Error, Result};
use crate::read::Window;

const MAX_VALUE_BYTES: usize = 64 << 20;
const MAX_MENDED_BYTES: usize = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Event<'a> {
    #[serde(borrow)]
    pub ph: Scalar<'a>,
    #[serde(borrow)]
    pub cat: Scalar<'a>,
    #[serde(borrow)]
    pub name: Scalar<'a>,
    #[serde(borrow)]
    pub pid: Scalar<'a>,
    #[serde(borrow)]
    pub tid: Scalar<'a>,
    #[serde(borrow)]
    pub ts: Scalar<'a>,
    #[serde(borrow)]
    pub dur: Scalar<'a>,
    #[serde(borrow)]
    pub args: Option<Args<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Args<'a> {
    #[serde(borrow, rename = "Addr")]
    pub address: Scalar<'a>,
    #[serde(borrow, rename = "Bytes")]
    pub bytes: Scalar<'a>,
    #[serde(borrow, rename = "Device Type")]
    pub device_type: Scalar<'a>,
    #[serde(borrow, rename = "Device Id")]
    pub device_id: Scalar<'a>,
    #[serde(borrow, rename = "Total Allocated")]
    pub allocated: Scalar<'a>,
    #[serde(borrow, rename = "Total Reserved")]
    pub reserved: Scalar<'a>,
    #[serde(borrow, rename = "Call stack")]
    pub call_stack: Scalar<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Properties {
    pub id: i64,
    pub name: Option<String>,
    #[serde(rename = "totalGlobalMem")]
    pub total_bytes: Option<u64>,
}

/// What the file has beside its events.
#[derive(Default)]
pub struct Header {
    pub cards: Vec<Properties>,
    pub profiles_memory: bool,
}

/// Versions differ in which fields they quote, so one thread is both `5555` and `"5555"`.
#[derive(Default)]
pub enum Scalar<'a> {
    #[default]
    Missing,
    Int(i64),
    Float(f64),
    Text(Cow<'a, str>),
}

impl Scalar<'_> {
    pub fn text(&self) -> &str {
        if let Self::Text(text) = self { text } else { "" }
    }

    pub fn int(&self) -> Option<i64> {
        match self {
            Self::Int(int) => Some(*int),
            Self::Float(float) => Some(*float as i64),
            _ => self.text().parse().ok(),
        }
    }

    /// Times are written in microseconds.
    pub fn nanoseconds(&self) -> Option<i64> {
        let split =
            |float: f64| (float as i64).saturating_mul(1000).saturating_add((float.fract() * 1e3).round() as i64);
        match self {
            Self::Int(int) => Some(int.saturating_mul(1000)),
            Self::Float(float) => Some(split(*float)),
            _ => self.text().parse().ok().map(split),
        }
    }

    pub fn identity(&self) -> u64 {
        self.int().map_or_else(|| FixedState::default().hash_one(self.text()), |int| int as u64)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Scalar<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_any(ScalarVisitor)
    }
}

struct ScalarVisitor;

impl<'de> Visitor<'de> for ScalarVisitor {
    type Value = Scalar<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number or a string")
    }

    fn visit_i64<E: de::Error>(self, int: i64) -> std::result::Result<Self::Value, E> {
        Ok(Scalar::Int(int))
    }

    fn visit_u64<E: de::Error>(self, int: u64) -> std::result::Result<Self::Value, E> {
        Ok(Scalar::Int(int as i64))
    }

    fn visit_f64<E: de::Error>(self, float: f64) -> std::result::Result<Self::Value, E> {
        Ok(Scalar::Float(float))
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> std::result::Result<Self::Value, E> {
        Ok(Scalar::Text(text.into()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> std::result::Result<Self::Value, E> {
        Ok(Scalar::Text(with_backslashes(text).into()))
    }

    fn visit_unit<E: de::Error>(self) -> std::result::Result<Self::Value, E> {
        Ok(Scalar::Missing)
    }
}

/// Parses the next value as `$kind`, and gives it to `$take`. A function could not name a type that borrows.
macro_rules! parse {
    ($window:expr, $kind:ty, $take:expr) => {{
        let mut mended: Option<(Vec<u8>, usize)> = None;
        loop {
            let text = mended.as_ref().map_or($window.rest(), |(json, _)| json);
            let mut values = serde_json::Deserializer::from_slice(text).into_iter::<$kind>();
            let (value, used) = (values.next(), values.byte_offset());
            match (value, &mended) {
                // A number at the window's edge may go on.
                (Some(Ok(value)), _) if used < text.len() || mended.is_some() => {
                    let taken = $take(value);
                    $window.used += mended.map_or(used, |(_, used)| used);
                    break taken;
                }
                (Some(Err(error)), Some(_)) => return Err(damaged($window, &error.to_string())),
                (Some(Err(error)), None) if !error.is_eof() => mended = Some(mend($window, &error.to_string())?),
                _ => refill($window)?,
            }
        }
    }};
}

/// Gives each event to `take`.
pub fn read(window: &mut Window<'_>, mut take: impl FnMut(Event<'_>) -> Result<()>) -> Result<Header> {
    let (mut header, mut has_events) = (Header::default(), false);
    if !skip(window, b'{')? {
        return events(window, &mut take).map(|()| header);
    }
    while !skip(window, b'}')? {
        let key = parse!(window, String, |key| key);
        if !skip(window, b':')? {
            return Err(damaged(window, "a colon is missing"));
        }
        match key.as_str() {
            "traceEvents" => has_events = events(window, &mut take).map(|()| true)?,
            "deviceProperties" => header.cards = parse!(window, Option<Vec<Properties>>, Option::unwrap_or_default),
            "profile_memory" => header.profiles_memory = parse!(window, Value, |on: Value| on == 1 || on == true),
            _ => parse!(window, IgnoredAny, |_| ()),
        }
        skip(window, b',')?;
    }
    if has_events { Ok(header) } else { Err(Error::NotARecording("JSON with no traceEvents".to_owned())) }
}

fn events(window: &mut Window<'_>, take: &mut impl FnMut(Event<'_>) -> Result<()>) -> Result<()> {
    if !skip(window, b'[')? {
        return Err(damaged(window, "the events are no list"));
    }
    while !skip(window, b']')? {
        parse!(window, Event<'_>, take)?;
        skip(window, b',')?;
    }
    Ok(())
}

/// The next value, which is no JSON because of `why`, as [`mended`] gives it.
#[cold]
fn mend(window: &mut Window<'_>, why: &str) -> Result<(Vec<u8>, usize)> {
    loop {
        if let Some(mended) = mended(window.rest()) {
            return Ok(mended);
        }
        if window.rest().len() >= MAX_MENDED_BYTES || !window.extend()? {
            return Err(damaged(window, why));
        }
    }
}

/// Passes over white space, and then over `byte` if it comes next.
fn skip(window: &mut Window<'_>, byte: u8) -> Result<bool> {
    loop {
        window.used = window.bytes.len() - window.rest().trim_ascii_start().len();
        if let Some(&next) = window.rest().first() {
            window.used += usize::from(next == byte);
            return Ok(next == byte);
        }
        refill(window)?;
    }
}

fn refill(window: &mut Window<'_>) -> Result<()> {
    if window.rest().len() >= MAX_VALUE_BYTES {
        return Err(Error::too_many(MAX_VALUE_BYTES, "bytes in one event"));
    }
    if window.extend()? {
        return Ok(());
    }
    // The part that is there would mislead, since it lacks events from all over the run.
    Err(Error::Damaged(
        "the JSON is cut short: export the trace again, since its events are not in time order".to_owned(),
    ))
}

fn damaged(window: &Window<'_>, why: &str) -> Error {
    let why = crate::text::shown(why.rsplit_once(" at line ").map_or(why, |(why, _)| why));
    Error::Damaged(format!(
        "the JSON is no profiler trace, or is damaged, in the value at byte {}: {why}",
        window.offset()
    ))
}
