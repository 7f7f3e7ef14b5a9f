"""What the benches share: nginx as the API, and what a command uses."""

import os
import resource
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from distant import self_signed
from rig import (
    DRAINER,
    RELEASE,
    Process,
    free_port,
    is_listening,
    running,
    start,
    status_of,
    wait_for,
)

LAST_RELEASE = "db457d6"
NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log {folder}/nginx.err;
events {{ worker_connections 10000; }}
http {{
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  keepalive_requests 10000000; access_log off;
  {site}
}}
"""
API = """
log_format times '$msec $status';
limit_req_zone $server_port zone=strict:1m rate=10r/s;
limit_req_zone $server_port zone=fast:1m rate=500r/s;
server {{
  listen 127.0.0.1:{port};
  location / {{ return 200 '{{"ok": true}}'; }}
  location /logged {{ access_log {folder}/access.log times buffer=1m; return 200 '{{"ok": true}}'; }}
  location /strict {{ limit_req zone=strict; access_log {folder}/access.log times; empty_gif; }}
  location /fast {{ limit_req zone=fast burst=10 nodelay; access_log {folder}/access.log times; empty_gif; }}
  location /files {{ root {folder}; sendfile on; }}
}}
"""
# It ends a connection after 1,000 requests, as nginx does by default.
TLS_API = """
log_format times '$msec $server_port';
server {{
  {listens}
  ssl_certificate {certificate}; ssl_certificate_key {key}; ssl_protocols TLSv1.3;
  keepalive_requests 1000;
  location / {{ access_log {folder}/access.log times buffer=1m; return 200 '{{"ok": true}}'; }}
  location /files {{ root {folder}; }}
}}
"""
PROTOCOLS = {"HTTP/1": "ssl", "HTTP/2": "ssl http2"}


@dataclass
class Usage:
    seconds: float
    cpu_seconds: float
    peak_mb: float


@contextmanager
def nginx_serving(folder: Path, site: str, port: int) -> Iterator[Process]:
    config = folder / "nginx.conf"
    config.write_text(NGINX.format(folder=folder, site=site))
    with running(["nginx", "-e", folder / "nginx.err", "-c", config], folder / "nginx.out") as process:
        wait_for("nginx", lambda: is_listening(port))
        yield process


@contextmanager
def nginx(folder: Path) -> Iterator[str]:
    """An API that answers at once, and its URL."""
    port = free_port()
    (folder / "access.log").write_text("")
    with nginx_serving(folder, API.format(folder=folder, port=port), port):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def nginx_over_tls(folder: Path, protocol: str, ports: Sequence[int]) -> Iterator[Path]:
    """An API on each port, and their certificate. Its log has ports in place of statuses."""
    certificate, key = self_signed(folder)
    listens = " ".join(f"listen 127.0.0.1:{port} {PROTOCOLS[protocol]};\n" for port in ports)
    (folder / "access.log").write_text("")
    site = TLS_API.format(folder=folder, listens=listens, certificate=certificate, key=key)
    with nginx_serving(folder, site, ports[-1]):
        yield certificate


def allow_many_files() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def build_last_release() -> Path:
    source = RELEASE.parent / LAST_RELEASE
    source.mkdir(exist_ok=True)
    archive = subprocess.run(["git", "archive", LAST_RELEASE], check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    subprocess.run(["cargo", "build", "--release", "--locked", "--target-dir", "."], cwd=source, check=True)
    return source / "release" / "drainer"


def cpu_seconds(process: Process) -> float:
    """What the threads of a running process have used so far."""
    stats = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(stat.read_text().split()[0]) for stat in stats) / 1e9


def access_log(folder: Path) -> list[tuple[float, int]]:
    return [(float(at), int(status)) for at, status in map(str.split, (folder / "access.log").open())]


def measure(
    folder: Path,
    args: Sequence[object],
    env: Mapping[str, str] = {},
    look: Callable[[float], None] = lambda resident: None,
    code: int = 0,
) -> Usage:
    """Runs a command, which must exit with `code`. Not by rusage for memory: that starts from ours."""
    began, peak, process = time.time(), 0.0, start(args, folder / "log", env)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        peak = max(peak, status_of(process, "VmHWM"))
        look(status_of(process, "VmRSS"))
        time.sleep(0.02)
    process.returncode = os.waitstatus_to_exitcode(ended[1])
    if process.returncode != code:
        raise RuntimeError((folder / "log").read_text()[-2000:])
    return Usage(time.time() - began, ended[2].ru_utime + ended[2].ru_stime, peak)


def job_lines(count: int, method: str = "GET") -> list[str]:
    """Each has a URL of its own, so no write waits for another."""
    write = "" if method == "GET" else f', "method": "{method}", "body": {{"plan": "pro"}}'
    return [f'{{"id": "j{job}", "url": "/jobs/{job}"{write}}}' for job in range(count)]


def drain_file(
    folder: Path,
    jobs: int | list[str],
    url: str,
    *flags: object,
    env: Mapping[str, str] = {},
    look: Callable[[float], None] = lambda resident: None,
    binary: object = DRAINER,
) -> Usage:
    (folder / "jobs").write_text("\n".join(job_lines(jobs) if isinstance(jobs, int) else jobs))
    for old in [*folder.glob("jobs.drainer*"), *folder.glob("out")]:
        old.unlink()
    return measure(
        folder,
        [binary, "run", folder / "jobs", "--base-url", url, "--out", folder / "out", *flags],
        env,
        look,
    )
