"""The test worker, with generators, `async` methods and calls to its parent."""

import asyncio
import itertools
import os
import threading
import time

import pool_workers

import pbbackend as pb
from pbbackend.pool import parent


class Worker(pool_workers.Worker):
    def initialize(self, args):
        super().initialize(args)
        self.released = asyncio.Event()
        if args.get("greets"):
            parent.listen()
            self.greeting = parent.call("greet", "initialize")

    def finalize(self):
        if self.args.get("greets"):
            parent.call("greet", "finalize")
        super().finalize()

    def count(self, stop=None, value=None, then=None):
        """Notes how many parts it made."""
        made = 0
        try:
            for made in itertools.islice(itertools.count(1), stop):
                yield made - 1 if value is None else value
            if then is not None:
                yield getattr(self, then[0])(*then[1:])
        finally:
            self.notes.append(made)

    async def acount(self, stop=None, value=None, then=None):
        for part in self.count(stop, value, then):
            yield part

    def pids(self):
        return itertools.repeat(os.getpid())

    def refill(self, array, times):
        for index in range(times):
            array[:] = index
            yield array

    async def arefill(self, array, times):
        for part in self.refill(array, times):
            yield part

    def reuse(self, array):
        """Every call returns the same buffer."""
        buffer = vars(self).setdefault("buffers", {}).setdefault(len(array), array)
        buffer[:] = array
        return buffer

    def until_cancelled(self, name):
        pool_workers.announce(self.folder, name)
        while not pb.is_cancelled():
            time.sleep(0.001)
        self.notes.append(name)

    async def sleep(self, name):
        pool_workers.announce(self.folder, name)
        try:
            await self.released.wait()
            return name, os.getpid(), pb.is_cancelled()
        except asyncio.CancelledError:
            await asyncio.sleep(0)
            self.notes.append((name, pb.is_cancelled()))
            raise

    async def say(self, value):
        await asyncio.sleep(0)
        pool_workers.log.info("%s", value)
        return value

    def batch(self, items):
        """Each result is its item and the size of the batch. An item can also name what to do."""
        pool_workers.log.info("a batch")
        for item in items:
            if isinstance(item, list):
                getattr(self, item[0])(*item[1:])
        return [KeyError(item) if item == "bad" else (item, len(items)) for item in items]

    async def abatch(self, items):
        return self.batch(items)

    def stack(self, rows):
        import numpy as np

        return np.stack(rows) * 2

    def increment(self, items):
        """Changes each item, and gives every caller the same array."""
        for first, second in items:
            assert first is second
            first += 1
        return [items[0][0]] * len(items)

    def release(self):
        self.released.set()

    def take_notes(self):
        notes, self.notes = self.notes, []
        return notes

    def ask(self, method, *args, **kwargs):
        return parent.call(method, *args, **kwargs)

    async def aask(self, method, values):
        return await asyncio.gather(*(parent.acall(method, value) for value in values))

    def relay(self, method, *args):
        yield from parent.stream(method, *args)

    async def arelay(self, method, *args):
        async with parent.astream(method, *args) as parts:
            async for part in parts:
                yield part

    def tell_later(self, values, then=None):
        """From a thread, after it has returned."""

        def tell():
            pool_workers.wait_for(self.folder, "tell.go")
            for value in values:
                parent.tell("hear", value)
            if then is not None:
                self.end(then)

        threading.Thread(target=tell).start()

    def until_noted(self):
        pool_workers.announce(self.folder, "listening")
        while not self.notes:
            time.sleep(0.001)
        return self.take_notes()
