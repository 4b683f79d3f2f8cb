//! A file's distinct texts, each kept once and known by its index.

use std::ops::Deref;

use foldhash::fast::RandomState;
use highwater_core::trace::MAX_TEXT_BYTES;
use indexmap::IndexSet;

use crate::error::{Error, Result};

#[derive(Clone, Default)]
pub struct Texts {
    all: IndexSet<Box<str>, RandomState>,
    bytes: usize,
}

impl Texts {
    /// With the empty text, at index 0.
    pub fn with_empty() -> Self {
        Self { all: [Box::from("")].into_iter().collect(), bytes: 0 }
    }

    pub fn add(&mut self, text: &str) -> Result<usize> {
        if let Some(index) = self.all.get_index_of(text) {
            return Ok(index);
        }
        self.bytes += text.len();
        if self.bytes > MAX_TEXT_BYTES {
            return Err(Error::too_many(MAX_TEXT_BYTES, "bytes of distinct tags and names"));
        }
        Ok(self.all.insert_full(text.into()).0)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Deref for Texts {
    type Target = IndexSet<Box<str>, RandomState>;

    fn deref(&self) -> &Self::Target {
        &self.all
    }
}
