//! The way from a variable to an object, and how a user would write it.

use std::rc::Rc;

use super::objects::{Object, text_of};

/// A longer way, as down a linked list, is named by its start.
const MAX_STEPS: u32 = 12;

pub enum Step<'py> {
    /// Its name, and where it is. One of PyTorch's own has no place, since the user can do nothing about it.
    Variable(Object<'py>, Option<Rc<str>>),
    Attribute(Object<'py>),
    /// A `str` or an `int`.
    Key(Object<'py>),
    /// One of many.
    Item,
    Unnamed,
}

/// Its place in [`Ways`]. The default is the empty one.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Way(u32);

struct Entry<'py> {
    from: Way,
    step: Step<'py>,
    count: u32,
    container: Option<Way>,
}

pub struct Ways<'py>(Vec<Entry<'py>>);

impl<'py> Ways<'py> {
    pub fn new() -> Self {
        Self(vec![Entry { from: Way(0), step: Step::Unnamed, count: 0, container: None }])
    }

    pub fn extend(&mut self, from: Way, step: Step<'py>) -> Way {
        let Entry { count, container, .. } = self.0[from.0 as usize];
        if count == MAX_STEPS || matches!(step, Step::Unnamed) {
            return from;
        }
        let container = if matches!(step, Step::Item) { Some(from) } else { container };
        self.0.push(Entry { from, step, count: count + 1, container });
        Way(self.0.len() as u32 - 1)
    }

    pub fn is_variable(&self, way: Way, name: &str) -> bool {
        matches!(&self.0[way.0 as usize].step, Step::Variable(it, _) if text_of(it).as_deref() == Some(name))
    }

    /// What a buffer at the end of `way` is put down to: the innermost container of many items on it, with a mark for
    /// those, or else all of it.
    pub fn keeper(&self, way: Way) -> (Way, &'static str) {
        self.0[way.0 as usize].container.map_or((way, ""), |container| (container, "[…]"))
    }

    /// With the place of its variable. `joins_layers` puts `*` for a module's index. This uses no `repr`, which would run
    /// the job's handlers of signals.
    pub fn spell(&self, way: Way, joins_layers: bool) -> (String, Option<&str>) {
        let entries =
            std::iter::successors(Some(&self.0[way.0 as usize]), |entry| Some(&self.0[entry.from.0 as usize]));
        let (mut parts, mut place) = (Vec::new(), None);
        let name = |name: &Object<'py>| text_of(name).unwrap_or_default();
        for entry in entries.take_while(|entry| entry.count > 0) {
            parts.push(match &entry.step {
                Step::Variable(variable, at) => {
                    place = at.as_deref();
                    name(variable)
                }
                Step::Attribute(part) if name(part).parse::<u64>().is_ok() => {
                    if joins_layers {
                        ".*".to_owned()
                    } else {
                        format!("[{}]", name(part))
                    }
                }
                Step::Attribute(part) => format!(".{}", name(part)),
                Step::Key(key) if let Some(text) = text_of(key) => format!("['{text}']"),
                Step::Key(key) if let Ok(number) = pyo3::types::PyAnyMethods::extract::<i64>(key) => {
                    format!("[{number}]")
                }
                _ => "[…]".to_owned(),
            });
        }
        let more = (self.0[way.0 as usize].count == MAX_STEPS).then(|| "…".to_owned());
        (parts.into_iter().rev().chain(more).collect(), place)
    }
}
