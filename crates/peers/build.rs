//! Compiles the shims for Berkeley DB and Firebird, and records the versions of the Rust peers.

fn main() {
    println!("cargo::rerun-if-changed=Cargo.lock");
    for (shim, library) in [("berkeley", "db"), ("firebird", "fbclient")] {
        println!("cargo::rerun-if-changed=src/stores/{shim}.c");
        cc::Build::new().file(format!("src/stores/{shim}.c")).compile(&format!("{shim}_shim"));
        println!("cargo::rustc-link-lib={library}");
    }

    let lock = std::fs::read_to_string("Cargo.lock").unwrap_or_default();
    let versions = ["redb", "fjall", "okaywal", "parking_lot"].map(|name| {
        let rest = lock.split(&format!("name = \"{name}\"\nversion = \"")).nth(1);
        format!("{name} {}", rest.and_then(|rest| rest.split('"').next()).unwrap_or("unknown"))
    });
    println!("cargo::rustc-env=CRATE_VERSIONS={}", versions.join(", "));
}
