"""The body of scripts/demo-fleet: an emulator, three workers and one batch."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NoReturn

import rig

WORKERS = 3
QUEUE = ["--queue", "jobs"]
BATCH = [*QUEUE, "--batch", "demo"]
COLUMNS = {"--id-column", "--cost-column", "--tenant-column"}
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
# These settings name parts of a real fleet, which the emulator does not have.
PLACES = "QUEUE DLQ URGENT_QUEUE RESULTS_QUEUE TABLE BUDGET SHARE SERVICE MIN_TASKS MAX_TASKS OUT STATE BIN"


def say(text: str) -> None:
    # After SIGHUP there is no terminal, and the clean-up must still go on.
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def fail(problem: str, code: int = 3) -> NoReturn:
    say(f"error: {problem}")
    sys.exit(code)


def ignore_signals() -> None:
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)


def interrupted(*_: object) -> NoReturn:
    ignore_signals()
    say("\nStopping.")
    sys.exit(3)


def isolate(port: int, keeps_settings: bool) -> None:
    """Leaves no child a way to a real AWS account: no key, no profile, and no other endpoint."""
    settings = [f"DRAINER_{name}" for name in PLACES.split()] if keeps_settings else ["DRAINER_"]
    for name in list(os.environ):
        if name.startswith(("AWS_", "ECS_", *settings)):
            del os.environ[name]
    direct = ",".join(filter(None, [os.environ.get("NO_PROXY") or os.environ.get("no_proxy"), "127.0.0.1"]))
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        NO_PROXY=direct,
        no_proxy=direct,
    )
    # So that the workers stop promptly.
    os.environ.setdefault("DRAINER_POLL_WAIT", "1s")
    os.environ.setdefault("DRAINER_GRACE", "10s")


@contextmanager
def running(
    args: Sequence[str], output: IO[bytes] | None = None, env: dict[str, str] | None = None
) -> Iterator[rig.Process]:
    # Ctrl-C must reach this script alone, or the emulator would stop before the workers.
    process = subprocess.Popen(args, stdout=output, stderr=output, env=env, start_new_session=True)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Fleet:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.servers: dict[str, rig.Process] = {}

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def start(self, stack: ExitStack, name: str, args: list[str], env: dict[str, str] | None = None) -> None:
        with (self.folder / f"{name}.log").open("wb") as log:
            self.servers[name] = stack.enter_context(running(args, log, env))

    def is_up(self) -> bool:
        """Ends the demo if a server has ended, since the batch might then never end."""
        for name, process in self.servers.items():
            if process.poll() is not None:
                last = "\n".join(self.log(name).splitlines()[-20:])
                fail(f"{name} stopped:\n{last}", 2 if process.returncode == 2 else 3)
        return True

    def start_emulator(self, stack: ExitStack, port: int) -> None:
        env = rig.emulator_settings(port) | {"HOME": str(self.folder), "TMPDIR": str(self.folder)}
        self.start(stack, "the emulator", rig.EMULATOR, env)
        rig.wait_for("the emulator", lambda: self.is_up() and rig.is_listening(port))
        aws = rig.Aws(port)
        aws.s3("PUT", "results")
        tags = {"drainer:table": "limits", "drainer:results": "s3://results/jobs"}
        aws.call("AmazonSQS.TagQueue", {"QueueUrl": aws.queue, "Tags": tags})
        say(f"The emulator at {aws.url} has a queue, a dead-letter queue, a table and a bucket.")

    def start_api(self, stack: ExitStack) -> list[str]:
        """Returns the sample's file and flags."""
        jobs = str(self.folder / "jobs.txt")
        count = os.environ.get("DEMO_JOBS") or "1000"
        self.start(stack, "the API", [rig.DRAINER, "demo-api", jobs, "--jobs", count])
        rig.wait_for("the API", lambda: self.is_up() and re.match(r"http\S+\n", self.log("the API")))
        url = self.log("the API").splitlines()[0]
        say(f"The API at {url} allows 50 requests a second.")
        return [jobs, "--base-url", url, "--rate", "50/s", "--concurrency", "60"]

    def drain(self, flags: list[str]) -> int:
        with ExitStack() as stack:
            for number in range(1, WORKERS + 1):
                health = ["--health-socket", f"demo-{os.getpid()}-{number}"]
                self.start(stack, f"worker {number}", [rig.DRAINER, "work", *QUEUE, *health, *flags])
            stack.callback(self.stop_workers)
            say(f"{WORKERS} workers share the limit.\n")
            with (self.folder / "wait.log").open("wb") as log:
                waiting = stack.enter_context(running([rig.DRAINER, "wait", *BATCH], log))
            # Time for a worker to refuse its flags, and for the first look to show the fleet.
            time.sleep(1)
            self.is_up()
            with running([rig.DRAINER, "status", *BATCH, "--watch"]):
                while waiting.poll() is None and self.is_up():
                    time.sleep(0.1)
                # Time for one more look, so that the last one shows the end.
                time.sleep(2)
        if waiting.returncode not in (0, 1):
            fail(f"the batch did not finish:\n{self.log('wait')}")
        return waiting.returncode

    def stop_workers(self) -> None:
        """All at once, so that none starts jobs while another is waited for."""
        workers = [process for name, process in self.servers.items() if name.startswith("worker")]
        for worker in workers:
            worker.terminate()
        with suppress(subprocess.TimeoutExpired):
            for worker in workers:
                worker.wait(20)


def save_results(path: Path, is_finished: bool) -> None:
    found = subprocess.run([rig.DRAINER, "results", *BATCH], capture_output=True, start_new_session=True)
    if found.stdout:
        path.write_bytes(found.stdout)
        say(f"The results are in {path}")
    if found.returncode and is_finished:
        fail(f"cannot read the results:\n{found.stderr.decode()}")
    if found.returncode:
        # What stopped the batch decides the exit code.
        say(found.stderr.decode().strip())


def divide(flags: list[str]) -> tuple[list[str], list[str]]:
    """The flags that name a table's columns, which are for `enqueue`, and the rest."""
    columns, rest, words = list[str](), list[str](), iter(flags)
    for word in words:
        if word.split("=")[0] in COLUMNS:
            columns += [word] if "=" in word else [word, next(words, "")]
        else:
            rest.append(word)
    return columns, rest


def main(args: list[str]) -> int:
    if not shutil.which(rig.DRAINER):
        fail(f"there is no binary at {rig.DRAINER}", 2)
    given = {flag.split("=")[0] for flag in args[1:]}
    for flag in given & {"--queue", "--table", "--out"}:
        fail(f"the demo sets {flag} itself; see scripts/demo-fleet --help", 2)
    results = Path(os.environ["DEMO_RESULTS"])
    results.parent.mkdir(parents=True, exist_ok=True)
    port = rig.free_port()
    isolate(port, keeps_settings=bool(args))
    for number in SIGNALS:
        signal.signal(number, interrupted)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        fleet = Fleet(Path(folder))
        fleet.start_emulator(stack, port)
        jobs, *flags = args or fleet.start_api(stack)
        opaque = ["--opaque"] if given & {"--exec", "--forward"} else []
        columns, flags = divide(flags) if opaque and "--messages" not in given else ([], flags)
        with running([rig.DRAINER, "enqueue", jobs, *BATCH, *opaque, *columns]) as enqueue:
            if enqueue.wait():
                return enqueue.returncode
        is_finished = False
        try:
            code = fleet.drain(flags)
            is_finished = True
            say("\n" + fleet.log("wait").strip())
            if code:
                subprocess.run([rig.DRAINER, "dlq", "list", *QUEUE])
        finally:
            # The emulator forgets everything, so even a stopped batch's results are saved first.
            ignore_signals()
            save_results(results, is_finished)
        if api := fleet.servers.get("the API"):
            api.terminate()
            api.wait(20)
            say("\n".join(fleet.log("the API").splitlines()[1:]))
        return code


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except OSError as error:
        fail(str(error))
