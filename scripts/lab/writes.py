"""Benches of what it costs to claim each write before it goes."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import mkdtemp

from claims import distant_table
from gauge import access_log, drain_file, job_lines, measure, nginx
from pacing import share_of
from rig import DRAINER, Handler, Server, busiest, emulator
from speed import median_round

METHODS = ("GET", "POST", "PUT")
WORK = "work --queue jobs --table limits --until-empty --poll-wait 1s --out /dev/null"


def arrivals(folder: Path, jobs: int) -> list[float]:
    times = sorted(at for at, _ in access_log(folder))
    if len(times) != jobs:
        raise RuntimeError(f"the API saw {len(times):,} requests for {jobs:,} jobs")
    return times


def fleet_use(folder: Path, method: str, rate: int, jobs: int) -> list[float]:
    """When each job reached the API from three workers, with 5 ms added to the table's round trip."""
    with emulator(folder) as aws, nginx(folder) as url, ThreadPoolExecutor() as pool:
        aws.enqueue(job_lines(jobs, method))
        env = {"AWS_ENDPOINT_URL": aws.url, "AWS_ENDPOINT_URL_DYNAMODB": distant_table(aws, 0.005)}
        args = [DRAINER, *WORK.split(), "--base-url", f"{url}/logged", "--rate", f"{rate}/s"]
        list(pool.map(lambda _: measure(Path(mkdtemp(dir=folder)), args, env), range(3)))
    return arrivals(folder, jobs)


def fleet_posts(folder: Path, seconds: int = 20) -> None:
    """Reads come first, to show what the machine and the emulator allow."""
    rate = 200
    for method in ("GET", "POST"):
        times = fleet_use(folder, method, rate, seconds * rate)
        print(
            f"a fleet of {method}s at {rate}/s, with the table 5 ms away: "
            f"{share_of(rate, times):.1%} of the limit, "
            f"{share_of(rate, times[2 * rate : -2 * rate]):.1%} without the first and last 2 s, "
            f"and {busiest(times)} in the busiest second"
        )


def write_cost(folder: Path, jobs: int = 50_000) -> None:
    """The methods take turns, so that each meets the same noise."""
    with nginx(folder) as url:
        rounds = [
            [drain_file(folder, job_lines(jobs, method), url, "--rate", "unlimited") for method in METHODS]
            for _ in range(3)
        ]
    usages = [median_round(column) for column in zip(*rounds, strict=True)]
    for method, usage in zip(METHODS, usages, strict=True):
        print(
            f"run, {method}: {usage.cpu_seconds / jobs * 1000:.3f} ms of CPU a job, "
            f"{usage.cpu_seconds / usages[0].cpu_seconds:.1f} times a read's; "
            f"{jobs / usage.seconds:,.0f} a second"
        )


def work_cost(folder: Path, method: str, jobs: int) -> tuple[float, Counter[str]]:
    """The seconds of CPU that one worker uses, and its calls to the table."""
    calls = list[str]()
    with emulator(folder) as aws, nginx(folder) as url:

        class Counting(Handler):
            def do_POST(self) -> None:
                target = self.headers["X-Amz-Target"]
                calls.append(target.split(".")[1])
                self.reply(*aws.post(target, self.rfile.read(int(self.headers["Content-Length"]))))

        aws.enqueue(job_lines(jobs, method))
        env = {"AWS_ENDPOINT_URL": aws.url, "AWS_ENDPOINT_URL_DYNAMODB": Server(Counting).url}
        args = [DRAINER, *WORK.split(), "--base-url", f"{url}/logged", "--rate", "unlimited"]
        usage = measure(folder, args, env)
    arrivals(folder, jobs)
    return usage.cpu_seconds, Counter(calls)


def fleet_write_cost(folder: Path, jobs: int = 3000) -> None:
    costs = {method: work_cost(folder, method, jobs) for method in METHODS}
    for method, (seconds, calls) in costs.items():
        each = ", ".join(f"{count / jobs:.2f} {name}" for name, count in sorted(calls.items()))
        print(
            f"work with a table, {method}: {seconds / jobs * 1000:.3f} ms of CPU a job, "
            f"{seconds / costs['GET'][0]:.1f} times a read's; calls to the table a job: {each}"
        )
