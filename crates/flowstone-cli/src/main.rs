//! The `flowstone` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    flowstone_cli::run(std::env::args_os()).into()
}
