// The system's allocator took a sixth of the CPU that a job costs.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    sqs_drainer::main()
}
