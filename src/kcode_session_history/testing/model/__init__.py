"""What a store should do, written plainly and apart from the code that does it.

It shares the library's value types and errors, and none of its machines or decisions.
"""
