//! Gives the library the symbol versions of TensorFlow's, if the linker can.
//!
//! Rust passes a version script of its own, and only some linkers accept a second. Without the
//! versions, prebuilt clients still run, after a notice from the dynamic loader.

use std::env::var;
use std::process::{Command, Stdio};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=symbols.map");
    let script = format!("-Wl,--version-script={}/symbols.map", var("CARGO_MANIFEST_DIR")?);
    let flags = var("CARGO_ENCODED_RUSTFLAGS")?;
    let probe = Command::new(var("RUSTC")?)
        .args(["-", "--crate-type=cdylib", "--target", &var("TARGET")?])
        .args(["--out-dir", &var("OUT_DIR")?, &format!("-Clink-arg={script}")])
        .args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(flags.split('\x1f').filter(|flag| !flag.is_empty()))
        .stdin(Stdio::null())
        .output()?;
    if probe.status.success() {
        println!("cargo::rustc-cdylib-link-arg={script}");
    }
    Ok(())
}
