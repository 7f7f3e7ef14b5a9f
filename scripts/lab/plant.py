"""Shows that the simulation can fail, by planting bugs in a copy of the product's code.

One build holds them all, each behind the variable SIM_BUG. With --check it only finds their places.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", "target")).resolve()
SWITCH = """
static BUG: std::sync::LazyLock<String> =
    std::sync::LazyLock::new(|| std::env::var("SIM_BUG").unwrap_or_default());
"""


class Bug(NamedTuple):
    name: str
    file: str
    # An expression that the file has once, and what takes its place.
    right: str
    wrong: str
    # What some seed must then report.
    broken: str
    test: str = "the_promises_hold_for_every_seed"


WRITES = "sim::writes::the_promises_hold_for_every_seed"
BUGS = [
    Bug(
        "a dead task's write goes again",
        "policy/writes/job.rs",
        "claim.is_final || has_own_key",
        "has_own_key",
        "twice",
        WRITES,
    ),
    Bug(
        "a record forgets its latest write",
        "policy/writes/record.rs",
        "self.whole.max(place)",
        "self.whole",
        "is stale",
        WRITES,
    ),
    Bug(
        "a late write pushes nothing back",
        "policy/limits/pacer.rs",
        "self.bucket.take(self.spacing, now)",
        "self.bucket.take(self.spacing, Time(0))",
        "promise 1",
    ),
    Bug(
        "a reserved tick is used twice",
        "policy/limits/reservation.rs",
        "used + Duration::from_nanos(1)",
        "used + Duration::from_nanos(fastrand::u64(..20))",
        "promise 1",
    ),
    Bug(
        "too few jobs are kept in hand",
        "engine/limiter/reservation.rs",
        "1.5 * self.reserver.fraction()",
        "0.0",
        "promise 2",
    ),
    Bug(
        "no lease is renewed",
        "engine/worker/leases.rs",
        "lease.until - now <= length * 2 / 3",
        "false",
        "promise 3",
    ),
    Bug(
        "an outage spends attempts",
        "policy/failures/judge.rs",
        "is_excused || !failure.was_sent()",
        "!failure.was_sent()",
        "promise 4",
    ),
    Bug(
        "a streak's rejections are not kept",
        "policy/failures/judge.rs",
        "it.was_in_a_streak(ticket.seq)",
        "false",
        "promise 5",
    ),
    Bug(
        "every control is a retry",
        "policy/failures/breaker.rs",
        "Draw::after(earlier)",
        "Draw::Retry",
        "promise 5",
    ),
    Bug(
        "a cancel is not seen",
        "engine/worker/cancellations.rs",
        "self.known.has(batch)",
        "false",
        "cancelled",
    ),
    Bug(
        "answers are taken in order, whatever their keys",
        "http/requests/bulk.rs",
        "answers::by_key(field, asked, answers)",
        "answers.into_iter().map(Ok).collect()",
        "has the answer",
    ),
]


def planted(source: str, bug: Bug) -> str:
    if source.count(bug.right) != 1:
        sys.exit(f"error: src/{bug.file} must have `{bug.right}` once: mend its bug in {__file__}")
    return source.replace(
        bug.right, f'(if *crate::BUG == "{bug.name}" {{ {bug.wrong} }} else {{ {bug.right} }})'
    )


def make_copy() -> Path:
    copy = TARGET / "planted"
    shutil.rmtree(copy, ignore_errors=True)
    for folder in ["src", "tests", "examples"]:
        shutil.copytree(folder, copy / folder)
    for file in ["Cargo.toml", "Cargo.lock", "README.md"]:
        shutil.copy(file, copy)
    for bug in BUGS:
        path = copy / "src" / bug.file
        path.write_text(planted(path.read_text(), bug))
    with (copy / "src" / "lib.rs").open("a") as library:
        library.write(SWITCH)
    return copy


def simulate(copy: Path, test: str, bug: str, seeds: str) -> subprocess.CompletedProcess[str]:
    # The copy shares the folder of built dependencies, and its other level keeps its own build apart.
    optimised = "profile.dev.package.sqs-drainer.opt-level=1"
    return subprocess.run(
        ["cargo", "test", "--locked", "--target-dir", TARGET, "--config", optimised, "--lib", test],
        cwd=copy,
        env=os.environ | {"SIM_BUG": bug, "SIM_SEEDS": seeds},
        capture_output=True,
        text=True,
    )


def is_caught(copy: Path, bug: Bug) -> bool:
    for first in range(0, 300, 10):
        output = simulate(copy, bug.test, bug.name, f"{first}..{first + 10}").stdout
        for line in output.splitlines():
            if line.startswith("SIM_SEEDS=") and bug.broken in line:
                print(f"caught: {bug.name}: {line[:100]}", flush=True)
                return True
    print(f"MISSED: {bug.name}", flush=True)
    return False


def check_tests_exist() -> None:
    """Cargo passes when a filter matches no test."""
    simulation = "".join(path.read_text() for path in Path("src/sim").rglob("*.rs"))
    for bug in BUGS:
        if f"fn {bug.test.split('::')[-1]}(" not in simulation:
            sys.exit(f"error: src/sim has no test `{bug.test}`: mend its bug in {__file__}")


def main() -> None:
    check_tests_exist()
    copy = make_copy()
    if sys.argv[1:] == ["--check"]:
        return
    sound = simulate(copy, "the_promises_hold", "", "0..10")
    if sound.returncode:
        sys.exit(f"{sound.stdout}{sound.stderr}\nerror: the copy fails with no bug in it")
    caught = [is_caught(copy, bug) for bug in BUGS]
    sys.exit(not all(caught))


if __name__ == "__main__":
    main()
