fn main() -> std::process::ExitCode {
    smtp_pacer::cli::main()
}
