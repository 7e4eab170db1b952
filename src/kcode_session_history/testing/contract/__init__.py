"""`StoreContract`: the tests that every store passes."""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{it}" for it in ("indexes", "sharing", "streams")))

from kcode_session_history.testing.contract.indexes import IndexContract  # noqa: E402
from kcode_session_history.testing.contract.sharing import SharingContract  # noqa: E402
from kcode_session_history.testing.contract.streams import StreamContract  # noqa: E402


class StoreContract(StreamContract, IndexContract, SharingContract):
    """Subclass this as `Test...` in a pytest module, and say how to make an empty store.

    Override `new_store`, or, if you need other fixtures, the `connect` fixture.
    """
