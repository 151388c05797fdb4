"""The suite's own way of starting programs quickly must not make tests pass that would otherwise fail."""

import json

PROGRAM = """
    import random, numpy, torch
    draws = random.random(), numpy.random.rand(), torch.rand((), dtype=torch.float64).item()
    say([draws, os.getpid(), os.getppid(), os.getsid(0), os.getcwd(), sys.argv, sys.path, dict(os.environ)])
    sys.exit(3)
"""


def test_a_preloaded_program_is_a_child_with_its_own_surroundings_and_random_numbers(box):
    expected = box.ask("say([os.getppid(), os.getcwd(), sys.path])")
    draws = set()
    for word in "one", "two":
        program = box.start(PROGRAM, word, env={word: "set"}, preloaded="torch")
        drawn, pid, parent, session, folder, arguments, path, environment = json.loads(program.finish(3).stdout)
        assert pid == session == program.pid
        assert [parent, folder, path] == expected
        assert (arguments[1:], environment.keys() & {"one", "two"}) == ([word], {word})
        draws.update(drawn)
    assert len(draws) == 6
