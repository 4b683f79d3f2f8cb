//! Readings for programs.

use serde_json::{Value, json};

use super::Row;

/// Raised when a field changes its meaning or goes away. New fields do not raise it.
pub const VERSION: u32 = 1;

pub fn device(row: &Row) -> Value {
    let memory = row.reading.as_ref().ok().map(|reading| {
        json!({
            "total_bytes": reading.total_bytes,
            "available_bytes": reading.available_bytes,
            "source": reading.source,
            "borrowed_from": reading.borrowed_from,
            "is_estimate": reading.is_estimate,
            "is_host_memory": reading.is_host_memory,
        })
    });
    let error = row.reading.as_ref().err().map(ToString::to_string);
    json!({ "id": row.id, "card": row.card, "memory": memory, "error": error })
}
