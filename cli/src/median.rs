//! The figure that timings report.

/// The middle value, or halfway between the middle two. `None` if there are no values.
pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}

#[cfg(test)]
mod tests {
    use super::median;

    #[test]
    fn the_median_is_the_middle_value_or_lies_between_two() {
        assert_eq!(median(vec![]), None);
        assert_eq!(median(vec![90.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median(vec![90.0, 4.0, 1.0, 2.0]), Some(3.0));
    }

    #[test]
    fn median_ignores_a_disturbed_turn() {
        assert_eq!(median(vec![900.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median(vec![4.0, 900.0, 1.0, 2.0]), Some(3.0));
    }
}
