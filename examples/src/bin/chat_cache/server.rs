//! Admitting, answering and evicting chats.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use highwater::{PagedCache, Pool};

use crate::Result;
use crate::chat::{Chat, Layout};

/// The chats that are being answered at one time.
const BATCH: usize = 6;
/// What every chat starts with.
const SYSTEM_PROMPT_TOKENS: u64 = 5;

/// How much users write.
pub struct Traffic {
    /// The tokens of a prompt, and of an answer.
    pub tokens: Range<u64>,
    /// One prompt in this many starts a new chat.
    pub turns: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub chats: u64,
    pub tokens: u64,
    pub evictions: u64,
    /// A token that several chats share counts once.
    cached_tokens: u64,
    /// The fewest and the most that were cached when a chat had to be evicted.
    pub tokens_when_full: Option<(u64, u64)>,
}

/// What the pressure callback works on.
#[derive(Default)]
struct Shared {
    /// Chats that wait for their user, longest first, each with its own tokens. Only these are evicted.
    waiting: VecDeque<(Chat, u64)>,
    totals: Totals,
}

impl Shared {
    fn evict(&mut self) -> bool {
        let Some((_chat, tokens)) = self.waiting.pop_front() else { return false };
        let (cached, totals) = (self.totals.cached_tokens, &mut self.totals);
        let (fewest, most) = totals.tokens_when_full.unwrap_or((cached, cached));
        totals.tokens_when_full = Some((fewest.min(cached), most.max(cached)));
        (totals.cached_tokens, totals.evictions) = (cached - tokens, totals.evictions + 1);
        true
    }
}

pub struct Server<'a> {
    cache: PagedCache,
    layout: Layout<'a>,
    traffic: Traffic,
    system_prompt: Chat,
    /// Each with the tokens that its answer still lacks.
    running: Vec<(Chat, u64)>,
    shared: Arc<Mutex<Shared>>,
    seed: u64,
}

impl<'a> Server<'a> {
    pub fn new(pool: &Pool, layout: Layout<'a>, traffic: Traffic) -> Result<Self> {
        let (cache, shared) = (PagedCache::new(pool, layout.block_bytes())?, Arc::<Mutex<Shared>>::default());
        let evictable = Arc::clone(&shared);
        pool.on_pressure(move |_missing_bytes| evictable.try_lock().is_ok_and(|mut shared| shared.evict()));
        let mut server =
            Self { cache, layout, traffic, system_prompt: Chat::default(), running: Vec::new(), shared, seed: 0 };
        let mut system_prompt = Chat::default();
        server.append(&mut system_prompt, SYSTEM_PROMPT_TOKENS)?;
        Ok(Self { system_prompt, ..server })
    }

    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn totals(&self) -> Totals {
        self.shared().totals
    }

    pub fn cache(&self) -> &PagedCache {
        &self.cache
    }

    /// Serves `tokens` more. Each step gives every running chat one, and fills the places of those that are answered.
    pub fn run(&mut self, tokens: u64) -> Result<()> {
        let end = self.totals().tokens + tokens;
        while self.totals().tokens < end {
            while self.running.len() < BATCH {
                self.admit()?;
            }
            for (mut chat, pending_tokens) in std::mem::take(&mut self.running) {
                self.append(&mut chat, 1)?;
                if pending_tokens > 1 {
                    self.running.push((chat, pending_tokens - 1));
                    continue;
                }
                // It is not written again before it may be evicted.
                chat.verify(self.layout)?;
                let own_tokens = chat.own_tokens(self.layout);
                self.shared().waiting.push_back((chat, own_tokens));
            }
        }
        Ok(())
    }

    /// A user writes: in a chat that is still cached and has room, or in a new one.
    fn admit(&mut self) -> Result<()> {
        let [prompt, answer] = [(); 2].map(|()| self.random(self.traffic.tokens.clone()));
        let (pick, is_new) = (self.random(0..1 << 16) as usize, self.random(0..self.traffic.turns) == 0);
        let longest = self.layout.model.context_tokens.saturating_sub(prompt + answer);
        let mut shared = self.shared();
        let pick =
            pick.checked_rem(shared.waiting.len()).filter(|&pick| !is_new && shared.waiting[pick].0.tokens <= longest);
        let mut chat = match pick.and_then(|pick| shared.waiting.remove(pick)) {
            Some((chat, _)) => chat,
            None => {
                shared.totals.chats += 1;
                self.system_prompt.fork(shared.totals.chats)
            }
        };
        drop(shared);
        self.append(&mut chat, prompt)?;
        self.running.push((chat, answer));
        Ok(())
    }

    fn append(&mut self, chat: &mut Chat, tokens: u64) -> Result<()> {
        for _ in 0..tokens {
            let before = chat.own_tokens(self.layout);
            chat.push(&self.cache, self.layout)?;
            let totals = &mut self.shared().totals;
            totals.tokens += 1;
            totals.cached_tokens += chat.own_tokens(self.layout) - before;
        }
        Ok(())
    }

    /// Verifies every chat that is cached.
    pub fn verify(&self) -> Result<()> {
        self.shared().waiting.iter().chain(&self.running).try_for_each(|(chat, _)| chat.verify(self.layout))
    }

    fn random(&mut self, range: Range<u64>) -> u64 {
        self.seed = self.seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        range.start + (self.seed >> 8) % (range.end - range.start)
    }
}
