fn main() -> std::process::ExitCode {
    slotmux::cli::main()
}
