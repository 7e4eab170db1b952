"""The live state, the incremental projection and the previews equal a replay and the rules."""

import random
from contextlib import suppress
from dataclasses import astuple
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from kcode_session_history import ConflictError, InvalidInputError, NotFoundError, SessionHistory
from kcode_session_history import chatend as kinds
from kcode_session_history.chatend import BoxContent, BoxOwner, BoxRepresentation, ToolSlotInput
from kcode_session_history.domain.chatend.views import rendered_text
from tests.chatend import naive
from tests.chatend.support import KENNEDY, NOW, SYSTEM, USER, clock, exactly

TEXTS = ["", "short", "two\nlines\n", "é\U0001f600\0" * 9, "long " * 70]
TOOLS = ["editor", "browser"]
WISHES = [BoxRepresentation.HYDRATED, BoxRepresentation.DEHYDRATED]
WISHES += map(BoxRepresentation.summarized, TEXTS[1:3])
REFUSALS = ConflictError, InvalidInputError, NotFoundError


class Player:
    """Makes calls that are mostly valid. `dice` is a `random.Random`."""

    def __init__(self, history, dice):
        self.history, self.dice = history, dice
        self.session = history.create_session(effective_context_tokens=5000)

    def play(self, move):
        with suppress(*REFUSALS):
            move(self)

    def content(self):
        objects = ["pending:1", "é"][: self.dice.choice([0, 0, 1, 2])]
        return BoxContent(self.dice.choice(TEXTS), objects, self.dice.choice([None, 1, True]))

    def new_box(self):
        tool = BoxOwner.tool(self.dice.choice(TOOLS), str(self.dice.random()))
        return "Böx", self.dice.choice([USER, KENNEDY, SYSTEM, tool]), self.content()

    def some(self, choices, most):
        return self.dice.sample(choices, self.dice.randint(0, min(most, len(choices))))

    def active(self):
        return [box.id for box in self.session.state.active_boxes()]

    def box(self):
        return self.dice.choice(self.active() or [1])

    def count(self):
        return self.dice.choice([None, 0, 95, 990, 4000])

    def add_and_update(self):
        boxes = [self.new_box() for _ in range(self.dice.randint(0, 3))]
        updates = {box: self.content() for box in self.some(self.active(), 2)}
        state = self.session.state
        preview = state.projection_with_new_boxes(boxes, updates=updates, recorded_at="then")
        if self.dice.random() < 0.8:  # the others show that a preview leaves no trace
            for box in boxes:
                self.session.create_box(*box, recorded_at="then")
            for box_id in sorted(updates):
                self.session.update_box(box_id, updates[box_id])
            assert preview == self.session.state.projection()

    def represent(self):
        desired = {box: self.dice.choice(WISHES) for box in self.some(self.active(), 4)}
        preview = self.session.state.projection_with_box_representations(desired)
        if self.dice.random() < 0.8:
            self.session.apply_box_representations(desired)
            assert preview == self.session.state.projection()

    def apply_slots(self):
        tool, state = self.dice.choice(TOOLS), self.session.state
        slots = []
        for known in state.tools[tool].slots if tool in state.tools else []:
            box, roll = state.boxes[known.box_id], self.dice.random()
            content = self.content() if roll < 0.3 else box.canonical.content
            slots.append(ToolSlotInput(known.slot, box.name, content, known.retired or roll > 0.9))
        slots.append(ToolSlotInput(str(self.dice.random()), "Slot", self.content()))
        layout = self.some([slot.slot for slot in slots if not slot.retired], 4)
        self.session.apply_tool_slots(
            tool, slots, layout_slots=self.dice.choice([layout] * 3 + [None])
        )

    def change(self):
        box, session = self.box(), self.session
        self.dice.choice(
            [
                lambda: session.update_box(box, self.content()),
                lambda: session.update_box(box, self.content()),
                lambda: session.rename_box(box, "Renamed"),
                lambda: session.dehydrate_boxes({box, self.box()}),
                lambda: session.summarize_box(box, self.dice.choice(TEXTS)),
                lambda: session.rehydrate_box(box),
                lambda: session.retire_box(box),
            ]
        )()

    def record(self):
        about = {"manifest_hash": self.dice.choice("ab")}
        tool = {
            "tool_instance": "t",
            "tool_name": "n",
            "invocation_id": self.dice.choice([None, "1"]),
        }
        counts = {
            key: self.count() for key in ("input_tokens", "context_bytes", "raw_context_tokens")
        }
        choices = [
            kinds.ProviderReceipt(**about, **counts),
            kinds.InferenceSubmitted(
                **about, estimated_input_tokens=50, raw_estimated_input_tokens=self.count()
            ),
            kinds.SessionConfigured(effective_context_tokens=999, kind="audio_ingress"),
            kinds.ToolInvoked(**tool),
            kinds.ToolCompleted(**tool),
        ]
        self.session.record(self.dice.choice(choices))

    def upload(self):
        self.history.stage_object(self.session.id, b"data", media_type="a/b")
        self.session.allocate_pending_node()

    def reopen(self):
        self.session.close()
        self.session = self.history.open_session(self.session.id)

    def check(self):
        state = self.session.state
        projection, json = state.projection(), state.to_dict()
        items, text, tokens = naive.project(json, NOW)
        assert list(map(astuple, projection.items)) == items
        assert state.render() == projection.render() == text
        assert projection.stale_boxes == sorted(item[1] for item in items if item[3])
        status = state.status()
        assert projection.status == status
        assert projection.estimated_tokens == status.current_context_tokens == tokens
        assert projection.context_bytes == status.current_context_bytes == len(text.encode())
        assert status.fully_hydrated_context_tokens == naive.project(json, NOW, hydrate=True)[2]

    def check_replay(self, other):
        live, replayed = self.session, other.open_session(self.session.id)
        assert exactly(replayed.state.to_dict()) == exactly(live.state.to_dict())
        assert replayed.state.projection() == live.state.projection()
        assert replayed.state.unfinished_tools() == live.state.unfinished_tools()
        assert replayed.objects == live.objects


MOVES = [Player.add_and_update, Player.represent, Player.apply_slots, Player.change] * 2
MOVES += [Player.change, Player.record, Player.record, Player.upload, Player.reopen]


@given(
    run_length=st.sampled_from([1, 2, 3, 5]),
    steps=st.lists(st.tuples(st.sampled_from(MOVES), st.booleans()), min_size=8, max_size=25),
    seed=st.integers(0, 2**32),
)
def test_the_live_state_always_equals_a_replay_and_the_rules(run_length, steps, seed):
    with patch.object(rendered_text, "_RUN", run_length):
        player = Player(SessionHistory.in_memory(clock=clock), random.Random(seed))
        for move, look in steps:
            player.play(move)
            if look:
                player.check()
                player.check_replay(player.history)  # the log is lent out, so this replays it
        player.check()
        player.check_replay(player.history)


def test_so_it_does_in_a_long_session_on_every_store(open_history):
    dice = random.Random(1)
    player = Player(open_history(clock=clock), dice)
    while player.session.state.next_id < 8 * rendered_text._RUN:
        player.play(dice.choice(MOVES))
        if dice.random() < 0.2:
            player.check()
    player.check()
    player.check_replay(open_history(clock=clock))
