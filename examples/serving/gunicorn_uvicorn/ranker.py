"""What the stubs run."""

import logging

log = logging.getLogger("ranker")


class Ranker:
    def rank(self, word):
        log.debug("letters: %s", sorted(set(word)))
        log.info("ranked")
        return len(set(word))
