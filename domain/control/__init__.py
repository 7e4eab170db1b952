"""The control aggregate: a session's lifecycle, commands and stops."""
