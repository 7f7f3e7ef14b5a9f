"""An API that misbehaves, and a way to the emulator that fails."""

import gzip
import json
import random
import socket
import struct
import time
from collections import Counter

from rig import Aws, Handler, Json, Server

SO_TIMESTAMPNS = 35
BOMB = gzip.compress(bytes(200_000_000), 6)


class World:
    """What is going wrong at the moment, and what has been seen."""

    def __init__(self, seed: int, aws: Aws) -> None:
        self.draw, self.aws = random.Random(seed), aws
        # When each of "storm", "AmazonSQS" and "DynamoDB_20120810" stops being in trouble.
        self.troubles: dict[str, float] = {}
        self.arrivals: list[float] = []
        self.served: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()

    def in_trouble(self, name: str) -> bool:
        return time.time() < self.troubles.get(name, 0)

    def chance(self, fault: str, odds: float) -> bool:
        happens = self.draw.random() < odds
        self.faults[fault] += happens
        return happens


def api(world: World) -> Server:
    class Api(Handler):
        def handle_one_request(self) -> None:
            # When the kernel took the request in, so that this process's own delays do not count.
            _, notes, _, _ = self.connection.recvmsg(1, socket.CMSG_SPACE(16), socket.MSG_PEEK)
            seconds, nanos = struct.unpack("qq", notes[0][2]) if notes else (time.time(), 0)
            self.arrived = seconds + nanos / 1e9
            super().handle_one_request()

        def do_GET(self) -> None:
            world.arrivals.append(self.arrived)
            if world.in_trouble("storm"):
                self.reply(429, b"{}", {"Retry-After": "1"})
            elif world.chance("connection reset", 0.005):
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.close_connection = True
                self.connection.close()
            elif world.chance("dripped reply", 0.002):
                self.stream(b"x", pause=0.5)
            else:
                time.sleep(world.draw.uniform(0, 0.4))
                world.served[self.path] += 1
                if world.chance("endless reply", 0.001):
                    self.stream(b"x" * 65536, pause=0)
                elif world.chance("gzip bomb", 0.001):
                    self.reply(200, BOMB, {"Content-Encoding": "gzip"})
                else:
                    self.reply(200, b"{}")

        def stream(self, piece: bytes, pause: float) -> None:
            """Ends only when the client hangs up."""
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                self.wfile.write(piece)
                time.sleep(pause)

    server = Server(Api)
    server.socket.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    return server


def link(world: World) -> Server:
    class Link(Handler):
        def do_POST(self) -> None:
            target = self.headers["X-Amz-Target"]
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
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
