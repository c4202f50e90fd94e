//! The `flowstone` command.

use std::process::ExitCode;

/// Loading a large graph makes millions of small objects, on which glibc spends a third of the time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    flowstone_cli::run(std::env::args_os()).into()
}
