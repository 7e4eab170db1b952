"""Makes up conversations as the three providers have them, awkward parts included."""

import json
from itertools import count

from tests.messages import wire
from tests.messages.wire import ANTHROPIC, CHAT, RESPONSES

ODD_IDS = ["same", "same", "functions.read:0", "x" * 70, "é é"]
FILLERS = ["tide ", "row 1\n", 'é"\\ ', "[box 1 | Page | hydrated]\n", "\n[result of same]\n"]


class Author:
    """Writes messages. Every text starts with a mark, such as `<7>`, that no other text has."""

    def __init__(self, random):
        self.random, self._numbers = random, count(1)

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, prefix):
        return f"{prefix}_{next(self._numbers)}"

    def words(self, *sizes):
        filler, size = self.random.choice(FILLERS), self.random.choice(sizes or (10, 60, 400))
        return f"<{next(self._numbers)}>" + filler * (size // len(filler))

    def call_id(self):
        return self.random.choice(ODD_IDS) if self.chance(0.2) else self.name("call")

    def image(self, format):
        make = {ANTHROPIC: wire.image, CHAT: wire.image_url, RESPONSES: wire.input_image}[format]
        data = "QUJD" * (17_000 if self.chance(0.1) else 5)
        return make(data, self.random.choice(["image/png"] * 4 + ["image/jpg", "image/bmp"]))

    def text(self, format, *sizes):
        return {"type": "input_text" if format == RESPONSES else "text", "text": self.words(*sizes)}

    def question(self, format):
        if self.chance(0.2):
            return wire.user(self.text(format), self.image(format))
        return wire.user(self.words())

    def instruction(self, format):
        if format != ANTHROPIC:
            return {"role": self.random.choice(["system", "developer"]), "content": self.words(20)}
        addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "read"}}
        effort = {"role": "system", "output_config": {"effort": "low"}}
        mixed = wire.system(self.text(format, 20), addition)
        return self.random.choice([wire.system(self.words(20))] * 3 + [effort, mixed])

    def result(self, format, call_id, *sizes):
        """Return a message with one result."""
        content = self.words(*sizes or (10, 400, 3000, 12_000))
        if self.chance(0.2):
            content = [self.text(format, 10, 2000), self.image(format)]
        if format == CHAT:
            return wire.chat_result(call_id, content)
        if format == RESPONSES:
            return wire.function_output(call_id, content)
        more = {"is_error": True} if self.chance(0.1) else {}
        return wire.user(wire.tool_result(call_id, content, **more))

    def reply(self, format, call_ids):
        """Return a well-formed reply with these calls, as a list of messages."""
        make = {ANTHROPIC: self._anthropic, CHAT: self._chat, RESPONSES: self._responses}[format]
        return make(call_ids)

    def thinking(self):
        return wire.thinking(self.words(10, 60, 1500), self.name("signature"))

    def _anthropic(self, call_ids):
        blocks = [self.thinking()] * self.chance(0.6)
        if self.chance(0.2):
            search = self.name("srvtoolu")
            blocks += [wire.server_use(search), wire.server_result(search), self.thinking()]
        blocks += [self.text(ANTHROPIC)] * (not call_ids or self.chance(0.5))
        for call_id in call_ids:
            blocks += [self.thinking()] * self.chance(0.15)
            blocks.append(wire.tool_use(call_id, input={"path": self.words(10, 300)}))
        return [wire.reply(*blocks)]

    def _arguments(self):
        return json.dumps({"path": self.words(10, 300)}, ensure_ascii=False)

    def _chat(self, call_ids):
        if not call_ids:
            return [wire.reply(self.words())]
        content = self.words() if self.chance(0.5) else None
        return [wire.chat_calls(*call_ids, arguments=self._arguments(), content=content)]

    def reasoning(self):
        return wire.reasoning(
            self.name("rs"), encrypted_content="gAAA" * self.random.randint(1, 99)
        )

    def _responses(self, call_ids):
        items = []
        if self.chance(0.2):
            search = {"type": "web_search_call", "id": self.name("ws"), "status": "completed"}
            items += [self.reasoning(), search]
        items += [self.reasoning()] * self.chance(0.6)
        if not call_ids or self.chance(0.5):
            part = {"type": "output_text", "text": self.words(), "annotations": []}
            items.append({"type": "message", "id": self.name("msg"), **wire.reply(part)})
        for call_id in call_ids:
            items += [self.reasoning()] * self.chance(0.15)
            call = wire.function_call(call_id, id=self.name("fc"), arguments=self._arguments())
            items.append(call)
        return items

    def awkward(self, format, open_ids):
        """Return messages that were cut short, or that have one of the provider's rarer parts."""
        make = {ANTHROPIC: self._odd_anthropic, CHAT: self._odd_chat, RESPONSES: self._odd_items}
        return self.random.choice(make[format](self.random.choice(open_ids or ["unknown"])))

    def _odd_anthropic(self, open_id):
        search, call_id, text = self.name("srvtoolu"), self.call_id(), self.text(ANTHROPIC)
        paused = wire.reply(self.thinking(), wire.server_use(search), self.thinking(), text)
        resumed = wire.reply(wire.server_result(search), self.thinking(), self.text(ANTHROPIC))
        caller = {"type": "code_execution_20260120", "tool_id": search}
        program = wire.reply(wire.server_use(search), wire.tool_use(call_id, caller=caller))
        block = {"type": "compaction", "content": self.words()}
        return [
            [wire.reply(self.thinking())],
            [wire.reply(text, self.thinking())],
            [wire.reply(wire.thinking(signature=""), text)],
            [wire.reply(self.thinking(), wire.text(""), self.thinking(), wire.tool_use(call_id))],
            [wire.reply()],
            [wire.reply("")],
            [wire.user(" ")],
            [paused],
            [paused, resumed],
            [paused, self.question(ANTHROPIC), resumed],
            [resumed],
            [program],
            [program, self.result(ANTHROPIC, call_id), resumed],
            [wire.user(wire.tool_result(open_id, self.words(), status="running"))],
            [wire.user(wire.tool_result(open_id, "", status="failed", is_error=True))],
            [wire.user(text, wire.tool_result(open_id, self.words(10, 9000)))],
            [wire.reply(block, text)],
            [wire.reply({**block, "signature": "c2ln"})],
        ]

    def _odd_chat(self, open_id):
        call_id = self.call_id()
        return [
            [wire.chat_calls(call_id, arguments='{"path": "cu')],
            [wire.chat_calls(call_id, arguments={"path": 1}, content=[])],
            [wire.chat_calls(call_id, reasoning_content=self.words())],
            [wire.chat_calls(call_id), wire.reply(self.words())],
            [wire.chat_calls(content=self.words())],
            [wire.chat_calls()],
            [{"role": "assistant", "content": None, "refusal": self.words()}],
            [wire.reply("")],
            [wire.user()],
            [wire.chat_result(open_id, [])],
        ]

    def _odd_items(self, open_id):
        call_id, program_id = self.call_id(), self.name("program")
        click = {"type": "computer_call", "id": self.name("cu"), "call_id": call_id}
        shot = {**wire.input_image(), "type": "computer_screenshot"}
        seen = {"type": "computer_call_output", "call_id": call_id, "output": shot}
        program = {"type": "program", "id": self.name("prog"), "call_id": program_id, "code": ""}
        caller = {"type": "program", "caller_id": program_id}
        called = [self.reasoning(), program, wire.function_call(call_id, caller=caller)]
        finished = {"type": "program_output", "id": self.name("po"), "call_id": program_id}
        repeated = {"type": "message", "id": "msg_same", **wire.reply(self.text(CHAT))}
        return [
            [self.reasoning()],
            [self.reasoning(), self.reasoning(), wire.reply(self.words())],
            [self.reasoning(), wire.reply()],
            [{"type": "reasoning", "id": "rs_same"}, repeated],
            [wire.function_call(call_id, **{"async": True})],
            [self.reasoning(), click],
            [self.reasoning(), click, seen],
            [self.reasoning(), program],
            called,
            [*called, wire.function_output(call_id, caller=caller), finished],
            [wire.function_output(open_id, [self.text(CHAT)])],
            [{"type": "compaction", "id": self.name("cmp"), "encrypted_content": "gAAA"}],
        ]
