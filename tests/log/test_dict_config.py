"""A hub that a dictConfig sets up."""

import signal

import pytest

import pbbackend as pb
from support import manual
from support.logs import counts_in_order, lines, messages

FILE = {"class": "pbbackend.FileSink", "path": "app.log"}
CONFIGURE = f"""
    import logging.config
    def configure(install=False, **hub):
        handler = {{"class": "pbbackend.Handler", "hub": {{"sinks": [{FILE!r}]}} | hub, "install": install}}
        root = {{"handlers": ["hub"], "level": "INFO"}}
        logging.config.dictConfig({{"version": 1, "handlers": {{"hub": handler}}, "root": root}})
"""


@pytest.fixture
def box(box):
    box.isolate(shm_bytes=64 << 20)
    return box


@pytest.mark.parametrize(
    ("hub", "message"),
    [
        ("app.log", "hub must be a dict"),
        ({}, 'hub needs the key "sinks"'),
        ({"sink": [FILE]}, 'hub has no key "sink"; did you mean "sinks"?'),
        ({"sinks": FILE}, "hub.sinks must be a list"),
        ({"sinks": ["app.log"]}, 'hub.sinks[0] is "app.log", but must be a dict'),
        ({"sinks": [{"path": "app.log"}]}, 'hub.sinks[0] needs "class"'),
        ({"sinks": [FILE, {"class": "pbbackend.FileSink"}]}, 'hub.sinks[1] needs the key "path"'),
        ({"sinks": [{"class": "FileSink"}]}, 'did you mean "pbbackend.FileSink"?'),
        ({"sinks": [{"class": "logging.NullHandler"}]}, "is a logging handler, not a sink"),
        ({"sinks": [FILE | {"maxBytes": 9}]}, 'hub.sinks[0] has no key "maxBytes"; did you mean "max_bytes"?'),
        ({"sinks": [FILE | {"max_bytes": "1MB"}]}, 'hub.sinks[0].max_bytes is "1MB", but must be a whole number'),
        ({"sinks": [FILE | {"level": "LOUD"}]}, "hub.sinks[0]: 'LOUD' is not a level"),
        ({"sinks": [{"class": "pbbackend.ConsoleSink", "stream": "stdout"}]}, 'such as "ext://sys.stdout"'),
        ({"sinks": [], "export": "false"}, 'hub.export is "false", but must be true or false'),
        ({"sinks": [], "level": False}, "hub.level is false, but must be a whole number or text"),
        ({"sinks": [], "levels": ["app"]}, 'hub.levels is ["app"], but must be a dict'),
        ({"sinks": [], "when_full": "wait"}, "hub: when_full is 'wait'"),
    ],
)
def test_a_wrong_setting_is_named_also_on_standard_error(hub, message, capfd):
    with pytest.raises(pb.ConfigError) as raised:
        pb.Handler(hub=hub)
    assert message in str(raised.value)
    assert message in capfd.readouterr().err


def test_the_manuals_yaml_sets_up_a_hub_that_outlasts_the_programs_exit_handlers(box):
    (box / "logging.yaml").write_text(manual.find("logging: class: pbbackend.Handler").text)
    done = box.run("""
        import atexit, logging.config, yaml
        atexit.register(logging.info, "at exit")
        logging.config.dictConfig(yaml.safe_load(open("logging.yaml")))
        logging.getLogger("app").info("first")
        logging.getLogger("app").warning("second")
        pb.attach("web")
        assert type(logging.info) is not type(say)
    """)
    assert messages(box / "app.jsonl") == ["first", "second", "at exit"]
    assert (done.stdout.rpartition(" ")[2], done.stdout.count("\n"), done.stderr) == ("second\n", 1, "")
    assert box.segments("pbbackend") == []


@pytest.mark.parametrize("install", [False, True])
def test_the_configs_levels_decide_unless_the_hub_is_given_one(box, install):
    source = f"""{CONFIGURE}
    configure({install}, levels={{"quiet": "INFO", "opened": "DEBUG"}})
    for name in "loud", "quiet":
        logging.getLogger(name).setLevel("DEBUG")
    for name in "loud", "quiet", "other", "opened":
        logging.getLogger(name).debug(name)
        logging.getLogger(name).info(name.upper())
    """
    assert box.run(source).stderr == ""
    assert messages(box / "app.log") == ["loud", "LOUD", "QUIET", "OTHER", *["opened"] * install, "OPENED"]


def test_a_second_config_keeps_replaces_or_leaves_the_hub_and_loses_nothing(box):
    source = f"""{CONFIGURE}
    def flood():
        while not stop.is_set():
            log.info("a %d", counters()[0])
            counters()[0] += 1
    def hub():
        return os.environ["PBBACKEND_HUB"]
    configure(name="web")
    first, stop = hub(), threading.Event()
    threading.Thread(target=flood).start()
    configure(name="web")
    assert hub() == first
    try:
        configure(name="web", sinks=[{FILE!r} | {{"path": "/proc/none/app.log"}}])
    except ValueError:
        assert hub() == first
    for size in 13, 14, 15:
        configure(name="web", ring_bytes=1 << size)
    assert hub() != first
    try:
        pb.Handler(hub={{"sinks": []}})
    except pb.ConfigError as error:
        say(str(error))
    stop.set()
    logging.config.dictConfig({{"version": 1}})
    log.info("b 0")
    """
    done = box.run(source)
    assert "two handlers have different `hub` settings" in done.stdout
    assert ["cannot write the log" in line or "two handlers" in line for line in done.stderr.splitlines()] == [True] * 2
    assert sorted(messages(box / "app.log")) == sorted([*(f"a {i}" for i in range(box.counters[0])), "b 0"])
    assert box.segments("pbbackend") == []


def test_children_that_run_the_config_join_the_hub_and_a_daemon_takes_it_over(box):
    source = f"""{CONFIGURE}
    import multiprocessing
    def work(name):
        configure()
        logging.info("%s 0", name)
        assert "pbbackend-hub" not in [thread.name for thread in threading.enumerate()]
    if __name__ == "__main__":
        configure()
        for method in "fork", "spawn":
            (child := multiprocessing.get_context(method).Process(target=work, args=[method])).start()
            child.join()
            assert child.exitcode == 0
        logging.info("daemon 0")
        parent = os.getpid()
        if os.fork():
            os._exit(0)
        os.chdir("/")
        while os.getppid() == parent:
            time.sleep(0.001)
        logging.info("daemon 1")
    """
    assert box.run(source, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"}).stderr == ""  # About fork.
    assert counts_in_order(messages(box / "app.log")) == {"fork": 1, "spawn": 1, "daemon": 2}
    assert [line.split()[2][:4] for line in lines(box / "app.log")[-2:]] == ["main", "pid-"]
    assert box.segments("pbbackend") == []


def test_siblings_share_one_hub_whichever_of_them_exits_or_is_killed(box):
    source = f"""{CONFIGURE}
    def work(number):
        configure()
        for i in range(300 * (number + 1)):
            logging.info("%d %d", number, i)
            if i % 50 == 0:
                time.sleep(0.005)
        if number == 0 and "pbbackend-hub" in [thread.name for thread in threading.enumerate()]:
            os.kill(os.getpid(), signal.SIGKILL)
        sys.exit()
    if os.fork() == 0:
        configure()
        counters()[0] = 1
        work(0)
    while not counters()[0]:
        time.sleep(0.001)
    for number in 1, 2, 3:
        os.fork() or work(number)
    say(sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(4)))
    configure()
    """
    assert box.ask(source) == [-signal.SIGKILL, 0, 0, 0]
    assert counts_in_order(messages(box / "app.log")) == {str(number): 300 * (number + 1) for number in range(4)}
    assert box.segments("pbbackend") == []


def test_siblings_that_start_at_once_hand_the_hub_on_as_they_exit(box):
    source = f"""{CONFIGURE}
    def work(number):
        configure(install=True)
        for i in range(2000 * (number + 1)):
            logging.info("%d %d", number, i)
            if i % 200 == 0:
                time.sleep(0.005)
        sys.exit()
    import pbbackend.log._configured_hub
    for number in range(4):
        os.fork() or work(number)
    say([os.wait()[1] for _ in range(4)])
    """
    assert box.ask(source) == [0] * 4
    assert counts_in_order(messages(box / "app.log")) == {str(number): 2000 * (number + 1) for number in range(4)}
    assert box.segments("pbbackend") == []
