"""Providers' messages as boxes: storing, converting, measuring and fitting them."""
