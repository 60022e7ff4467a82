fn main() -> std::process::ExitCode {
    marcot_agent::main()
}
