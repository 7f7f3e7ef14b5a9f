mod api;
mod aws;
mod ecs;
mod emulator;
pub mod front;
mod process;
mod stalls;

use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use serde_json::{Value, json};

pub use self::api::{Api, Hit, Reply, status};
pub use self::aws::Aws;
pub use self::ecs::Ecs;
pub use self::process::{Dir, Drainer};

static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .unwrap()
});

/// A bound on a hang, and not a measure of speed.
const PATIENCE: Duration = Duration::from_secs(90);

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "still waiting for {what}");
        pause(40);
    }
}

pub fn pause(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}

/// Jobs `j0`, `j1` and so on, for `/j0`, `/j1` and so on.
pub fn jobs(count: usize) -> String {
    (0..count)
        .map(|n| {
            format!(
                "{}\n",
                json!({"id": format!("j{n}"), "url": format!("/j{n}")})
            )
        })
        .collect()
}

/// The same, as POSTs.
pub fn posts(count: usize) -> String {
    jobs(count).replace("}\n", ",\"body\":{}}\n")
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}")))
        .collect()
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected `{part}` in:\n{text}");
}

/// Asserts that `value` has each of the fields of `expected`.
#[track_caller]
pub fn assert_fields(value: &Value, expected: Value) {
    for (name, field) in expected.as_object().unwrap() {
        assert_eq!(&value[name], field, "`{name}` of {value}");
    }
}
