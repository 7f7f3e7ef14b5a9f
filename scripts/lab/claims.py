"""A distant table that keeps the claims on writes itself, since the emulator is too slow for a fleet."""

import asyncio
import json
import threading
from contextlib import closing, suppress

from rig import Aws, Json, free_port, is_listening, wait_for

CONFLICT = "com.amazonaws.dynamodb.v20120810#ConditionalCheckFailedException"


def swap(items: dict[str, Json], request: Json) -> tuple[int, Json]:
    """Knows one update: it sets each value under its own name, if the item's `rev` is the one expected."""
    key, values = request["Key"]["pk"]["S"], request["ExpressionAttributeValues"]
    old = items.get(key, {})
    if old.get("rev") != values.pop(":expected", None):
        return 400, {"__type": CONFLICT, "Item": old}
    items[key] = request["Key"] | {name.removeprefix(":"): value for name, value in values.items()}
    return 200, {"Attributes": items[key]}


def distant_table(aws: Aws, round_trip: float) -> str:
    """Its URL. Every other call goes on to the emulator. It lasts as long as this process."""
    port, items = free_port(), dict[str, Json]()

    async def answer(target: str, body: bytes) -> tuple[int, bytes]:
        await asyncio.sleep(round_trip)
        if b'"write#' not in body:
            return await asyncio.to_thread(aws.post, target, body)
        if target.endswith("UpdateItem"):
            status, reply = swap(items, json.loads(body))
            return status, json.dumps(reply).encode()
        keys = [key["pk"]["S"] for key in json.loads(body)["RequestItems"]["limits"]["Keys"]]
        return 200, json.dumps(
            {"Responses": {"limits": [items[key] for key in keys if key in items]}}
        ).encode()

    async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            while True:
                lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()[1:-1]
                headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
                request = await reader.readexactly(int(headers["content-length"]))
                status, body = await answer(headers["x-amz-target"], request)
                writer.write(b"HTTP/1.1 %d \r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body))

    async def serve() -> None:
        await (await asyncio.start_server(talk, "127.0.0.1", port, backlog=1024)).serve_forever()

    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    wait_for("the table", lambda: is_listening(port))
    return f"http://127.0.0.1:{port}"
