"""The ports that a store implements, and the services that compose the aggregates over them."""

import logging

logger = logging.getLogger("kcode_session_history")
