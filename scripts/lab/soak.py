"""Drains jobs through real workers while they are killed, and AWS and the API fail around them."""

import argparse
import json
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import hostile
from rig import DRAINER, Aws, Process, busiest, emulator, start, status_of

RATE, WORKERS = 100, 3
FLAGS = f"--queue jobs --table limits --rate {RATE}/s"
FLAGS += " --timeout 5s --visibility-timeout 10s --poll-wait 2s --grace 6s"
# The emulator slows down with the length of its queue, so jobs are sent as it drains.
BACKLOG = 2000


@dataclass
class Sample:
    age: float
    resident_mb: float
    files: int


def abuse(world: hostile.World, aws: Aws, jobs: int, seed: int, folder: Path) -> list[Sample]:
    """Returns when the queue is empty, with samples of the one worker that is never signalled."""
    draw, api, env = random.Random(seed), hostile.api(world), {"AWS_ENDPOINT_URL": hostile.link(world).url}
    everyone: list[Process] = []

    def work() -> Process:
        stem = folder / str(len(everyone))
        args = [DRAINER, "work", *FLAGS.split(), "--base-url", api.url, "--out", stem.with_suffix(".jsonl")]
        everyone.append(start(args, stem.with_suffix(".log"), env))
        return everyone[-1]

    workers, began, sent, samples = [work() for _ in range(WORKERS)], time.time(), 0, []
    try:
        while (backlog := aws.backlog()) or sent < jobs:
            if time.time() - began > 120 + 4 * jobs / RATE:
                raise TimeoutError(f"{backlog} jobs are stuck")
            if backlog < BACKLOG and sent < jobs:
                aws.enqueue(
                    [f'{{"id": {job}, "url": "/{job}"}}' for job in range(sent, min(sent + 1000, jobs))]
                )
                sent = min(sent + 1000, jobs)
            if draw.random() < 1 / 15:
                fault = draw.choice(["SIGKILL", "SIGTERM", "storm", "AmazonSQS", "DynamoDB_20120810"])
                world.faults[fault] += 1
                if fault.startswith("SIG"):
                    victim = draw.randrange(1, WORKERS)
                    workers[victim].send_signal(signal.Signals[fault])
                    workers[victim] = work()
                else:
                    world.troubles[fault] = time.time() + draw.uniform(1, 3 if fault == "storm" else 12)
            if any(worker.poll() is not None for worker in workers):
                raise RuntimeError("a worker ended by itself")
            files = len(list(Path(f"/proc/{workers[0].pid}/fd").iterdir()))
            samples.append(Sample(time.time() - began, status_of(workers[0], "VmRSS"), files))
            time.sleep(1)
    finally:
        for worker in everyone:
            worker.terminate()
        codes = Counter(worker.wait(60) for worker in everyone)
    print(f"workers' exit codes: {dict(codes)}")
    return samples


def read_results(folder: Path) -> dict[str, str]:
    outcomes: dict[str, str] = {}
    for path in folder.glob("*.jsonl"):
        # A kill may have cut the last line short.
        for result in (json.loads(line) for line in path.open() if line.endswith("\n")):
            if outcomes.get(result["id"]) != "done":
                outcomes[result["id"]] = result["outcome"]
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="draws the faults; real timing still varies")
    parser.add_argument("--jobs", type=int, default=100_000)
    args, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="drainer-soak-"))
    print(f"seed {args.seed}, logs in {folder}", flush=True)
    with emulator(folder) as aws:
        world = hostile.World(args.seed, aws)
        samples = abuse(world, aws, args.jobs, args.seed, folder)

    outcomes, most = read_results(folder), busiest(sorted(world.arrivals))
    unserved = sum(outcome == "done" and not world.served[f"/{job}"] for job, outcome in outcomes.items())
    quarter = len(samples) // 4
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    memory = [statistics.median(sample.resident_mb for sample in part) for part in (early, late)]
    files = [max(sample.files for sample in part) for part in (early, late)]
    print(f"{samples[-1].age / 60:.0f} minutes of {dict(world.faults)}")
    print(f"{world.served.total() - len(world.served)} jobs were served again")
    checks = [
        (
            len(outcomes) == args.jobs and not unserved,
            f"results for {args.jobs} jobs: {dict(Counter(outcomes.values()))}",
        ),
        (most <= RATE, f"the busiest second had {most} of {RATE}, in {len(world.arrivals)} requests"),
        (
            memory[1] <= memory[0] * 1.25,
            f"resident MB, second quarter and last: {memory[0]:.1f}, {memory[1]:.1f}",
        ),
        (files[1] <= files[0] * 1.5, f"most open files, second quarter and last: {files[0]}, {files[1]}"),
    ]
    for holds, figure in checks:
        print("ok  " if holds else "FAIL", figure)
    if not all(holds for holds, _ in checks):
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
