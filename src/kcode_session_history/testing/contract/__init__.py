"""`StoreContract`: the tests that every store passes."""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{it}_cases" for it in ("index", "sharing", "stream")))

from kcode_session_history.testing.contract.index_cases import IndexContract  # noqa: E402
from kcode_session_history.testing.contract.sharing_cases import SharingContract  # noqa: E402
from kcode_session_history.testing.contract.stream_cases import StreamContract  # noqa: E402


class StoreContract(StreamContract, IndexContract, SharingContract):
    """Subclass this as `Test...` in a pytest module, and say how to make an empty store.

    Override `new_store`, or, if you need other fixtures, the `connect` fixture.
    """
