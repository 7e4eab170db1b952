"""A simple reference model of a store, written independently of the real implementation.

It shares the library's value types and errors, but none of its machines or decisions.
"""
