//! The committed header is the one that the source gives.

use std::path::Path;

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let mut generated = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(root.join("src/lib.rs"))
        .generate()
        .unwrap()
        .write(&mut generated);

    let header = root.join("include/highwater.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    let (committed, generated) = (std::fs::read_to_string(header).unwrap(), String::from_utf8(generated).unwrap());
    assert!(committed.lines().eq(generated.lines()), "the header is stale: UPDATE_HEADER=1 cargo test -p highwater-c");
}
