"""Schedulers, which decide which waiting requests go to an instance of their model, and when.

All of this runs on the server's event loop, in plain callbacks: a request costs no task, future, timer or lock.
"""
