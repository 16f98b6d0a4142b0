//! The `latchwork` command's entry point.

fn main() -> std::process::ExitCode {
    latchwork_cli::main()
}
