"""Views: what is derived from one session's events, and kept up to date as they arrive."""
