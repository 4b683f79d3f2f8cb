//! Prints the size of each data type.

fn main() {
    for dtype in highwater::DType::ALL {
        println!("{dtype:>8} {}", dtype.item_size());
    }
}
