"""Benches of time and CPU."""

import http.client
import json
import socket
import statistics
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import mkdtemp

from gauge import (
    Usage,
    access_log,
    build_last_release,
    cpu_seconds,
    drain_file,
    job_lines,
    measure,
    nginx,
    nginx_over_tls,
    nginx_serving,
)
from relay import relay_to
from rig import (
    DRAINER,
    RELEASE,
    Handler,
    Server,
    emulator,
    free_port,
    is_listening,
    running,
    wait_for,
)

# How many jobs are drained from a file, and from a queue.
FILED, QUEUED = 200_000, 10_000
REVERSE_PROXY = """
upstream api {{ server {api}; keepalive 200; keepalive_requests 10000000; }}
server {{
  listen 127.0.0.1:{port};
  location / {{ proxy_pass http://api; proxy_http_version 1.1; proxy_set_header Connection ""; }}
}}
"""


def median_round(usages: Iterable[Usage]) -> Usage:
    ranked = sorted(usages, key=lambda usage: usage.cpu_seconds)
    return ranked[len(ranked) // 2]


def drain_queue(folder: Path, url: str, binary: object = DRAINER) -> tuple[Usage, int]:
    """What `work` uses for QUEUED jobs, and how many calls it makes to SQS."""
    calls = list[str]()
    with emulator(folder) as aws:

        class Counting(Handler):
            def do_POST(self) -> None:
                target = self.headers["X-Amz-Target"]
                calls.append(target)
                self.reply(*aws.post(target, self.rfile.read(int(self.headers["Content-Length"]))))

        aws.enqueue(job_lines(QUEUED))
        flags = f"--queue jobs --base-url {url} --rate unlimited --until-empty --poll-wait 1s".split()
        env = {"AWS_ENDPOINT_URL": Server(Counting).url}
        usage = measure(folder, [binary, "work", *flags, "--out", "/dev/null"], env)
    return usage, len(calls)


def throughput(folder: Path) -> None:
    with nginx(folder) as url:
        rounds = [
            (
                measure(folder, [RELEASE / "bare-loop", url, FILED, 100]),
                drain_file(folder, FILED, url, "--rate", "unlimited"),
            )
            for _ in range(3)
        ]
        work, calls = drain_queue(folder, url)
    bare, run = map(median_round, zip(*rounds, strict=True))
    bare_ms = bare.cpu_seconds / FILED * 1000
    work_ms = work.cpu_seconds / QUEUED * 1000
    print(f"bare loop: {FILED / bare.seconds:,.0f} a second, {bare_ms:.3f} ms of CPU each")
    print(f"run: {FILED / run.seconds:,.0f} a second, {bare.seconds / run.seconds:.0%} of the bare loop's")
    print(f"work: {work_ms:.3f} ms of CPU a job, {work_ms / bare_ms:.1f} times the bare loop's")
    print(f"work: {calls / QUEUED:.3f} SQS calls a job, {work.peak_mb:.1f} MB resident at most")


def last_release(folder: Path) -> None:
    """The two builds run at the same time, because a machine's speed drifts by more than they differ."""
    binaries = {"the last release": build_last_release(), "this build": Path(DRAINER)}
    with nginx(folder) as url, ThreadPoolExecutor() as pool:

        def run_once(binary: Path) -> Usage:
            return drain_file(Path(mkdtemp(dir=folder)), FILED, url, "--rate", "unlimited", binary=binary)

        def work_once(binary: Path) -> tuple[Usage, int]:
            return drain_queue(Path(mkdtemp(dir=folder)), url, binary)

        run_rounds = [list(pool.map(run_once, binaries.values())) for _ in range(5)]
        work_rounds = [list(pool.map(work_once, binaries.values())) for _ in range(5)]
    for place, name in enumerate(binaries):
        runs = [pair[place] for pair in run_rounds]
        works = [pair[place] for pair in work_rounds]
        run_seconds = statistics.fmean(usage.cpu_seconds for usage in runs)
        work_seconds = statistics.fmean(usage.cpu_seconds for usage, _ in works)
        most_calls = max(calls for _, calls in works)
        run_mb = statistics.fmean(usage.peak_mb for usage in runs)
        work_mb = statistics.fmean(usage.peak_mb for usage, _ in works)
        print(f"{name}: run takes {run_seconds / FILED * 1000:.4f} ms of CPU a job, in {run_mb:.1f} MB")
        print(f"{name}: work takes {work_seconds / QUEUED * 1000:.4f} ms of CPU a job, in {work_mb:.1f} MB")
        print(f"{name}: work makes {most_calls / QUEUED:.3f} SQS calls a job")


def first_request(folder: Path) -> None:
    """With no limit, since a worker under --share waits one gap before its first request."""
    waits = []
    with emulator(folder) as aws, socket.create_server(("127.0.0.1", 0)) as api:
        flags = f"--queue jobs --base-url http://127.0.0.1:{api.getsockname()[1]} --rate unlimited".split()
        for _ in range(7):
            aws.enqueue(job_lines(1))
            began = time.time()
            with running(
                [DRAINER, "work", *flags, "--poll-wait", "1s", "--out", "none"],
                folder / "log",
                {"AWS_ENDPOINT_URL": aws.url},
            ):
                with api.accept()[0] as connection:
                    connection.recv(4096)
                    waits.append(time.time() - began)
                    connection.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
    print(f"work: the first request {statistics.median(waits) * 1000:.0f} ms after starting")


def tenants(folder: Path) -> None:
    count = 1_000_000
    plain = job_lines(count)
    sorted_by_tenant = [f'{line[:-1]}, "tenant": "t{job // 100}"}}' for job, line in enumerate(plain)]
    with nginx(folder) as url:
        none = drain_file(folder, plain, url, "--rate", "unlimited")
        many = drain_file(folder, sorted_by_tenant, url, "--rate", "unlimited", "--tenant-rate", "5/s")
    print(
        f"{count:,} jobs of 10,000 tenants: {many.peak_mb:.0f} MB, {many.cpu_seconds / count * 1000:.3f} "
        f"ms of CPU a job, {many.cpu_seconds / none.cpu_seconds:.2f} times a job with no tenant"
    )


def http2_file(folder: Path) -> None:
    """The time is the whole command's, with its start and its handshakes."""
    size, port, saved = 8 * 2**20, free_port(), folder / "saved"
    (folder / "files").mkdir()
    (folder / "files" / "source").write_bytes(bytes(size))
    job = json.dumps({"id": "file", "url": "/files/source"})
    with nginx_over_tls(folder, "HTTP/2", [port]) as certificate:
        url = f"https://127.0.0.1:{relay_to(port)}"
        for slots in (10, 1000):
            flags = ("--rate", "unlimited", "--concurrency", slots, "--ca-cert", certificate)
            usage = drain_file(folder, [job], url, *flags, "--save", saved / str(slots) / "{id}")
            if (saved / str(slots) / "file").stat().st_size != size:
                raise RuntimeError("the file is not whole")
            print(f"one 8 MiB file at 100 ms over HTTP/2, with {slots:,} slots: {usage.seconds:.1f} s")


def median_waits(urls: Mapping[str, str]) -> dict[str, float]:
    """Seconds for one call at a time. The URLs take turns, so that each meets the same noise."""
    connections = {
        name: http.client.HTTPConnection(url.removeprefix("http://")) for name, url in urls.items()
    }
    waits = {name: list[float]() for name in urls}
    for _ in range(5000):
        for name, connection in connections.items():
            began = time.perf_counter()
            connection.request("GET", "/")
            body = connection.getresponse().read()
            waits[name].append(time.perf_counter() - began)
            if json.loads(body) != {"ok": True}:
                raise RuntimeError(f"{name} answered {body!r}")
    return {name: statistics.median(seconds) for name, seconds in waits.items()}


def proxy(folder: Path) -> None:
    calls, rounds, ports = 50_000, 3, {"nginx": free_port(), "drainer": free_port()}
    urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
    spent = {name: list[float]() for name in ports}
    (folder / "front").mkdir()
    with nginx(folder) as api:
        site = REVERSE_PROXY.format(api=api.removeprefix("http://"), port=ports["nginx"])
        flags = ["--base-url", api, "--rate", "unlimited", "--listen", f"127.0.0.1:{ports['drainer']}"]
        with (
            nginx_serving(folder / "front", site, ports["nginx"]) as theirs,
            running([DRAINER, "proxy", *flags], folder / "proxy.log") as ours,
        ):
            wait_for("the proxy", lambda: is_listening(ports["drainer"]))
            for name, process in [("nginx", theirs), ("drainer", ours)] * rounds:
                before = cpu_seconds(process)
                measure(folder, [RELEASE / "bare-loop", f"{urls[name]}/logged", calls, 100])
                spent[name].append((cpu_seconds(process) - before) / calls)
            waits = median_waits(urls | {"direct": api})
    if (served := len(access_log(folder))) != calls * rounds * len(ports):
        raise RuntimeError(f"the API saw {served:,} calls")
    cpu = {name: statistics.median(seconds) for name, seconds in spent.items()}
    for name in ports:
        print(
            f"{name} as a proxy: {cpu[name] * 1000:.3f} ms of CPU a call, {cpu[name] / cpu['nginx']:.1f} "
            f"times nginx's; {(waits[name] - waits['direct']) * 1000:.3f} ms added at the median"
        )


def idle(folder: Path) -> None:
    with emulator(folder) as aws:
        args = [
            DRAINER,
            "work",
            "--queue",
            "jobs",
            "--base-url",
            aws.url,
            "--rate",
            "10/s",
            "--table",
            "limits",
            "--out",
            "none",
        ]
        with running(args, folder / "log", {"AWS_ENDPOINT_URL": aws.url}) as worker:
            time.sleep(3)
            before = cpu_seconds(worker)
            time.sleep(60)
            print(f"idle work, with a table: {(cpu_seconds(worker) - before) / 60:.3%} of a core")
