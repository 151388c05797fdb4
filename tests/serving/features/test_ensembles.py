"""Ensembles. Their steps double a number, and may add another."""

from support.serving_scripts import Failure, differs_from_triton


def infer(scripts, model, outputs=(), **inputs):
    shapes = {name: [len(rows), 1] if model == "diamond" else [1] for name, rows in inputs.items()}
    tensors = [{"name": name, "datatype": "INT32", "shape": shapes[name], "data": inputs[name]} for name in inputs]
    body = {"inputs": tensors} | ({"outputs": [{"name": name} for name in outputs]} if outputs else {})
    answer = scripts.host.ask(f"/v2/models/{model}/infer", body)
    if answer.status != 200:
        return Failure(answer.error)
    return {each["name"]: (each["shape"], each["data"]) for each in answer.json["outputs"]}


def test_steps_run_as_their_inputs_come_and_an_optional_input_may_be_left_out(scripts):
    first = ([2, 1], [2, 4])
    assert infer(scripts, "diamond", a=[1, 2], b=[10, 20]) == {"first": first, "joined": ([2, 1], [24, 48])}
    assert infer(scripts, "diamond", a=[1, 2], b=[10, 20], c=[50, 0]) == {"first": first, "joined": ([2, 1], [124, 48])}


def test_a_steps_error_is_the_ensembles(scripts):
    assert "it is negative" in infer(scripts, "diamond", a=[1], b=[-1])


def test_a_step_that_no_requested_output_needs_does_not_run(scripts):
    assert infer(scripts, "diamond", ["first"], a=[1], b=[-1]) == {"first": ([1, 1], [2])}


def test_an_ensemble_without_batches_can_have_a_step_with_them_that_is_an_ensemble(scripts):
    assert infer(scripts, "unbatched", a=[3]) == {"b": ([1], [18])}


def test_a_step_gets_the_requests_id_and_parameters(scripts):
    code = "result = [request.request_id(), json.loads(request.parameters())]"
    assert scripts.run("around_plain", code, id="r1", tone="dry") == ["r1", {"tone": "dry"}]


def test_metadata_and_config_describe_an_ensemble(scripts):
    assert scripts.host.ask("/v2/models/diamond").json["platform"] == "ensemble"
    assert scripts.host.ask("/v2/models/diamond/ready").status == 200
    assert scripts.host.ask("/v2/models/pipeline/config").json["model_transaction_policy"] == {"decoupled": True}


def test_each_response_of_a_decoupled_step_passes_through_the_next_in_order(stream):
    code = """
        for n in range(300):
            code = np.array([f"result = {n}"], object)
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("result", code)]))
        sender.send(flags=FINAL)
    """
    assert stream.results(stream.send("pipeline", code)) == list(range(300))


def test_a_tensor_that_a_step_left_out_is_left_out_of_the_response_and_missing_for_the_next_step(scripts, stream):
    assert scripts.run("around_plain", "response = pb_utils.InferenceResponse([])") is ...
    assert "input" in stream.result(stream.send("pipeline", "sender.send(pb_utils.InferenceResponse([]), FINAL)"))


@differs_from_triton("2.51 has no response parameters")
def test_a_steps_response_can_set_the_sequence_of_the_next_step(stream):
    code = """
        code = pb_utils.Tensor("result", np.array(["result = [request.correlation_id(), request.flags()]"], object))
        for marks in {"sequence_id": 9, "sequence_start": True}, {"sequence_id": 9}, {}:
            sender.send(pb_utils.InferenceResponse([code], parameters=marks))
        sender.send(flags=FINAL)
    """
    assert stream.results(stream.send("pipeline", code, sequence_id=1, sequence_end=True)) == [[9, 1], [9, 0], [1, 2]]


@differs_from_triton("2.51 lets the step run on")
def test_cancelling_reaches_the_step_that_is_running(scripts):
    future = scripts.begin("around_plain", "self.mark('step'); until(request.is_cancelled); self.mark('step saw it')")
    scripts.wait_for("step")
    future.cancel()
    scripts.wait_for("step saw it")


@differs_from_triton("does not restart an instance")
def test_the_death_of_a_steps_stub_fails_that_request_alone(scripts):
    assert "the step 'plain' failed" in scripts.run("around_plain", "os.kill(os.getpid(), 9)")
    assert scripts.run("around_plain", "result = 1") == 1
