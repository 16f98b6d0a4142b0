//! Compiles the Berkeley DB shim, and records the versions of the Rust peers.

fn main() {
    println!("cargo::rerun-if-changed=src/stores/berkeley.c");
    println!("cargo::rerun-if-changed=Cargo.lock");
    cc::Build::new().file("src/stores/berkeley.c").compile("berkeley_shim");
    println!("cargo::rustc-link-lib=db");

    let lock = std::fs::read_to_string("Cargo.lock").unwrap_or_default();
    let versions = ["redb", "fjall", "okaywal", "parking_lot"].map(|name| {
        let rest = lock.split(&format!("name = \"{name}\"\nversion = \"")).nth(1);
        format!("{name} {}", rest.and_then(|rest| rest.split('"').next()).unwrap_or("unknown"))
    });
    println!("cargo::rustc-env=CRATE_VERSIONS={}", versions.join(", "));
}
