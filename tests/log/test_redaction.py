import json
import logging
import random
import re

import pytest

import pbbackend as pb
from pbbackend.testing import Collector
from support.logs import records

REDACT = ["password", "authorization", r"sk-\w+", r"\bcard-4\d{15}\b", "p4$s+w", "live-abcDEFghi", 'géh"eim']


@pytest.fixture(params=[[], ["zz|qq"]], ids=["with clues", "without"])
def hub(sink, tmp_path, request):
    with pb.LogHub([sink, pb.JsonSink(tmp_path / "log.jsonl")], redact=REDACT + request.param, ring_bytes=4096) as hub:
        yield hub


TEXTS = {
    "nothing to hide": "nothing to hide",
    "key sk-abc1 and sk-def2.": "key [redacted] and [redacted].",
    "password=hunter2 user=ann": "password=[redacted] user=ann",
    "DB_PASSWORD : hunter2": "DB_PASSWORD : [redacted]",
    "password_hash=hunter2": "password_hash=[redacted]",
    "{'password': 'hun ter2', 'user': 'ann'}": "{'password': [redacted], 'user': 'ann'}",
    '{"password":"hun\\"ter2","user":"ann"}': '{"password":[redacted],"user":"ann"}',
    '{\\"password\\": \\"hun ter2\\"}': '{\\"password\\": [redacted]',
    "password=['hun', 'ter2']\nnext line": "password=[redacted]\nnext line",
    "Authorization: ApiKey hun; ter2\nHost: a": "Authorization: [redacted]\nHost: a",
    "authorization=Bearer hunter2 sent": "authorization=[redacted] sent",
    "password\x1b[0m=\x1b[35mhunter2\x1b[0m a=1": "password\x1b[0m=\x1b[35m[redacted] a=1",
    "cfg['password'] = 'hunter2';": "cfg['password'] = [redacted];",
    'using password "hunter2" now': "using password [redacted] now",
    "<password>hunter2</a>": "<password>[redacted]</a>",
    "password:\n  hunter2\nuser: ann": "password:\n  [redacted]\nuser: ann",
    '"password": [\n  "hunter2"\n]': '"password": [redacted]',
    "password=-----BEGIN KEY-----\nhunter2\n-----END KEY-----\nend": "password=[redacted]\nend",
    "key live-abcDEFghi: rejected": "key [redacted]",
    'as JSON "g\\u00e9h\\"eim"': 'as JSON "[redacted]"',
    "headers [(b'authorization', b'Bearer hunter2')]": "headers [(b'authorization', [redacted])]",
    "run --password hunter2 now": "run --password [redacted] now",
    "wrong password for ann": "wrong [redacted] for ann",
    "a secret p4$s+w that looks like a pattern": "a secret [redacted] that looks like a pattern",
    "é\ud800 password=sk-abc1": "é\ud800 password=[redacted]",
}


def test_matches_and_the_values_of_names_are_replaced(log, logged):
    for text in TEXTS:
        log.info(text)
    assert [each.message for each in logged()] == list(TEXTS.values())


def test_a_secret_is_found_in_the_whole_message_however_it_was_put_together(log, logged):
    log.info("%s-%s", "sk", "abc1")
    log.info("card-%d", 4111111111111111)
    log.info("password=%s", ["hunter2"])
    log.info("password=%s user=%s", "abc1")
    assert [each.message for each in logged()][:3] == ["[redacted]", "[redacted]", "password=[redacted]"]
    assert "abc1" not in logged()[3].message


def test_fields_are_redacted_by_name_and_by_content_at_any_depth(log, logged):
    with pb.context(Password=7):
        extra = {"body": {"db_password": ["x"], "note": ["sk-abc1"]}, "sk-abc2": 1}
        log.bind(headers=[("Authorization", "x"), ("Host", "y")], count=3, argv=["db", "--password", "x", "y"]).info(
            "hi", extra=extra
        )
    assert logged()[0].fields == {
        "Password": "[redacted]",
        "headers": [["Authorization", "[redacted]"], ["Host", "y"]],
        "count": 3,
        "argv": ["db", "--password", "[redacted]", "y"],
        "body": {"db_password": "[redacted]", "note": ["[redacted]"]},
        "[redacted]": "[redacted]",
    }


def test_random_entries_redact_what_a_plain_search_finds():
    chance = random.Random(1)
    atoms = ["ab", "B", "c", "-", " ", "1", r"\.", r"\d", ".", "[bc]", r"\b", "(?i:ab)", "(a|c)"]
    for _ in range(60):
        entry = (
            "".join(chance.choice(atoms) + chance.choice(["", "", "", "?", "*", "+", "{0,2}"]) for _ in range(3)) + "1"
        )
        pattern = re.compile(entry.replace(r"\b?", "").replace(r"\b*", "").replace(r"\b+", "").replace(r"\b{0,2}", ""))
        texts = ["".join(chance.choices(["ab", "AB", "B", "c", "-", " ", "1", "."], k=6)) for _ in range(100)]
        with pb.LogHub([sink := Collector()], redact=[pattern]):
            for text in texts:
                pb.get_logger("app").info("%s", text)
        assert ["[redacted]" in each for each in sink.messages] == [bool(pattern.search(text)) for text in texts], entry


def test_a_number_in_a_field_is_redacted():
    with pb.LogHub([sink := Collector()], redact=[r"4111\d{12}"]):
        pb.get_logger("app").info("paid", extra={"card": 4111111111111111, "amount": 4111})
    assert sink.records[0].fields == {"card": "[redacted]", "amount": 4111}


def test_every_way_in_is_redacted_in_every_sink(log, logged, tmp_path):
    secret = "-".join(["sk", "abc1"])
    stdlib = logging.Logger("stdlib")
    stdlib.addHandler(pb.Handler())
    for logger in log, stdlib:
        logger.info(secret)
        logger.info("%s", secret, extra={"key": secret})
        logger.error("failed", exc_info=ValueError(secret))
        logger.info("%s %s", "long" * 2000, secret)
    assert len(logged()) == len(records(tmp_path / "log.jsonl")) == 8
    assert all("[redacted]" in repr(each) and secret not in repr(each) for each in logged())
    assert secret not in (tmp_path / "log.jsonl").read_text()


def test_a_notice_about_a_sink_is_redacted():
    class Failing:
        def emit(self, records):
            raise OSError("refused sk-abc1")

    with pb.LogHub([Failing(), sink := Collector()], redact=[re.compile(r"SK-\w+", re.IGNORECASE)]):
        pb.get_logger("app").info("hi")
    assert sink.messages[1].endswith("refused [redacted]")
    assert sink.records[1].exception.endswith("refused [redacted]")


def test_shared_memory_recovery_a_dead_stub_and_the_fallback_have_no_secret(isolated):
    (isolated / "worker.py").write_text("""
import logging, os
class Worker:
    def die(self, key):
        logging.info("stub has %s", key), print("printed", key), os.write(2, f"wrote {key}\\n".encode())
        os._exit(1)
""")
    hub, environment = isolated.start_hub(r"[pb.JsonSink('log.jsonl')], redact=[r'sk-\w+']")
    writer = isolated.start(
        """
        key = "sk-" + "abc1"
        pb.install()
        with pb.StubPool("worker:Worker", stubs=1) as pool:
            try:
                pool.call("die", key)
            except pb.StubDied as error:
                say(str(error)), input()
        logging.info(f"unread {key}"), log.info("unread %s", key)
        say(1), input()
        logging.info("late %s", key), log.info("late %s", key, extra={"key": key}, exc_info=ValueError(key))
        """,
        env=environment,
    )
    death = writer.hear()
    assert all(f"{each} [redacted]" in death for each in ("stub has", "printed", "wrote")), death
    hub.freeze(), writer.tell(), writer.hear()
    assert not any(
        b"abc1" in (isolated.shm / name).read_bytes() for name in isolated.segments(environment["PBBACKEND_HUB"])
    )
    hub.kill(), hub.wait(), isolated.recover(), writer.tell()
    shown, saved = writer.finish().stderr, json.dumps(records(isolated / "log.jsonl"))
    assert (saved.count("unread [redacted]"), shown.count("late [redacted]")) == (2, 2)
    assert "abc1" not in death + saved + shown


@pytest.mark.parametrize(
    ("redact", "kind", "cause"),
    [
        ("password", TypeError, "must be a list"),
        (["a", None], TypeError, "entry 2 of redact must be text"),
        ([""], ValueError, "entry 1 of redact is empty"),
        (["x*"], ValueError, "matches empty text"),
        (["hunter2("], ValueError, "not a regular expression .* re.escape"),
    ],
)
def test_a_bad_entry_is_refused_without_being_quoted(redact, kind, cause):
    with pytest.raises(kind, match=cause) as refusal:
        pb.LogHub([], redact=redact)
    assert "hunter2" not in str(refusal.value)
