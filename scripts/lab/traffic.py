"""What the soak asks of the API: jobs, and an app's own calls through the proxy."""

import http.client
import itertools
import json
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from urllib.parse import urlencode

TENANTS, CALLERS, RECORDS = 5, 4, 8


def tenant_of(number: int) -> dict[str, str]:
    """One job or call in four has a tenant."""
    return {} if number % 4 else {"tenant": f"t{number // 4 % TENANTS}"}


def pages_of(job: int) -> int:
    return 1 if job % 21 else 3


def method_of(job: int) -> str:
    return "POST" if job % 5 == 1 else "PUT" if job % 20 == 2 else "GET"


def record_of(job: int) -> str:
    """Three PUTs in a row go to one record, so that they race."""
    return f"/records/{job // 60 % RECORDS}"


def job_line(job: int) -> str:
    """A write's body holds its job's number, which is also a PUT's version."""
    if (method := method_of(job)) != "GET":
        url = record_of(job) if method == "PUT" else f"/orders?{urlencode(tenant_of(job))}"
        return json.dumps({"id": job, "method": method, "url": url, "body": {"job": job}, **tenant_of(job)})
    query = urlencode({"pages": pages_of(job), **tenant_of(job)})
    return json.dumps({"id": job, "url": f"/{job}?{query}", **tenant_of(job)})


class App:
    """Calls the proxy from a few threads, and notes each path's status, or 0 for no whole reply."""

    def __init__(self, port: int) -> None:
        self.port, self.numbers = port, itertools.count()
        self.statuses: dict[str, int] = {}

    def call(self) -> None:
        number = next(self.numbers)
        path, tenant = f"/app/{number}", tenant_of(number)
        headers = {"X-Drainer-Tenant": tenant["tenant"]} if tenant else {}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=40)) as connection:
            try:
                connection.request("GET", f"{path}?{urlencode(tenant)}", headers=headers)
                with connection.getresponse() as reply:
                    # A dripped reply is not a served one, and neither it nor an endless one ends.
                    self.statuses[path] = reply.status if reply.length is not None else 0
                    reply.read(min(reply.length or 0, 100))
            except (OSError, http.client.HTTPException):
                self.statuses[path] = 0

    @contextmanager
    def calling(self) -> Iterator[None]:
        stop = threading.Event()

        def keep_calling() -> None:
            while not stop.wait(0.1):
                self.call()

        callers = [threading.Thread(target=keep_calling) for _ in range(CALLERS)]
        for caller in callers:
            caller.start()
        try:
            yield
        finally:
            stop.set()
            for caller in callers:
                caller.join()
