"""Runs ministack, corrected where it is known to differ from SQS. It takes the settings of `ministack`.

The rules are from LocalStack's recordings of single calls to AWS. Each entry of a batch gets the same.
They wrap private functions of the pinned version of ministack, so test_emulator.py checks each.
"""

import re
from collections.abc import Callable
from typing import Any

from ministack import app  # type: ignore[import-untyped]
from ministack.services import dynamodb, sqs  # type: ignore[import-untyped]

Json = dict[str, Any]
# Takes a request and its queue's URL.
Action = Callable[[Json, str], Json]

GROUP_ID = re.compile(r"[!-~]{1,128}")
UNKNOWN_HANDLE = "ReceiptHandleIsInvalid"
INVALID = "InvalidParameterValue"
GONE = "Message does not exist or is not available for visibility timeout change."

deleted: set[str] = set()


def checked_send(send: Action) -> Action:
    def act(request: Json, url: str) -> Json:
        for name, attribute in (request.get("MessageAttributes") or {}).items():
            text = attribute.get("StringValue") or ""
            if not text and not attribute.get("BinaryValue"):
                raise sqs._Err(INVALID, f"The attribute '{name}' is empty.")
            if sqs._INVALID_SQS_CHARS_RE.search(text):
                raise sqs._Err(INVALID, f"The attribute '{name}' holds a character that is not allowed.")
        group = request.get("MessageGroupId")
        if group is not None and not GROUP_ID.fullmatch(group):
            raise sqs._Err(INVALID, "MessageGroupId must be 1 to 128 letters, digits or punctuation marks.")
        return send(request, url)

    return act


def repeatable_delete(delete: Action) -> Action:
    def act(request: Json, url: str) -> Json:
        try:
            delete(request, url)
        except sqs._Err as error:
            if error.code != UNKNOWN_HANDLE or request["ReceiptHandle"] not in deleted:
                raise
        deleted.add(request["ReceiptHandle"])
        return {}

    return act


def checked_hide(hide: Action) -> Action:
    def act(request: Json, url: str) -> Json:
        try:
            return hide(request, url)
        except sqs._Err as error:
            if error.code == UNKNOWN_HANDLE and request["ReceiptHandle"] in deleted:
                raise sqs._Err(INVALID, GONE) from None
            raise

    return act


def handles(batch: Json) -> dict[str, str]:
    return {entry["Id"]: entry.get("ReceiptHandle", "") for entry in batch["Entries"]}


def repeatable_deletes(delete: Action) -> Action:
    def act(batch: Json, url: str) -> Json:
        reply, by_id = delete(batch, url), handles(batch)
        deleted.update(by_id[entry["Id"]] for entry in reply["Successful"])
        return {
            "Successful": [{"Id": id} for id, handle in by_id.items() if handle in deleted],
            "Failed": [entry for entry in reply["Failed"] if by_id[entry["Id"]] not in deleted],
        }

    return act


def checked_hides(hide: Action) -> Action:
    def act(batch: Json, url: str) -> Json:
        reply, by_id = hide(batch, url), handles(batch)
        for entry in reply["Failed"]:
            if by_id[entry["Id"]] in deleted:
                entry.update(Code=INVALID, Message=GONE)
        return reply

    return act


RULES = {
    "SendMessage": checked_send,
    "DeleteMessage": repeatable_delete,
    "DeleteMessageBatch": repeatable_deletes,
    "ChangeMessageVisibility": checked_hide,
    "ChangeMessageVisibilityBatch": checked_hides,
}


def main() -> None:
    for name, rule in RULES.items():
        sqs._HANDLERS[name] = rule(sqs._HANDLERS[name])
    # SendMessageBatch calls this for each entry.
    sqs._act_send_message = sqs._HANDLERS["SendMessage"]
    # It counts a table's items after every write, which slows a fleet as its claims pile up.
    dynamodb._update_counts = lambda table: table.update(ItemCount=len(table["items"]))
    app.main()


if __name__ == "__main__":
    main()
