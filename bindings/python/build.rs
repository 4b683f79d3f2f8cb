//! Compiles the one piece of C++, which throws PyTorch's exceptions.

fn main() {
    println!("cargo::rerun-if-changed=src/clients/throw.cpp");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        cc::Build::new().cpp(true).std("c++17").file("src/clients/throw.cpp").compile("throw");
    }
}
