"""`FitHistory`, a capability that keeps each model request under a limit."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, cast

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelMessage, ModelRequest, UserPromptPart
from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
from pydantic_core import to_json

from kcode_session_history import ConflictError
from kcode_session_history.adapters._conversation_sessions import asking_once
from kcode_session_history.adapters.pydantic_ai import _entry_index, _skeletons
from kcode_session_history.adapters.pydantic_ai._history_store import HistoryStore
from kcode_session_history.adapters.pydantic_ai._skeletons import FORMAT, Json
from kcode_session_history.aio import AsyncSummarizer
from kcode_session_history.aio._async_session import AsyncCompactor
from kcode_session_history.aio._threads import in_thread, in_waiting_thread
from kcode_session_history.application.session import Session
from kcode_session_history.domain.chatend.tokens import estimate_tokens
from kcode_session_history.domain.checks import require_count
from kcode_session_history.domain.errors import InvalidInputError
from kcode_session_history.domain.messages.gauges import IMAGE_TOKENS


@dataclass
class FitHistory(AbstractCapability[Any]):
    """Fits each request into `limit` tokens, as `Session.fit` does, within a run too.

    Only the request is shortened: the run's messages, and so what is saved, stay whole. What was
    hidden or folded is kept in the conversation's session, and holds for later runs.
    """

    store: HistoryStore
    limit: int
    _: KW_ONLY
    summarize: AsyncSummarizer | None = None
    compact: AsyncCompactor | None = None

    def __post_init__(self) -> None:
        require_count(self.limit, "limit", 1)
        if not isinstance(self.store, HistoryStore):
            raise InvalidInputError(
                f"store must be a HistoryStore, not {type(self.store).__name__}"
            )

    @classmethod
    def get_serialization_name(cls) -> None:
        """Keep it out of agent specs, which cannot name a store."""

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Shorten or fold the oldest parts, if the request is over the limit."""
        summarize, compact = asking_once(self.summarize), asking_once(self.compact)

        def fitted() -> list[ModelMessage]:
            messages = request_context.messages
            items, fixed = _take_apart(messages)
            room = self.limit - fixed - _preamble(request_context.model_request_parameters)
            if _at_most(list(items.values())) <= room:
                return messages

            def fit(session: Session) -> tuple[list[Json | None], str | None]:
                record, index = _entry_index.read_record(session), _entry_index.index_of(session)
                head_id, wanted = record.head_id if record else None, list(items.values())
                with session.batch() as batch:
                    boxes = index.show(batch, head_id, wanted)
                session.fit(max(room, 1), format=FORMAT, summarize=summarize, compact=compact)
                state = session.state
                box_ids, fitted = (
                    state.stored_message_ids(fitted=True),
                    state.stored_messages(fitted=True),
                )
                shown = dict(zip(box_ids, fitted, strict=True))
                if not {*boxes} <= {*shown, *state.folded_boxes}:
                    raise ConflictError("another run has changed the conversation meanwhile")
                return [shown.get(box_id) for box_id in boxes], state.summary

            name = ctx.conversation_id or str(ctx.run_id)
            shown, summary = self.store.conversations.use_or_start(name, fit)
            return _shortened(messages, items, shown, summary)

        run = in_waiting_thread if summarize or compact else in_thread
        return replace(request_context, messages=await run(fitted))


def _take_apart(messages: list[ModelMessage]) -> tuple[dict[tuple[int, int], Json], int]:
    """Give the items by the places of their parts, and the tokens of the parts that have none."""
    items, fixed = {}, 0
    for row, message in enumerate(_skeletons.as_json(messages)):
        for column, part in enumerate(message["parts"]):
            rest, item = _skeletons.split_part(part)
            if item:
                items[row, column] = item
            fixed += _tokens(rest.get("content") or rest.get("args") or "")
    return items, fixed


def _preamble(parameters: ModelRequestParameters) -> int:
    """Count the instructions and the tool definitions."""
    tools = [*parameters.function_tools, *parameters.output_tools]
    return _tokens(
        [part.content for part in parameters.instruction_parts or ()]
        + [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools]
    )


def _at_most(items: list[Json]) -> int:
    """Give a size that `fit` cannot exceed, so that a small request needs no I/O."""
    bodies = (item[_skeletons.body_field(item)] for item in items)
    pieces = (piece for body in bodies if isinstance(body, list) for piece in body)
    return _tokens(items) + IMAGE_TOKENS * sum("text" not in piece for piece in pieces)


def _tokens(value: object) -> int:
    return estimate_tokens(to_json(value).decode()) if value else 0


def _shortened(
    messages: list[ModelMessage],
    items: dict[tuple[int, int], Json],
    shown: list[Json | None],
    summary: str | None,
) -> list[ModelMessage]:
    """Rebuild a request without its folded parts, and with the summary after the last of them."""
    rows: list[list[Any]] = [list(message.parts) for message in messages]
    last_folded = None
    for ((row, column), item), short in zip(items.items(), shown, strict=True):
        if short is None:
            rows[row][column], last_folded = None, row
        elif short != item:
            body = short[_skeletons.body_field(short)]
            text = body if isinstance(body, str) else "\n".join(p.get("text", "") for p in body)
            rows[row][column] = replace(rows[row][column], **{_skeletons.part_field(item): text})
    shortened: list[ModelMessage] = []
    for row, (message, parts) in enumerate(zip(messages, rows, strict=True)):
        kept = [part for part in parts if part is not None]
        # A reply is folded whole, with its thinking.
        if len(kept) == len(parts) or (kept and isinstance(message, ModelRequest)):
            shortened.append(replace(cast(Any, message), parts=kept))
        if row == last_folded and summary:
            shortened.append(ModelRequest(parts=[UserPromptPart(summary)]))
    return shortened
