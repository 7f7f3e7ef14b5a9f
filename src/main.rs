fn main() -> std::process::ExitCode {
    sqs_drainer::main()
}
