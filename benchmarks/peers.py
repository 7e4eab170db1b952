"""The other durable stores, each with its default settings and the same four operations."""

import asyncio

from agents import SQLiteSession
from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.sqlite import SqliteSaver

from benchmarks.workloads import items

_loop = asyncio.new_event_loop()


def run(awaitable):
    return _loop.run_until_complete(asyncio.ensure_future(awaitable, loop=_loop))


class AgentsSQLite:
    name = "SQLiteSession"

    def __init__(self, directory, messages):
        self.path = directory / "agents.db"
        self.session = SQLiteSession("chat", self.path)
        run(self.session.add_items(items(messages)))

    def turn(self, text):
        return run(sdk_turn(self.session, text))

    def request(self, text):
        return self._opened(lambda session: sdk_turn(session, text))

    def reopen(self):
        return self._opened(lambda session: session.get_items())

    def _opened(self, use):
        session = SQLiteSession("chat", self.path)
        try:
            return run(use(session))
        finally:
            session.close()


async def sdk_turn(session, text):
    await session.add_items([{"role": "user", "content": text}])
    return await session.get_items()


class Chat(Aggregate):
    def __init__(self):
        self.messages = []

    @event("Said")
    def say(self, text):
        self.messages.append(text)


class PlainAggregate:
    name = "plain aggregate"

    def __init__(self, directory, messages):
        path = str(directory / "plain.db")
        self.env = {"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": path}
        self.application = Application(self.env)
        self.chat = Chat()
        for text in messages:
            self.chat.say(text)
        self.application.save(self.chat)

    def append(self, chat, text):
        chat.say(text)
        self.application.save(chat)

    def turn(self, text):
        self.append(self.chat, text)
        return "\n\n".join(self.chat.messages)

    def reopen(self):
        with Application(self.env) as application:
            chat = application.repository.get(self.chat.id)
            return chat, "\n\n".join(chat.messages)


class LangGraphSQLite:
    """Its checkpointer alone, with no graph: a turn reads the messages and stores them again."""

    name = "LangGraph SQLite"

    def __init__(self, directory, messages):
        self.path = str(directory / "langgraph.db")
        self.config = {"configurable": {"thread_id": "chat", "checkpoint_ns": ""}}
        self._connection = SqliteSaver.from_conn_string(self.path)
        self.saver = self._connection.__enter__()
        self._put(items(messages))

    def turn(self, text):
        return self._put([*self._messages(self.saver), {"role": "user", "content": text}])

    def reopen(self):
        with SqliteSaver.from_conn_string(self.path) as saver:
            return self._messages(saver)

    def _messages(self, saver):
        return saver.get_tuple(self.config).checkpoint["channel_values"]["messages"]

    def _put(self, messages):
        checkpoint = empty_checkpoint()
        checkpoint["channel_values"] = {"messages": messages}
        self.saver.put(self.config, checkpoint, {}, {})
        return messages
