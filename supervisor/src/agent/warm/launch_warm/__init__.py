"""The Python side of `--warm`. It runs on Python 3.8 and later, with only the standard library.

A *template* imports a program's installed libraries for as long as all ranks would do the same,
and ranks are forked from it. A *standby* is one rank's next process, which imports the rest.
`server` is the place to start reading.
"""
