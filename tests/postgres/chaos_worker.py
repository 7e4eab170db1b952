"""A worker for `test_chaos`. It prints a line for each write that was acknowledged to it."""

import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from uuid import uuid4

from kcode_session_history import (
    ConflictError,
    IngressWorker,
    NotFoundError,
    RetryPolicy,
    SessionHistory,
    StorageError,
)
from kcode_session_history.chatend import BoxOwner


def acknowledge(*words):
    os.write(1, f"{' '.join(words)}\n".encode())


def write(session):
    text = uuid4().hex
    session.create_box("Work", BoxOwner.KENNEDY, text)
    acknowledge("wrote", session.id, text)


def answer(history, command):
    id = command.conversation_id
    with history.processing(command.id):
        if history.get(id).phase == "active":
            with history.open_session(id) as session:
                write(session)
            history.request_ingress(id)


def work(history):
    ingress = IngressWorker(history, lambda job: write(job.session))
    while True:
        with suppress(StorageError, ConflictError, NotFoundError):
            if result := ingress.step():
                if result.receipt:
                    acknowledge("completed", result.session_id, result.receipt.session_object_id)
                continue
            if commands := history.claimable_commands():
                answer(history, commands[os.getpid() % len(commands)])
                continue
        time.sleep(0.02)


if __name__ == "__main__":
    while True:
        with suppress(StorageError):
            work(SessionHistory.open(sys.argv[1], retry_policy=RetryPolicy(delay=timedelta(0))))
        time.sleep(0.05)
