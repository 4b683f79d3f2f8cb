//! A pickle's values, kept flat: four bytes each, with no pointers to follow or free.
//!
//! A snapshot is mostly the same few stacks over and over. Lists with the same items share them here, so a
//! snapshot takes a fraction of its file's size.

use std::hash::BuildHasher;

use foldhash::HashMap;

use crate::error::{Error, Result};
use crate::recording::Texts;

/// A snapshot nests nine deep at most.
pub const MAX_DEPTH: u8 = 32;

/// Three bits of kind, under a small number or a place in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(u32);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// `None`, or what a snapshot has no use for, such as a float.
    Other,
    SmallInt,
    Int,
    Text,
    /// Or a tuple or a set.
    List,
    Dict,
}

impl Value {
    pub const OTHER: Self = Self(Kind::Other as u32);

    #[inline]
    fn new(kind: Kind, place: usize) -> Self {
        Self((place as u32) << 3 | kind as u32)
    }

    #[inline]
    pub fn is(self, kind: Kind) -> bool {
        self.0 & 7 == kind as u32
    }

    #[inline]
    fn place(self) -> usize {
        self.0 as usize >> 3
    }

    #[inline]
    fn is_container(self) -> bool {
        self.is(Kind::List) || self.is(Kind::Dict)
    }
}

/// Where a container's items are. Two with the same place have the same items.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Place {
    start: u32,
    /// `GROWN` for one that was added to more than once, whose `start` is a place in `grown`.
    len: u32,
}

const GROWN: u32 = u32::MAX;

#[derive(Default)]
pub struct Store {
    ints: Vec<i64>,
    texts: Texts,
    places: Vec<Place>,
    depths: Vec<u8>,
    /// A dict's are its keys and values in turn.
    items: Vec<Value>,
    grown: Vec<Vec<Value>>,
    grown_items: usize,
    /// The place and depth of lists, by the hash of their items.
    lists: HashMap<u64, (Place, u8)>,
    /// How many items the file has put into containers.
    pub items_read: u64,
}

impl Store {
    /// About how much memory it takes. Its owner keeps this under 4 GiB, so that every place fits in a value.
    pub fn bytes(&self) -> u64 {
        let tables = 64 * (self.texts.len() + self.grown.len()) + 48 * self.lists.len() + self.texts.bytes();
        (9 * (self.ints.len() + self.places.len()) + 4 * (self.items.len() + self.grown_items) + tables) as u64
    }

    #[inline]
    pub fn add_int(&mut self, int: i64) -> Value {
        if (0..1 << 29).contains(&int) {
            return Value::new(Kind::SmallInt, int as usize);
        }
        self.ints.push(int);
        Value::new(Kind::Int, self.ints.len() - 1)
    }

    pub fn add_text(&mut self, bytes: &[u8]) -> Result<Value> {
        // Python pickles a path that is not UTF-8 with surrogates.
        Ok(Value::new(Kind::Text, self.texts.add(&String::from_utf8_lossy(bytes))?))
    }

    #[inline]
    pub fn add_container(&mut self, kind: Kind) -> Value {
        self.places.push(Place::default());
        self.depths.push(1);
        Value::new(kind, self.places.len() - 1)
    }

    /// `container` is a list or a dict.
    pub fn extend(&mut self, container: Value, items: &[Value]) -> Result<()> {
        self.items_read += items.len() as u64;
        let place = self.places[container.place()];
        let (place, depth) = match place.len {
            0 if container.is(Kind::List) => self.share(items),
            0 => self.append(items),
            _ => self.grow(place, items),
        };
        if depth > MAX_DEPTH {
            return Err(too_deep());
        }
        self.places[container.place()] = place;
        self.depths[container.place()] = depth.max(self.depths[container.place()]);
        Ok(())
    }

    fn depth_around(&self, items: &[Value]) -> u8 {
        items.iter().filter(|item| item.is_container()).map(|item| self.depths[item.place()]).max().unwrap_or(0) + 1
    }

    fn append(&mut self, items: &[Value]) -> (Place, u8) {
        let place = Place { start: self.items.len() as u32, len: items.len() as u32 };
        self.items.extend_from_slice(items);
        (place, self.depth_around(items))
    }

    fn share(&mut self, items: &[Value]) -> (Place, u8) {
        let hash = self.texts.hasher().hash_one(items);
        if let Some(&known) = self.lists.get(&hash).filter(|(place, _)| self.at(*place) == items) {
            return known;
        }
        let new = self.append(items);
        self.lists.insert(hash, new);
        new
    }

    fn grow(&mut self, mut place: Place, items: &[Value]) -> (Place, u8) {
        if place.len != GROWN {
            self.grown_items += place.len as usize;
            self.grown.push(self.at(place).to_vec());
            place = Place { start: self.grown.len() as u32 - 1, len: GROWN };
        }
        self.grown_items += items.len();
        self.grown[place.start as usize].extend_from_slice(items);
        (place, self.depth_around(items))
    }

    pub fn find(&self, text: &str) -> Option<Value> {
        self.texts.get_index_of(text).map(|index| Value::new(Kind::Text, index))
    }

    pub fn has_text(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        self.texts.iter().any(|text| is_wanted(text))
    }

    pub fn int(&self, value: Value) -> Option<i64> {
        if value.is(Kind::SmallInt) {
            return Some(value.place() as i64);
        }
        value.is(Kind::Int).then(|| self.ints[value.place()])
    }

    pub fn text(&self, value: Value) -> Option<&str> {
        value.is(Kind::Text).then(|| &*self.texts[value.place()])
    }

    /// `None` unless `value` is a container of that kind.
    pub fn place(&self, value: Value, kind: Kind) -> Option<Place> {
        value.is(kind).then(|| self.places[value.place()])
    }

    pub fn at(&self, Place { start, len }: Place) -> &[Value] {
        if len == GROWN { &self.grown[start as usize] } else { &self.items[start as usize..][..len as usize] }
    }
}

pub fn too_deep() -> Error {
    Error::TooLarge(format!("the pickle is nested too deeply: a snapshot has fewer than {MAX_DEPTH} levels"))
}
