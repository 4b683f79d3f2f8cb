//! One chat's keys and values, in the blocks of a paged cache.

use highwater::{CacheBlock, PagedCache};

use crate::Result;
use crate::model::Model;

/// A block has `block_tokens` rows of the first layer's keys, as many of its values, then the second layer's, and so on.
/// So a kernel finds a tensor at a fixed offset in every block, with the block's size as its stride.
#[derive(Clone, Copy)]
pub struct Layout<'a> {
    pub model: &'a Model<'a>,
    pub block_tokens: u64,
}

impl Layout<'_> {
    pub fn block_bytes(self) -> u64 {
        self.block_tokens * self.model.token_bytes()
    }

    fn offset(self, tensor: u64, token: u64) -> u64 {
        (tensor * self.block_tokens + token % self.block_tokens) * self.model.row_bytes
    }
}

#[derive(Default)]
pub struct Chat {
    id: u64,
    blocks: Vec<CacheBlock>,
    pub tokens: u64,
    /// The first tokens are those of the chat that it was forked from, whose id is 0.
    forked_tokens: u64,
}

impl Chat {
    /// A chat that starts with this one's tokens, and shares their blocks.
    pub fn fork(&self, id: u64) -> Self {
        Self { id, blocks: self.blocks.clone(), tokens: self.tokens, forked_tokens: self.tokens }
    }

    /// The tokens in the blocks that it does not share.
    pub fn own_tokens(&self, layout: Layout<'_>) -> u64 {
        let shared_blocks = self.blocks.iter().take_while(|block| block.is_shared()).count() as u64;
        self.tokens.saturating_sub(shared_blocks * layout.block_tokens)
    }

    /// Adds a token. If the last block is shared, the first write copies it.
    pub fn push(&mut self, cache: &PagedCache, layout: Layout<'_>) -> Result<()> {
        let (token, block) = (self.tokens, (self.tokens / layout.block_tokens) as usize);
        if block == self.blocks.len() {
            self.blocks.push(cache.alloc()?);
        }
        for tensor in 0..layout.model.cached_tensors {
            let row = self.row(layout.model, tensor, token);
            self.blocks[block].write(layout.offset(tensor, token), row)?;
        }
        self.tokens += 1;
        Ok(())
    }

    pub fn verify(&self, layout: Layout<'_>) -> Result<()> {
        let mut bytes = vec![0; layout.block_bytes() as usize];
        for token in 0..self.tokens {
            if token % layout.block_tokens == 0 {
                self.blocks[(token / layout.block_tokens) as usize].read(0, &mut bytes)?;
            }
            let is_right = |tensor| {
                bytes[layout.offset(tensor, token) as usize..].starts_with(self.row(layout.model, tensor, token))
            };
            if !(0..layout.model.cached_tensors).all(is_right) {
                return Err(format!("token {token} of chat {} has changed", self.id).into());
            }
        }
        Ok(())
    }

    /// What a real engine's kernels would write. Each row gets its own stretch of the weights' bytes.
    fn row<'a>(&self, model: &Model<'a>, tensor: u64, token: u64) -> &'a [u8] {
        let writer = if token < self.forked_tokens { 0 } else { self.id };
        let start = (writer * 1_000_003 + token * model.cached_tensors + tensor) * 4099;
        &model.data[start as usize % (model.data.len() / 2)..][..model.row_bytes as usize]
    }
}
