"""A worker for `test_chaos`. It adds a line to a file for each acknowledged write."""

import random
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


def run(url, acknowledgements):
    def acknowledge(*words):
        with open(acknowledgements, "a") as file:
            file.write(f"{' '.join(words)}\n")

    def write(session):
        text = uuid4().hex
        session.create_box("Work", BoxOwner.KENNEDY, text)
        acknowledge("wrote", session.id, text)

    def answer(command):
        id = command.conversation_id
        with suppress(ConflictError, NotFoundError), history.processing(command.id):
            if history.get(id).phase == "active":
                with history.open_session(id) as session:
                    write(session)
                history.request_ingress(id)

    history = None
    while history is None:
        time.sleep(0.05)
        with suppress(StorageError):
            history = SessionHistory.open(url, retry_policy=RetryPolicy(20, timedelta(0)))
    ingress = IngressWorker(history, lambda job: write(job.session))
    while True:
        with suppress(StorageError):
            while result := ingress.step():
                if result.receipt:
                    acknowledge("completed", result.session_id, result.receipt.session_object_id)
            commands = history.claimable_commands()
            for command in random.sample(commands, min(len(commands), 5)):
                answer(command)
        time.sleep(0.2)
