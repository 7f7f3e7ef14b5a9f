"""A bench of how CPU grows with size. Ten times the size should cost at most about ten times as much."""

import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp

from gauge import measure, nginx
from rig import DRAINER, Handler, Json, Server

BULK = ("--bulk", 100, "--row-as-body")


def cpu_for(folder: Path, rows: list[Json], url: str, template: str, *flags: object, dead: int = 0) -> float:
    """The seconds of CPU that `run` uses for a CSV of these rows, each of which must end as expected."""
    folder = Path(mkdtemp(dir=folder))
    table, out = folder / "rows.csv", folder / "out"
    lines = [",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows)]
    table.write_text("\n".join(lines))
    sent = ("--base-url", url, "--url-template", template, "--rate", "unlimited")
    usage = measure(folder, [DRAINER, "run", table, *sent, "--out", out, *flags], code=1 if dead else 0)
    outcomes = Counter(json.loads(line)["outcome"] for line in out.open())
    if outcomes != Counter(done=len(rows) - dead, dead=dead):
        raise RuntimeError(f"{len(rows):,} rows, of which {dead:,} are bad, ended as {dict(outcomes)}")
    return usage.cpu_seconds


def bulk_api(outage: float = 0) -> str:
    """Echoes each request, unless it has a bad row, or comes within `outage` seconds of the first."""
    arrivals = list[float]()

    class Api(Handler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            arrivals.append(time.monotonic())
            if arrivals[-1] - arrivals[0] < outage:
                self.reply(503, b"{}")
            elif b'"bad"' in body:
                self.reply(400, b"{}")
            else:
                self.reply(200, body)

    return Server(Api).url


def report(name: str, cost: Callable[[int], float], size: int) -> None:
    small, large = cost(size), cost(10 * size)
    print(
        f"{name}: {small:.3f} s of CPU for {size:,} and {large:.3f} s for {10 * size:,}, "
        f"{large / small:.1f} times as much",
        flush=True,
    )


def widths(folder: Path, url: str, width: int, count: int) -> None:
    """The number of rows stays the same, and a row or a reply has just the fields that are named."""

    def fields(size: int) -> Json:
        return {f"c{n}": "x" for n in range(size)}

    def rows(size: int) -> list[Json]:
        return [{"id": n} | fields(size) for n in range(count)]

    def columns(size: int) -> float:
        body = json.dumps({name: f"{{{name}}}" for name in fields(size)})
        return cpu_for(folder, rows(size), url, "/{id}", "--body-template", body)

    def conditions(size: int) -> float:
        return cpu_for(folder, rows(size), url, "/{id}", *(f"--where={name}=x" for name in fields(size)))

    def selected(size: int) -> float:
        (folder / "files").mkdir(exist_ok=True)
        (folder / "files" / "reply").write_text(json.dumps(fields(size)))
        flags = (f"--select={name}=/{name}" for name in fields(size))
        return cpu_for(folder, rows(0), url, "/files/reply?id={id}", *flags)

    report(f"columns named by a template, in {count:,} rows", columns, width)
    report(f"--where conditions, on {count:,} rows", conditions, width)
    report(f"--select fields, of {count:,} replies", selected, width)


def lengths(folder: Path, url: str, count: int) -> None:
    echoed = (*BULK, "--bulk-reply", "/")

    def rows(size: int) -> list[Json]:
        return [{"id": n, "pair": n // 2} for n in range(size)]

    def apart(size: int) -> float:
        return cpu_for(folder, rows(size), url, "/{id}", *BULK, "--bulk-reply", "none")

    def paired(size: int) -> float:
        return cpu_for(folder, rows(size), bulk_api(), "/users", *echoed, "--bulk-key", "/pair")

    def refused(size: int) -> float:
        mixed = [{"id": n, "kind": "bad" if n % 10 in (2, 5, 9) else "good"} for n in range(size)]
        dead = sum(row["kind"] == "bad" for row in mixed)
        return cpu_for(folder, mixed, bulk_api(), "/users", *echoed, dead=dead)

    def delayed(size: int) -> float:
        return cpu_for(folder, rows(size), bulk_api(outage=3), "/users", *echoed)

    report("bulk rows, each with its own URL", apart, count)
    report("bulk rows, in pairs with one --bulk-key", paired, count)
    report("bulk rows, 30% of them bad", refused, count)
    report("bulk rows, after 3 s of 503s", delayed, count)


def growth(folder: Path, width: int = 100, wide_rows: int = 500, bulk_rows: int = 3000) -> None:
    with nginx(folder) as url:
        widths(folder, url, width, wide_rows)
        lengths(folder, url, bulk_rows)
