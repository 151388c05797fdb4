"""Loading, reloading and unloading, on a server of its own."""

import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.logs import until
from support.serving import either_server, write_model
from support.serving_features import NEVER_US, ensemble, script_ensemble
from support.serving_scripts import DECOUPLED, SYNC, Failure, Scripts, differs_from_triton, write_script


def source(*, edition=0, initialize="pass"):
    return f"""{SYNC}
        EDITION = {edition}

        def initialize(self, args):
            super().initialize(args)
            {initialize}

        def finalize(self):
            self.mark(f"finalized {{os.getpid()}}")
    """


class Repository(Scripts):
    def __init__(self, host, folder):
        super().__init__(host, folder)
        self.path = folder / "models"

    def write(self, name, config="", *, versions=(1,), **options):
        shutil.rmtree(self.path / name, ignore_errors=True)
        write_script(self.path, name, config, source(**options), versions=versions)

    def load(self, name, **parameters):
        """The error, or None."""
        answer = self.host.ask(f"/v2/repository/models/{name}/load", {"parameters": parameters})
        return None if answer.status == 200 else Failure(answer.error)

    def unload(self, name, **parameters):
        assert self.host.ask(f"/v2/repository/models/{name}/unload", {"parameters": parameters}).status == 200

    def index(self, name, **body):
        found = self.host.ask("/v2/repository/index", body).json
        return [{key: value for key, value in each.items() if key != "name"} for each in found if each["name"] == name]

    def is_ready(self, name):
        return self.host.ask(f"/v2/models/{name}/ready").status == 200


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loading")
    write_script(folder / "models", "streaming", DECOUPLED)
    write_script(folder / "models", "broken", source=source(initialize="raise OSError('the weights are missing')"))
    write_script(folder, "outside")
    flags = "--model-control-mode=explicit", "--load-model=streaming", "--load-model=broken", "--exit-on-error=false"
    with either_server(folder, folder / "models", *flags) as host, contextlib.closing(Repository(host, folder)) as made:
        yield made


def test_a_broken_model_leaves_the_others_served_and_the_server_unready(repository):
    [entry] = repository.index("broken")
    assert (entry["version"], entry["state"]) == ("1", "UNAVAILABLE")
    assert "the weights are missing" in entry["reason"]
    assert repository.index("broken", ready=True) == []
    assert repository.index("streaming", ready=True) == [{"version": "1", "state": "READY"}]
    assert (repository.is_ready("streaming"), repository.is_ready("broken")) == (True, False)
    assert repository.host.ask("/v2/health/ready").status == 400
    assert isinstance(repository.run("broken", "pass"), Failure)


def test_a_model_is_loaded_reloaded_only_if_it_changed_and_unloaded_after_its_requests(repository):
    repository.write("life")
    assert repository.index("life") == [{}]
    assert repository.run("life", "pass").startswith("NOT_FOUND")
    for _ in range(2):  # Triton takes the bytecode of the first load for a change.
        assert repository.load("life") is None
    pid = repository.run("life", "result = os.getpid()")
    assert repository.load("life") is None
    with repository.holding("life", "result = os.getpid()") as last:
        repository.unload("life")
        assert isinstance(repository.run("life", "pass"), Failure)
        assert not repository.is_ready("life")
    assert repository.result(last) == pid
    repository.wait_for(f"finalized {pid}")
    until(lambda: repository.index("life") == [{"version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}])


def test_no_request_fails_during_a_reload_and_a_reload_that_fails_changes_nothing(repository):
    repository.write("busy", edition=1)
    assert repository.load("busy") is None
    pid, done = repository.run("busy", "result = os.getpid()"), threading.Event()

    def ask():
        editions = []
        while not done.wait(0.005):
            editions.append(repository.run("busy", "result = self.EDITION"))
        return [*editions, repository.run("busy", "result = self.EDITION")]

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(ask) for _ in range(2)]
        try:
            repository.write("busy", edition=2, initialize="raise ValueError('a bad edit')")
            assert "a bad edit" in repository.load("busy")
            assert repository.is_ready("busy")
            repository.write("busy", edition=3, versions=(1, 2))
            assert repository.load("busy") is None
        finally:
            done.set()
    for editions in (client.result() for client in clients):
        assert set(editions) == {1, 3}
        assert editions == sorted(editions)
    assert repository.index("busy", ready=True) == [{"version": "2", "state": "READY"}]
    repository.wait_for(f"finalized {pid}")


@differs_from_triton("forgets the sequence")
def test_a_sequence_goes_on_in_its_old_instance_across_a_reload(repository):
    config = f"sequence_batching {{ max_sequence_idle_microseconds: {NEVER_US} }}"
    repository.write("chat", config, edition=1)
    assert repository.load("chat") is None
    pid = repository.run("chat", "result = os.getpid()", sequence_id=1, sequence_start=True)
    (repository.path / "chat" / "config.pbtxt").write_text(
        (repository.path / "chat" / "config.pbtxt").read_text() + "\ninstance_group { kind: KIND_MODEL }"
    )
    assert repository.load("chat") is None
    kind = "result = self.args['model_instance_kind']"
    assert repository.run("chat", kind, sequence_id=2, sequence_start=True, sequence_end=True) == "MODEL"
    assert repository.run("chat", kind, sequence_id=1, sequence_end=True) == "CPU"
    repository.wait_for(f"finalized {pid}")


def test_a_model_can_load_another_as_it_initializes_and_an_ensemble_brings_its_steps(repository):
    repository.write("step")
    write_model(repository.path, "chain", script_ensemble("step"))
    repository.write("needy", initialize="pb_utils.load_model('chain')")
    assert repository.load("needy") is None
    assert repository.run("needy", "result = read(call('chain', 'result = 4').exec())") == 4
    assert repository.run("needy", "pb_utils.unload_model('chain', unload_dependents=True)") is None
    until(lambda: not repository.is_ready("step") and not repository.is_ready("chain"))


def test_an_ensemble_is_not_ready_without_its_step(repository):
    repository.write("part", DECOUPLED)
    write_model(repository.path, "whole", script_ensemble("part"))
    assert repository.load("whole") is None
    repository.unload("part")
    until(lambda: repository.index("whole")[0]["state"] == "UNAVAILABLE")
    assert not repository.is_ready("whole")


@differs_from_triton("waits for ever")
def test_a_model_that_loads_itself_as_it_initializes_fails_at_once(repository):
    repository.write("selfish", initialize="pb_utils.load_model('selfish')")
    assert "cannot wait for model 'selfish'" in repository.load("selfish")


def step(inputs, outputs, model="streaming"):
    return model, inputs, outputs


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (script_ensemble("absent"), "has no model 'absent'"),
        (script_ensemble("wrong"), "cannot wait for model 'wrong'"),
        (script_ensemble("streaming").replace("-1", "7"), "has no version '7'"),
        (ensemble(["code"], ["result"], step({"text": "code"}, {"result": "result"})), "has no input 'text'"),
        (ensemble(["code"], ["result"], step({"code": "code"}, {"result": "r"})), "no step gives the tensor 'result'"),
        (ensemble(["code", "n"], ["result"], step({"code": "code"}, {"result": "result"})), "takes the input 'n'"),
        (ensemble(["n"], ["result"], step({"code": "n"}, {"result": "result"})), "'n' is INT32 [1] in the ensemble"),
        (ensemble(["code"], ["result"], *[step({"code": "code"}, {"result": "result"})] * 2), "more than one source"),
        (ensemble([], ["result"], step({"code": "result"}, {"result": "result"})), "its steps form a loop"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_an_ensemble_whose_steps_do_not_fit_is_refused(repository, config, message):
    shutil.rmtree(repository.path / "wrong", ignore_errors=True)
    write_model(repository.path, "wrong", config)
    refusal = repository.load("wrong")
    assert refusal is not None
    assert message in refusal or repository.host.is_triton


@pytest.mark.parametrize("name", ["absent", "..", "..%2Foutside", "%2Ftmp", "streaming%2F1"])
def test_only_a_folder_of_the_repository_can_be_loaded(repository, name):
    assert repository.load(name) is not None
    assert repository.index("outside") == repository.index("../outside") == []


@differs_from_triton("takes a config and files from the client")
@pytest.mark.parametrize("parameters", [{"config": json.dumps({"backend": "python"})}, {"file:1/model.py": "cGFzcw=="}])
def test_a_load_cannot_bring_a_config_or_files(repository, parameters):
    assert f"{next(iter(parameters))!r} is not supported" in repository.load("streaming", **parameters)
