"""The command line. Each command is a function in the module of the same name, and `cli.main` is the entry point.

A command imports its dependencies when it runs, so that `--help` is fast and needs no optional package.
"""
