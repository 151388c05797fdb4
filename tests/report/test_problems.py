import pbbackend as pb
from pbbackend.report._problems import read_problems


def test_warnings_in_compressed_files_count_and_a_damaged_file_is_named(tmp_path):
    with pb.LogHub([pb.JsonSink(tmp_path / "log.jsonl", max_bytes=1, compress="gzip")]):
        for number in range(4):
            pb.get_logger("app").warning("slow %d", number)
    (tmp_path / "log.jsonl.2.gz").write_bytes(b"\x1f\x8b")
    assert read_problems(tmp_path / "log.jsonl", notes := []).warnings == 3
    assert notes == ["Left out the rest of log.jsonl.2.gz, which is damaged or cut short."]
