"""Reading a repository, which starts no process."""

import pytest

import pbbackend as pb
from pbbackend.serving import ModelServer
from pbbackend.serving._control import Control
from pbbackend.serving._repository import find_folders, read_sources
from pbbackend.serving._signature import Signature
from pbbackend.serving.triton.config import read_labels
from pbbackend.serving.triton.unsupported import without_effect
from support.serving import EXAMPLES, write_model

INPUT = 'input { name: "x" data_type: TYPE_FP32 dims: [2] }\n'
ENSEMBLE = 'platform: "ensemble" ensemble_scheduling { step { model_name: "a" } }\n'


def find_models(path, **control):
    return [source for folder in find_folders([path]).values() for source in read_sources(folder, Control(**control))]


def read(tmp_path, config, **options):
    write_model(tmp_path, "m", config, **options)
    return find_models(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('platform: "ensemble"', "an ensemble needs both"),
        ('ensemble_scheduling { step { model_name: "a" } }', "an ensemble needs both"),
        (ENSEMBLE + "instance_group { count: 2 }", "an ensemble cannot have instance_group"),
        (ENSEMBLE.replace('"a"', '"a" model_namespace: "n"'), "not supported .model_namespace"),
        ('sequence_batching { state { input_name: "s" } }', "not supported .sequence_batching.state"),
        ('batch_input [{ kind: BATCH_ELEMENT_COUNT target_name: "n" }]', "not supported .batch_input"),
        ('model_repository_agents { agents { name: "checksum" } }', "not supported .model_repository_agents"),
        ('input { name: "x" is_shape_tensor: true }', "is_shape_tensor is not supported"),
        ('runtime: "other.py"', "runtime 'other.py' is not supported"),
        ('backend: "onnxruntime"', "backend 'onnxruntime' is not supported"),
        ('platform: "pytorch_libtorch"', "platform 'pytorch_libtorch' is not supported"),
        ("\nmax_batchsize: 8", r'config.pbtxt:2:1 .* no field named "max_batchsize"'),
        ("dynamic_batching { preferred_size: 8 }", 'no field named "preferred_size"'),
        ("input { data_type: FP32 }", "no value named FP32"),
        ("input {", "config.pbtxt:1"),
        ('name: "other"', "names the model 'other', but its folder is 'm'"),
        ('default_model_filename: "../../elsewhere.py"', "must be a .py file in the version's folder"),
        ('default_model_filename: "net.py"', "there is no file .*1/net.py"),
        ("version_policy { specific { versions: [1, 3] } }", "asks for version 3, which has no folder"),
        ("version_policy { all {} latest {} }", '"latest" is specified along with field "all"'),
        ("instance_group { count: -1 }", "count -1"),
        ("instance_group { passive: true }", "every instance_group is passive"),
    ],
)
def test_a_config_that_cannot_be_served_says_why(tmp_path, config, message):
    with pytest.raises(pb.ConfigError, match=f"model 'm' cannot be served: .*{message}"):
        read(tmp_path, config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "no input and no output"),
        (INPUT + INPUT, "input 'x' is listed twice"),
        (INPUT + "max_batch_size: -1", "max_batch_size is -1"),
        ('input { name: "x" dims: 1 }', "input 'x' has no data_type"),
        ('output { name: "y" data_type: TYPE_BOOL }', "output 'y' has no dims"),
        (INPUT.replace("[2]", "[0]"), r"input 'x' has dims \[0\]"),
        (INPUT.replace("[2]", "[2] reshape { shape: [3] }"), r"cannot be reshaped to \[3\]"),
    ],
)
def test_an_invalid_input_or_output_is_named(tmp_path, config, message):
    with pytest.raises(pb.ConfigError, match=message):
        Signature(read(tmp_path, config)[0].config)


def test_tuning_meant_for_triton_is_accepted_and_reported(tmp_path):
    config = """
        backend: "python"  # A comment.
        model_transaction_policy { decoupled: false }
        dynamic_batching { preferred_batch_size: [4, 8] priority_queue_policy { key: 1 value { max_queue_size: 2 } } }
        model_warmup [{ name: "w" inputs { key: "x" value: { data_type: TYPE_FP32 dims: 2 zero_data: true } } }]
        optimization { cuda { graphs: true } }
        parameters: { key: "EXECUTION_ENV_PATH", value: { string_value: "env.tar.gz" } }
        parameters: { key: "greeting", value: { string_value: "grüß" } }
    """
    (source,) = read(tmp_path, config)
    assert source.config["parameters"]["greeting"] == {"string_value": "grüß"}
    assert without_effect(source.config) == ["optimization", "EXECUTION_ENV_PATH"]


@pytest.mark.parametrize(
    ("policy", "versions"),
    [("", ["10"]), ("all {}", ["1", "2", "10"]), ("specific { versions: [2, 1] }", ["1", "2"])],
)
def test_the_version_policy_chooses(tmp_path, policy, versions):
    sources = read(tmp_path, f"version_policy {{ {policy} }}", versions=(1, 2, 10, "011", "backup"))
    assert [source.version for source in sources] == versions


def test_a_gpu_group_has_its_count_on_each_gpu(tmp_path):
    (source,) = read(tmp_path, "instance_group [{ count: 2 gpus: [0, 1] }, { kind: KIND_MODEL }]")
    found = [(each["model_instance_kind"], each["model_instance_device_id"]) for each in source.instance_args]
    assert sorted(found) == [("GPU", "0"), ("GPU", "0"), ("GPU", "1"), ("GPU", "1"), ("MODEL", "0")]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_config_saved_on_another_system_reads_the_same(tmp_path, encoding, newline):
    text = "# Größe\n" + (EXAMPLES / "models" / "add_sub" / "config.pbtxt").read_text()
    (write_model(tmp_path, "add_sub", None) / "config.pbtxt").write_text(text, encoding, newline=newline)
    assert find_models(tmp_path)[0].config == find_models(EXAMPLES / "models")[0].config


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 2)])
def test_a_config_in_another_encoding_is_refused_for_that(tmp_path, encoding, line):
    (write_model(tmp_path, "m", None) / "config.pbtxt").write_text(INPUT + "# Größe", encoding)
    with pytest.raises(pb.ConfigError, match=f"config.pbtxt:{line} is not UTF-8"):
        find_models(tmp_path)


def test_labels_are_the_files_lines_however_it_was_saved(tmp_path):
    (source,) = read(tmp_path, 'output { name: "y" label_filename: "labels.txt" }')
    with pytest.raises(pb.ConfigError, match=r"labels\.txt cannot be read: No such file"):
        read_labels(source.folder, source.config)
    (source.folder / "labels.txt").write_text("äpple \n\ngreen plum\n \n", "utf-8-sig", newline="\r\n")
    assert read_labels(source.folder, source.config) == {"y": ["äpple", "", "green plum"]}


def test_a_named_config_replaces_the_usual_one_where_a_model_has_it(tmp_path):
    for name in "a", "b":
        write_model(tmp_path, name, "max_batch_size: 1")
    (tmp_path / "a" / "configs").mkdir()
    (tmp_path / "a" / "configs" / "large.pbtxt").write_text("max_batch_size: 8")
    assert [source.config["max_batch_size"] for source in find_models(tmp_path, config_name="large")] == [8, 1]


def test_a_name_cannot_be_in_two_repositories(tmp_path):
    repositories = [write_model(tmp_path / each, "m", INPUT).parent for each in ("one", "two")]
    with pytest.raises(pb.ConfigError, match=r"model 'm' is in both .*one and .*two"):
        find_folders(repositories)


def test_a_folder_that_is_no_repository_says_what_it_is(tmp_path):
    with pytest.raises(pb.ConfigError, match="cannot be read: No such file"):
        find_models(tmp_path / "absent")
    (tmp_path / ".git").mkdir()
    with pytest.raises(pb.ConfigError, match="holds no model"):
        ModelServer(tmp_path).start()
    folder = write_model(tmp_path, "m", INPUT, versions=())
    with pytest.raises(pb.ConfigError, match="is one model: serve the folder that holds it"):
        find_models(folder)
    with pytest.raises(pb.ConfigError, match=r"no version to serve, such as 1/model\.py"):
        find_models(tmp_path)
