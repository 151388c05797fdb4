"""What a run reports was measured, and what it was told is used."""

from pbbackend.tracking import read_metrics
from pbbackend.training import Client, Report
from support.federation import column


def test_a_loss_that_a_client_did_not_measure_is_not_reported(run):
    class MeasuresOnce(Client):
        def train(self, reg=None):
            if self.round == 2 and self.client_id:
                self.loss = 10.0 * self.client_id

    class ReportsNone(Client):
        def get_report(self):
            return Report(self.client_id, 1, self.model.state_dict())

    out = run({"clients.total": 3}, client=MeasuresOnce).out
    assert column(out, "history", "train_loss") == [None, 15.0, None]
    assert sorted(filter(None, column(out, "clients", "loss"))) == [10.0, 20.0]
    assert sorted(each.value for each in read_metrics(out / "metrics.jsonl") if each.tag == "client/loss") == [10, 20]
    assert column(run({"train.rounds": 1}, client=ReportsNone).out, "history", "train_loss") == [None]
