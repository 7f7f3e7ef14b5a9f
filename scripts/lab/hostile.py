"""An API that misbehaves, and a way to the emulator that fails."""

import gzip
import json
import random
import socket
import struct
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import distant
from rig import Aws, Handler, Json, Server

BOMB = gzip.compress(bytes(200_000_000), 6)


class World:
    """What is going wrong at the moment, and what has been seen."""

    def __init__(self, seed: int, aws: Aws) -> None:
        self.draw, self.aws = random.Random(seed), aws
        # When each of "storm", "AmazonSQS" and "DynamoDB_20120810" stops being in trouble.
        self.troubles: dict[str, float] = {}
        self.arrivals: list[float] = []
        self.tenants_arrivals: defaultdict[str, list[float]] = defaultdict(list)
        # By path and page.
        self.served: Counter[tuple[str, int]] = Counter()
        # The paths that got a reply of over --max-body.
        self.oversized: set[str] = set()
        # By job: how often each POST took effect, the POSTs not yet answered, and the writes answered badly.
        self.posted: Counter[int] = Counter()
        self.open_posts: set[int] = set()
        self.spoiled: set[int] = set()
        # The versions that each record took, in order.
        self.records: defaultdict[str, list[int]] = defaultdict(list)
        # The API then answers every write that it takes.
        self.is_deploying = False
        self.faults: Counter[str] = Counter()
        self.aws_calls: Counter[str] = Counter()

    def in_trouble(self, name: str) -> bool:
        return time.time() < self.troubles.get(name, 0)

    def chance(self, fault: str, odds: float) -> bool:
        happens = self.draw.random() < odds
        self.faults[fault] += happens
        return happens


def api(world: World, folder: Path) -> distant.Server:
    """A request's query may name its `tenant`, how many `pages` there are, and which `page` it wants."""

    class Api(distant.Handler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            query = dict(parse_qsl(url.query))
            page, link = int(query.get("page", 1)), {}
            if page < int(query.get("pages", 1)):
                link = {"Link": f'<{url.path}?{urlencode(query | {"page": str(page + 1)})}>; rel="next"'}
            self.note_arrival()
            if world.in_trouble("storm"):
                self.reply(429, b"{}", {"Retry-After": "1"})
            elif world.chance("connection reset", 0.005):
                self.reset()
            elif world.chance("dripped reply", 0.002):
                self.stream(b"x", link, pause=0.5)
            else:
                time.sleep(world.draw.uniform(0, 0.4))
                world.served[url.path, page] += 1
                if world.chance("endless reply", 0.001):
                    world.oversized.add(url.path)
                    self.stream(b"x" * 65536, link, pause=0)
                elif world.chance("gzip bomb", 0.001):
                    world.oversized.add(url.path)
                    self.reply(200, BOMB, {"Content-Encoding": "gzip"} | link)
                else:
                    self.reply(200, b"{}", link)

        def do_POST(self) -> None:
            if (job := self.admit_write()) is not None:
                world.posted[job] += 1
                world.open_posts.add(job)
                try:
                    self.answer_write(job)
                finally:
                    world.open_posts.discard(job)

        def do_PUT(self) -> None:
            if (job := self.admit_write()) is not None:
                world.records[self.path].append(job)
                self.answer_write(job)

        def admit_write(self) -> int | None:
            """Its job, or None if it was refused."""
            self.note_arrival()
            job = int(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["job"])
            if world.in_trouble("storm"):
                self.reply(429, b"{}", {"Retry-After": "1"})
            elif world.chance("refused write", 0.02):
                self.reply(503, b"{}")
            else:
                return job
            return None

        def answer_write(self, job: int) -> None:
            time.sleep(world.draw.uniform(0, 0.4))
            if world.is_deploying or not world.chance("spoiled answer to a write", 0.02):
                self.reply(200, b"{}")
                return
            world.spoiled.add(job)
            match world.draw.choice(["reset", "gateway", "drip", "silence"]):
                case "reset":
                    self.reset()
                case "gateway":
                    self.reply(504, b"{}")
                case "drip":
                    self.stream(b"x", {}, pause=0.5)
                case "silence":
                    self.close_connection = True
                    self.rfile.read()

        def note_arrival(self) -> None:
            world.arrivals.append(self.arrived)
            if tenant := dict(parse_qsl(urlsplit(self.path).query)).get("tenant"):
                world.tenants_arrivals[tenant].append(self.arrived)

        def reset(self) -> None:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            self.connection.close()

        def stream(self, piece: bytes, headers: Mapping[str, str], pause: float) -> None:
            """Ends only when the client hangs up."""
            self.send_response(200)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            while True:
                self.wfile.write(piece)
                time.sleep(pause)

    return distant.Server(Api, folder)


def link(world: World) -> Server:
    class Link(Handler):
        def do_POST(self) -> None:
            target = self.headers["X-Amz-Target"]
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            world.aws_calls[target.split(".")[1]] += 1
            failed: list[Json] = []
            if len(request.get("Entries", [])) > 1 and world.chance("failed batch entry", 0.02):
                failed = [
                    {"Id": request["Entries"].pop()["Id"], "Code": "InternalError", "SenderFault": False}
                ]
            if target.endswith("ReceiveMessage") and world.chance("duplicate delivery", 0.005):
                request["VisibilityTimeout"] = 0
            # A black hole swallows the request, or only its reply.
            service = target.split(".")[0]
            is_lost = world.in_trouble(service)
            status, body = (0, b"") if is_lost else world.aws.post(target, json.dumps(request).encode())
            if is_lost or world.in_trouble(service):
                self.rfile.read()
                self.close_connection = True
                return
            if failed and status == 200:
                reply = json.loads(body)
                body = json.dumps(reply | {"Failed": reply.get("Failed", []) + failed}).encode()
            self.reply(status, body)

    return Server(Link)
