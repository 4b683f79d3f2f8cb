//! Planning a miss on blocks.

use super::{Miss, Plan, Step, steal_one, take_any};
use crate::heap::Heap;
use crate::policy::MISS_LOOK;
use crate::tlsf::NodeId;

pub fn plan(heap: &Heap, miss: &Miss) -> Plan {
    let (config, usage, bytes) = (heap.config(), heap.usage(), miss.bytes);
    let (room, idle) = (heap.room_bytes(), heap.idle_block_bytes());
    let is_short = bytes > room || miss.refused_bytes.is_some();
    let planned = |step| Plan { step, is_short };

    if is_short && let Some(step) = steal_one(heap, miss) {
        return planned(step);
    }
    // Trying would give up the reserve, and still fail.
    let lacking = bytes.saturating_sub(usage.reserved_bytes - usage.allocated_bytes);
    if heap.policy.has_reserve() && miss.available_bytes.is_some_and(|available| lacking > available) {
        return planned(Step::Fail { growth_bytes: lacking });
    }

    let roomy = config.block_bytes(miss.owner.part, bytes, heap.persistent_block_bytes());
    let needed = roomy.saturating_sub(room).max(miss.refused_bytes.unwrap_or(0));
    let excess = if miss.may_release_freely && heap.policy.may_release_freely() {
        let allowance = heap.policy.block_allowance_bytes(usage.allocated_bytes + bytes, roomy);
        (usage.reserved_bytes + roomy).saturating_sub(allowance).max(needed)
    } else if is_short {
        needed
    } else {
        0
    };
    if bytes <= room + idle {
        let blocks = choose_idle_blocks(heap, excess, if is_short { usize::MAX } else { MISS_LOOK });
        if !blocks.is_empty() {
            return planned(Step::Release(blocks));
        }
    }

    let rounded = config.rounded_block_bytes(bytes);
    let snug = if rounded <= room { rounded } else { bytes };
    let grow = [roomy, snug].into_iter().find(|&size| miss.can_grow(heap, size)).map(Step::AddBlock);
    planned(grow.or_else(|| take_any(heap, miss)).unwrap_or_else(|| {
        if heap.can_merge(miss.owner) {
            Step::Merge
        } else if miss.may_wait(heap) {
            Step::Wait
        } else {
            Step::Fail { growth_bytes: if bytes > room { bytes.saturating_sub(idle).max(room + 1) } else { snug } }
        }
    }))
}

/// Finished idle blocks that add up to `bytes`, or all that are found: the largest, until one block
/// makes up the rest, and then the smallest that does.
pub fn choose_idle_blocks(heap: &Heap, mut bytes: u64, look: usize) -> Vec<NodeId> {
    let (mut chosen, mut passed) = (Vec::new(), 0);
    for (block, id) in heap.idle_blocks(0).rev() {
        if bytes == 0 || passed == look {
            break;
        } else if !heap.is_finished(id) {
            passed += 1;
        } else if block.bytes < bytes {
            chosen.push(id);
            bytes -= block.bytes;
        } else {
            let mut enough = heap.idle_blocks(bytes).take(MISS_LOOK).map(|(_, id)| id);
            chosen.push(enough.find(|&id| heap.is_finished(id)).unwrap_or(id));
            break;
        }
    }
    chosen
}
