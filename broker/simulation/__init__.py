"""MuJoCo tasks, controllers and the batch runner. It imports nothing else of the broker.

A host imports `tasks` and `runner`, and through them only plain data and the handling of files and
processes. The modules that need MuJoCo run in workers, which are told their functions by name.
"""
