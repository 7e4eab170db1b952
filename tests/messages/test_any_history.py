"""Whatever happens to a session, its requests are valid, and a replay gives the same ones."""

import json
import re
from contextlib import contextmanager
from itertools import pairwise
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from kcode_session_history import CapacityExceededError, SessionHistory
from kcode_session_history.chatend import BoxContent, BoxOwner
from kcode_session_history.infrastructure.memory.memory_store import MemoryStore
from kcode_session_history.testing import FakeClock, check_request
from tests.chatend import naive
from tests.messages import wire
from tests.messages.generated import Author
from tests.messages.wire import ANTHROPIC, FORMATS, RESPONSES, size_of

IMAGE_TOKENS = 100


def blocks_of(messages):
    for message in messages:
        content = message.get("content") or []
        for block in [wire.text(content)] if isinstance(content, str) else content:
            yield message["role"], block


def before_each_thinking(messages):
    """Map each signature to all that its thinking is bound to. Other thinking may be left out."""
    found, before = {}, []
    for role, block in blocks_of(messages):
        if block["type"] == "thinking":
            found[block["signature"]] = before.copy()
        elif block["type"] == "compaction" and "signature" in block:
            before = [block]
        else:
            before.append((role, block["text"].rstrip() if "text" in block else block))
    return found


class Story:
    """A session, the steps that can happen to it, and what must hold after each."""

    def __init__(self, format):
        self.store, self.clock, self.format = MemoryStore(), FakeClock(), format
        self.history = self.connect()
        self.session = self.history.create_session(effective_context_tokens=20_000)
        self.author = Author(Random(0))
        self.random = self.author.random
        self.added, self.edited, self.pinned = {}, set(), set()
        self.bindings, self.followers = {}, {}
        (self.task,) = self.add([wire.user("The task.")])

    def connect(self):
        return SessionHistory(self.store.connect(), clock=self.clock)

    @property
    def state(self):
        return self.session.state

    def run(self, steps):
        for name, seed in steps:
            self.random.seed(seed)
            getattr(self, name)()
            # Reading only now and then makes the views catch up over several steps at once.
            if self.author.chance(0.6):
                self.check_request(self.random.choice(FORMATS))
        for format in FORMATS:
            self.check_request(format)
        self.reopen()

    def open_ids(self):
        return [call.id for call in self.state.tool_calls()]

    def add(self, messages):
        box_ids = []
        for message in messages:
            if self.format == ANTHROPIC and "signature" in str(message):
                known = before_each_thinking([*self.state.messages(ANTHROPIC), message])
                self.bindings = known | self.bindings
            box_ids += self.session.add_messages([message], format=self.format, strict=False)
            self.added[box_ids[-1]] = message
        for first, second in pairwise([*messages, {}]):
            if first.get("type") == "reasoning" and second.get("id", "msg_same") != "msg_same":
                self.followers[first["id"]] = second["id"]
        return box_ids

    def some_box(self):
        """Return an active box other than the task, or 0."""
        box_ids = [box.id for box in self.state.active_boxes() if box.id != self.task]
        return self.random.choice(box_ids or [0])

    # The steps.

    def ask(self):
        self.add([self.author.question(self.format)])

    def instruct(self):
        self.add([self.author.instruction(self.format)])

    def reply(self):
        call_ids = [self.author.call_id() for _ in range(self.random.choice([0, 1, 1, 2, 3]))]
        self.add(self.author.reply(self.format, call_ids))

    def answer(self, share=0.6):
        call_ids = [call_id for call_id in self.open_ids() if self.author.chance(share)]
        self.random.shuffle(call_ids)
        results = [self.author.result(self.format, call_id) for call_id in call_ids]
        if self.format == ANTHROPIC and results and self.author.chance(0.7):
            remark = [self.author.text(ANTHROPIC)] * self.author.chance(0.3)
            results = [wire.user(*(it["content"][0] for it in results), *remark)]
        self.add(results)

    def exchange(self):
        self.reply()
        self.answer(1)

    def answer_again(self):
        calls = [it.kind for it in self.state.events if it.kind.type == "tool_invoked"]
        call_id = self.random.choice(calls).invocation_id if calls else "unknown"
        self.add([self.author.result(self.format, call_id)])

    def be_awkward(self):
        self.add(self.author.awkward(self.format, self.open_ids()))

    def interrupt(self):
        with self.session.streaming_reply(format=self.format) as draft:
            draft.write(text := self.author.words())
        self.added[self.state.stored_message_ids(1)[0]] = wire.reply(text)

    def change_provider(self):
        self.format = self.random.choice(FORMATS)

    def create_box(self):
        owners = [BoxOwner.SYSTEM, BoxOwner.USER, BoxOwner.AGENT, BoxOwner.CONTROLLER]
        self.session.create_box("Page", self.random.choice(owners), self.author.words(10, 900))

    def repair(self):
        self.session.repair_unfinished_tools()

    def deny(self):
        for call_id in self.open_ids()[:1]:
            self.session.request_approval(call_id)
            self.session.deny(call_id, self.random.choice(["", "Too risky."]))

    def pop(self):
        count = min(self.random.randint(1, 3), len(self.added) - 1)
        box_ids = self.state.stored_message_ids(count)
        for box_id, message in zip(box_ids, self.session.pop_messages(count), strict=True):
            assert message == self.added.pop(box_id) or box_id in self.edited

    def change_box(self):
        if box_id := self.some_box():
            session = self.session
            self.random.choice(
                [
                    lambda: session.dehydrate_boxes([box_id]),
                    lambda: session.summarize_box(box_id, "In brief."),
                    lambda: session.rehydrate_box(box_id),
                    lambda: session.rename_box(box_id, "Renamed"),
                ]
            )()
            assert box_id not in self.state.folded_boxes

    def edit(self):
        if box_id := self.some_box():
            text = self.state.boxes[box_id].canonical.content.text
            edited = self.random.choice([text.replace("tide", "ebb"), "All new.", ""])
            self.session.update_box(box_id, BoxContent(text=edited))
            self.edited.add(box_id)

    def retire(self):
        if box_id := self.some_box():
            self.session.retire_box(box_id)
            self.added.pop(box_id, None)

    def pin(self):
        if box_id := self.some_box():
            self.session.pin_box(box_id)
            self.pinned.add(box_id)

    def undo(self):
        self.session.undo_compaction()

    def compact(self):
        format, keep = self.random.choice([None, self.format]), self.random.choice([0, 300, 2000])
        with self.watching(format, self.state.active_context_limit) as (_, compact):
            self.session.compact(compact, keep_tokens=keep, format=format)

    def fit(self):
        format = self.random.choice([None, self.format, self.format])
        limit = self.random.choice([300, 800, 1500, 3000, 6000])
        try:
            with self.watching(format, limit) as (summarize, compact):
                fit = self.session.fit(
                    limit,
                    format=format,
                    summarize=summarize,
                    compact=compact,
                    image_tokens=IMAGE_TOKENS,
                )
        except CapacityExceededError:
            assert self.most_that_must_stay(format) > limit
        else:
            assert fit.tokens_after <= limit
            if format is None or not self.has_block():
                sent = self.state.messages(format) if format else self.state.render()
                assert size_of(sent, IMAGE_TOKENS) <= limit

    def fork(self):
        fork = self.history.fork(self.session.id)
        self.assert_same(fork.state)
        self.session = fork

    def reopen(self):
        self.history = self.connect()
        reopened = self.history.open_session(self.session.id)
        self.assert_same(reopened.state)
        now = re.findall(r"current time: (.*)]", text := reopened.state.render())[-1]
        assert text == naive.project(reopened.state.to_dict(), now)[1]
        self.session = reopened

    # What must hold.

    def assert_same(self, other):
        def shown(state):
            fitted = state.stored_messages(fitted=True)
            return [*map(state.request, FORMATS), state.render(), state.stored_messages(), fitted]

        assert json.dumps(shown(other)) == json.dumps(shown(self.state))
        stored = dict(zip(other.stored_message_ids(), other.stored_messages(), strict=True))
        assert list(stored) == list(self.added)
        for box_id in stored.keys() - self.edited:
            assert json.dumps(stored[box_id]) == json.dumps(self.added[box_id])

    def check_request(self, format):
        messages = self.state.messages(format)
        # One provider's block may stand for all there is, and then another has nothing to be sent.
        if not self.has_block() or any(it.get("role") != "system" for it in messages):
            assert check_request(self.state.request(format), format) == []
        if format == ANTHROPIC:
            for signature, before in before_each_thinking(messages).items():
                assert before == self.bindings[signature]
        if format == RESPONSES:
            ids = [item.get("id") for item in messages]
            for reasoning, follower in self.followers.items():
                assert (reasoning in ids) == (follower in ids)
                assert reasoning not in ids or ids[ids.index(reasoning) + 1] == follower
        if not self.has_block():
            marks = re.findall(r"<\d+>", str(messages))
            assert all(marks.count(mark) == 1 for mark in self.spoken_marks())

    def spoken_marks(self):
        """Yield the marks of what the user, the system and the model said, and is still whole."""
        for box in self.shown_boxes():
            message = self.added.get(box.id, {})
            if box.representation.kind == "hydrated" and box.id not in self.edited:
                for role, block in blocks_of([message] if "role" in message else []):
                    if role != "tool" and "text" in block:
                        yield from re.findall(r"<\d+>", block["text"])

    def shown_boxes(self):
        folded = set(self.state.folded_boxes)
        return [box for box in self.state.active_boxes() if box.id not in folded]

    def has_block(self):
        return "'type': 'compaction'" in str(self.added)

    def protected(self):
        """Return the boxes that no fit may touch, if no provider's block stands for them."""
        boxes = self.shown_boxes()
        asked = [it.id for it in boxes if it.owner.kind == "user" and not self.has_result(it.id)]
        others = (it.id for it in boxes if it.owner.kind == "system" or it.id in self.pinned)
        return {asked[0], asked[-1], *others} if asked else {*others}

    def has_result(self, box_id):
        return "tool_use_id" in str(self.added.get(box_id))

    def most_that_must_stay(self, format):
        """Return a generous size for the protected boxes, the newest reply, and stubs for them."""
        boxes, newest, stubs = self.shown_boxes(), [], 0
        for box in reversed(boxes):
            if box.owner.kind == "kennedy":
                newest.append(box.id)
            elif newest:
                break
            else:
                stubs += 3 * (box.owner.kind == "tool" or self.has_result(box.id))
        blocks = [it for it, message in self.added.items() if "'compaction'" in str(message)]
        texts = {it.id: it.canonical.content.text for it in boxes if it.owner.kind != "kennedy"}
        asked = [it.id for it in boxes if it.owner.kind == "user" and not self.has_result(it.id)]
        worded = [it for it in asked if not re.search(r"\[(image|file|audio)]", texts[it])]
        steering = [it for it in texts if self.has_result(it) and "'text'" in str(self.added[it])]
        stubs += 3 * bool(steering)
        size, staying = 40, {*self.protected(), *newest, *blocks, *worded[-1:], *steering[-1:]}
        for box in (it for it in boxes if it.id in staying):
            forms = [self.added.get(box.id, ""), box.canonical.content.text]
            size += max(size_of([form], IMAGE_TOKENS) for form in forms) + 25
            stubs += 6 * (box.id in self.pinned or box.id in blocks)
        return size + 40 * stubs

    @contextmanager
    def watching(self, format, limit):
        """Lend functions to one fit, and check what it asks of them and does to the boxes."""
        before, summary = dict(self.state.boxes), self.state.summary
        protected = self.pinned if self.has_block() else self.protected()
        protected, asked, folded = protected - {*self.state.folded_boxes}, [], []

        def summarize(box):
            asked.append(box.id)
            assert len(box.canonical.content.text) >= 1000
            return self.random.choice([None, self.author.words()])

        def compact(messages):
            folded.append(messages)
            assert size_of(messages, IMAGE_TOKENS) <= limit * (1 if format else 1.3)
            if format:
                assert check_request(messages, format) == []
            if summary and size_of([summary]) < limit / 4:
                assert messages[0] in (wire.user(summary), wire.user(summary.rstrip()))
            return self.random.choice([None, self.author.words(60, 400, 9000)])

        yield (summarize, compact) if self.author.chance(0.7) else (None, None)
        assert len(asked) == len(set(asked)) <= 8
        assert len(folded) <= 1
        assert all(self.state.boxes[box_id] == before[box_id] for box_id in protected)
        assert protected.isdisjoint(self.state.folded_boxes)


STEPS = [
    *["exchange", "be_awkward", "fit"] * 5,
    *["ask", "reply", "answer"] * 3,
    *["instruct", "change_provider", "change_box"] * 2,
    *["answer_again", "interrupt", "create_box", "repair", "deny", "pop", "edit", "retire", "pin"],
    *["undo", "compact", "fork", "reopen"],
]
steps = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 10**6)), min_size=25, max_size=60)


@given(st.sampled_from(FORMATS), steps)
def test_every_request_is_valid_and_every_replay_agrees(format, steps):
    Story(format).run(steps)
