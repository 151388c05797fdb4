import pytest

import pbbackend as pb
from support import faulty_gpu


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_stub_is_replaced_once_its_cuda_context_has_faulted_and_not_for_a_lesser_error(rig, concurrency):
    pool = rig.start(worker=f"{faulty_gpu.__file__}:Worker", concurrency=concurrency)
    pid = pool.call("pid")
    with pytest.raises(pb.StubError, match=faulty_gpu.ERROR):
        pool.call("raises", False)
    assert pool.call("pid") == pid
    for method in "raises", "catches", "streams":
        with pytest.raises(pb.StubDied, match=rf"^stub-0 \(pid {pid}\) ended because its CUDA context") as caught:
            list(pool.stream(method, True)) if method == "streams" else pool.call(method, True)
        assert faulty_gpu.ERROR in str(caught.value)
        faulted, pid = pid, pool.call("pid")
        assert pid != faulted
