"""What the stubs run. A table of which word follows which stands in for a language model."""

import asyncio
import dataclasses
import itertools
import os
import random

import pbbackend as pb

log = pb.get_logger("writer")

TEXT = "the host asks the pool and the pool asks a stub and a stub yields a token to the host"


@dataclasses.dataclass
class Token:
    text: str
    pid: int


class Writer:
    def initialize(self, args):
        self.followers = {}
        for word, follower in itertools.pairwise(TEXT.split()):
            self.followers.setdefault(word, []).append(follower)

    async def generate(self, prompt, tokens):
        chance, word, made = random.Random(prompt), prompt.rpartition(" ")[2], 0
        try:
            while made < tokens:
                await asyncio.sleep(0.01)  # Where a real model would compute.
                word, made = chance.choice(self.followers.get(word, ["the"])), made + 1
                yield Token(word, os.getpid())
        finally:
            log.info("made %d of %d tokens", made, tokens)
