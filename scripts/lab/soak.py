"""Drains jobs through real workers while they are killed, and AWS and the API fail around them."""

import argparse
import itertools
import json
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import hostile
import traffic
from rig import DRAINER, Json, Process, busiest, emulator, free_port, is_listening, start, status_of, wait_for

RATE, TENANT_RATE, WORKERS = 100, 6, 3
LIMITS = f"--table limits --budget jobs --rate {RATE}/s --tenant-rate {TENANT_RATE}/s"
WORK = "--queue jobs --next-page link --timeout 5s --visibility-timeout 10s --poll-wait 2s --grace 6s"
# The emulator slows down with the length of its queue, so jobs are sent as it drains.
BACKLOG = 2000
STUCK_SECONDS = 180
# The soak ends with this many more jobs, and with deploys while they drain.
DEPLOYS, DEPLOY_JOBS = 3, 600
# A worker gives up a claim that it has not used in 3 s, and the whole fleet sends 20 POSTs a second.
DOUBTS_PER_KILL = 60
# Whether it holds, and the figure behind it.
Check = tuple[bool, str]


@dataclass
class Sample:
    age: float
    resident_mb: float
    files: int


def await_posts(world: hostile.World, count: int) -> None:
    """Returns when the API has taken that many more, and has one open."""
    total = len(world.posted) + count
    wait_for("POSTs", lambda: len(world.posted) >= total and world.open_posts, STUCK_SECONDS)


def deploy(world: hostile.World, first: int, workers: list[Process], work: Callable[[], Process]) -> None:
    """Replaces every worker by SIGTERM, with no kill, outage or lost answer that could excuse a doubt."""
    wait_for("the last outage to end", lambda: not any(map(world.in_trouble, world.troubles)))
    world.is_deploying = True
    world.aws.enqueue([traffic.job_line(job) for job in range(first, first + DEPLOY_JOBS)])
    for _ in range(DEPLOYS):
        await_posts(world, 15)
        for worker in workers:
            worker.terminate()
        world.faults["POST open at a deploy"] += len(world.open_posts)
        workers = [work() for _ in workers]
    wait_for("the jobs of the deploys", lambda: not world.aws.backlog(), STUCK_SECONDS)


def abuse(world: hostile.World, app: traffic.App, jobs: int, seed: int, folder: Path) -> list[Sample]:
    """Returns when the queue is empty, with samples of the one worker that no fault signals."""
    draw, aws, api = random.Random(seed), world.aws, hostile.api(world, folder)
    env = {"AWS_ENDPOINT_URL": hostile.link(world).url}
    shared = [*LIMITS.split(), "--base-url", api.url, "--ca-cert", api.certificate]
    proxy = start([DRAINER, "proxy", *shared, "--listen", f"127.0.0.1:{app.port}"], folder / "proxy.log", env)
    everyone = [proxy]

    def work() -> Process:
        stem = folder / str(len(everyone))
        args = [DRAINER, "work", *shared, *WORK.split(), "--out", stem.with_suffix(".jsonl")]
        everyone.append(start(args, stem.with_suffix(".log"), env))
        return everyone[-1]

    workers, began, sent, samples = [work() for _ in range(WORKERS)], time.time(), 0, []
    ended, progressed = 0, began
    try:
        wait_for("the proxy", lambda: is_listening(app.port))
        with app.calling():
            while (backlog := aws.backlog()) or sent < jobs:
                if sent - backlog > ended:
                    ended, progressed = sent - backlog, time.time()
                if time.time() - progressed > STUCK_SECONDS:
                    raise TimeoutError(f"{backlog} jobs are stuck")
                if backlog < BACKLOG and sent < jobs:
                    aws.enqueue([traffic.job_line(job) for job in range(sent, min(sent + 1000, jobs))])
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
                if any(process.poll() is not None for process in [*workers, proxy]):
                    raise RuntimeError("a worker or the proxy ended by itself")
                files = len(list(Path(f"/proc/{workers[0].pid}/fd").iterdir()))
                samples.append(Sample(time.time() - began, status_of(workers[0], "VmRSS"), files))
                time.sleep(1)
        deploy(world, jobs, workers, work)
    finally:
        for process in everyone:
            process.terminate()
        codes = Counter(process.wait(60) for process in everyone)
    print(f"exit codes: {dict(codes)}")
    return samples


def read_results(folder: Path) -> tuple[dict[int, str], dict[int, set[int]]]:
    """How each job ended, and which pages of each read were stored."""
    outcomes, pages = dict[int, str](), defaultdict[int, set[int]](set)
    for path in folder.glob("*.jsonl"):
        # A kill may have cut the last line short.
        for result in (json.loads(line) for line in path.open() if line.endswith("\n")):
            job, outcome = int(result["id"]), outcome_of(result)
            is_page = outcome == "done" and traffic.method_of(job) == "GET"
            if is_page:
                pages[job].add(result["page"])
            if (result.get("last") or not is_page) and outcomes.get(job) != "done":
                outcomes[job] = outcome
    return outcomes, pages


def outcome_of(result: Json) -> str:
    """Tells two kinds of dead write from other dead jobs."""
    error = result.get("error") or ""
    if error.startswith("in doubt"):
        return "in doubt"
    return "overtaken" if "--order" in error else str(result["outcome"])


def sent_by(method: str, outcomes: dict[int, str]) -> dict[int, str]:
    return {job: outcome for job, outcome in outcomes.items() if traffic.method_of(job) == method}


def check_posts(world: hostile.World, posts: dict[int, str], first_of_deploys: int) -> list[Check]:
    twice = [job for job, count in world.posted.items() if count > 1]
    unsent = [job for job, outcome in posts.items() if outcome == "done" and job not in world.posted]
    lost = Counter(
        outcome for job, outcome in posts.items() if outcome != "done" and job not in world.spoiled
    )
    kills, met = world.faults["SIGKILL"], world.faults["POST open at a deploy"]
    deployed = Counter(outcome for job, outcome in posts.items() if job >= first_of_deploys)
    return [
        (
            bool(world.posted) and not twice and not unsent,
            f"the API took {len(world.posted)} POSTs; twice: {twice}; done but never taken: {unsent}",
        ),
        (
            lost.keys() <= {"in doubt"} and lost.total() <= kills * DOUBTS_PER_KILL,
            f"dead POSTs whose answer was not spoiled, after {kills} kills: {dict(lost)}",
        ),
        (
            met > 0 and deployed.keys() == {"done"},
            f"POSTs during {DEPLOYS} deploys, which met {met} open ones: {dict(deployed)}",
        ),
    ]


def check_puts(world: hostile.World, puts: dict[int, str]) -> list[Check]:
    def held(job: int) -> int:
        return (world.records.get(traffic.record_of(job)) or [-1])[-1]

    done = [job for job, outcome in puts.items() if outcome == "done"]
    stale = {traffic.record_of(job) for job in done if held(job) < job}
    # The end alone would hide a step back that a later version covered.
    steps = [step for versions in world.records.values() for step in itertools.pairwise(versions)]
    back = [(before, after) for before, after in steps if after < before]
    # An overtaken PUT needs a later one, and only its record's last has none.
    lasts = {traffic.record_of(job): job for job in sorted(puts)}.values()
    excused = {job for job, outcome in puts.items() if outcome == "overtaken" and job not in lasts}
    wronged = puts.keys() - done - excused - world.spoiled
    return [
        (
            bool(done) and not stale,
            f"records that ended older than one of {len(done)} done PUTs: {sorted(stale)}",
        ),
        (bool(steps) and not back, f"steps back to an older version, in {len(steps)}: {back}"),
        (not wronged, f"dead PUTs that were neither overtaken nor spoiled: {sorted(wronged)}"),
    ]


def check_work(world: hostile.World, app: traffic.App, jobs: int, folder: Path) -> list[Check]:
    outcomes, pages = read_results(folder)
    reads = sent_by("GET", outcomes)
    done = [job for job, outcome in reads.items() if outcome == "done"]
    wronged = [job for job in reads.keys() - done if f"/{job}" not in world.oversized]
    wanted = {(job, page + 1) for job in done for page in range(traffic.pages_of(job))}
    stored = {(job, page) for job in done for page in pages[job]}
    answered = [path for path, status in app.statuses.items() if status == 200]
    return [
        (
            outcomes.keys() == set(range(jobs + DEPLOY_JOBS)),
            f"results for {jobs + DEPLOY_JOBS} jobs: {dict(Counter(outcomes.values()))}",
        ),
        (not wronged, f"dead reads that had no oversized reply: {sorted(wronged)}"),
        (
            bool(done) and stored == wanted and all(world.served[f"/{job}", page] for job, page in stored),
            f"done reads stored {len(stored)} of their {len(wanted)} pages",
        ),
        (
            len(answered) > 0.9 * len(app.statuses) and all(world.served[path, 1] for path in answered),
            f"statuses through the proxy: {dict(Counter(app.statuses.values()))}",
        ),
        *check_posts(world, sent_by("POST", outcomes), jobs),
        *check_puts(world, sent_by("PUT", outcomes)),
    ]


def check_limits(world: hostile.World) -> list[Check]:
    most = busiest(sorted(world.arrivals))
    tenants = {name: busiest(sorted(times)) for name, times in sorted(world.tenants_arrivals.items())}
    return [
        (most <= RATE, f"the busiest second had {most} of {RATE}, in {len(world.arrivals)} requests"),
        (
            len(tenants) == traffic.TENANTS and max(tenants.values()) <= TENANT_RATE,
            f"each tenant's busiest second, of {TENANT_RATE}: {tenants}",
        ),
    ]


def check_growth(samples: list[Sample]) -> list[Check]:
    quarter = len(samples) // 4
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    memory = [statistics.median(sample.resident_mb for sample in part) for part in (early, late)]
    files = [max(sample.files for sample in part) for part in (early, late)]
    return [
        (
            memory[1] <= memory[0] * 1.25,
            f"resident MB, second quarter and last: {memory[0]:.1f}, {memory[1]:.1f}",
        ),
        (files[1] <= files[0] * 1.5, f"most open files, second quarter and last: {files[0]}, {files[1]}"),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="draws the faults; real timing still varies")
    parser.add_argument("--jobs", type=int, default=100_000)
    args, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="drainer-soak-"))
    print(f"seed {args.seed}, logs in {folder}", flush=True)
    with emulator(folder) as aws:
        world, app = hostile.World(args.seed, aws), traffic.App(free_port())
        samples = abuse(world, app, args.jobs, args.seed, folder)

    print(f"{samples[-1].age / 60:.1f} minutes of {dict(world.faults)}")
    print(f"{world.served.total() - len(world.served)} reads were served again")
    print(f"calls to AWS: {dict(world.aws_calls)}")
    checks = check_work(world, app, args.jobs, folder) + check_limits(world) + check_growth(samples)
    for holds, figure in checks:
        print("ok  " if holds else "FAIL", figure)
    if not all(holds for holds, _ in checks):
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
