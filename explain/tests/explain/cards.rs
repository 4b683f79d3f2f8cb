//! The table of cards.

use highwater_explain::{Card, Maker};

#[test]
fn cards_are_in_order_and_each_is_found_by_its_id_and_name() {
    assert!(Card::ALL.is_sorted_by_key(|card| card.total_bytes));
    for &card in Card::ALL {
        assert_eq!([card.id, card.name].map(Card::named), [Some(card); 2]);
        assert_eq!(card.compute_capability.is_some(), card.maker == Maker::Nvidia);
    }
    let figures = |name| Card::named(name).map(|card| (card.compute_capability, card.multiprocessors)).unwrap();
    assert_eq!(["A10", "A10G", "MI300X"].map(figures), [(Some((8, 6)), 72), (Some((8, 6)), 80), (None, 304)]);
}

#[test]
fn the_docs_have_the_same_figures() {
    // The package has no docs.
    let Ok(page) = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/cards.md")) else { return };
    for Card { id, name, total_bytes, compute_capability, multiprocessors, .. } in Card::ALL {
        let capability = compute_capability.map_or("none".to_owned(), |(major, minor)| format!("{major}.{minor}"));
        let row = format!("| `{id}` | {name} | {} | {capability} | {multiprocessors} |", total_bytes >> 20);
        assert!(page.replace(',', "").contains(&row), "{row}");
    }
}
