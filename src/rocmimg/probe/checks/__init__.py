"""The checks.

A check is a function that takes an `Expected` and returns a `Result`, or a list of them.
`catalogue.py` names each one, and `runner.py` calls it by that name in a process of its own.

Importing this package must stay cheap, because the host reads the catalogue from it.
"""
