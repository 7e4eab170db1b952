"""A judge of requests, which stands in for the providers' servers.

The rules come from the providers' SDKs and from the errors that their servers are known to return.
This package shares no code with the library's export, so a mistake there cannot hide here.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kcode_session_history.domain.errors import InvalidInputError
from kcode_session_history.testing.request_rules.anthropic_rules import check_anthropic
from kcode_session_history.testing.request_rules.chat_rules import check_chat
from kcode_session_history.testing.request_rules.responses_rules import check_responses

_CHECKS = {
    "anthropic": ("messages", check_anthropic),
    "openai-chat": ("messages", check_chat),
    "openai-responses": ("input", check_responses),
}


def check_request(request: Mapping[str, Any] | Sequence[Any], format: str) -> list[str]:
    """Return the reasons why a provider would refuse a request, or an empty list.

    `request` is the body as JSON data, or only its list of messages. Keys that are not about the
    conversation, such as `model` and `tools`, are not checked. Nor is anything that only the server
    knows, such as whether a signature is real.
    """
    if format not in _CHECKS:
        raise InvalidInputError(f"format must be one of {', '.join(_CHECKS)}, not {format!r}")
    key, check = _CHECKS[format]
    return list(check(request if isinstance(request, Mapping) else {key: request}))
