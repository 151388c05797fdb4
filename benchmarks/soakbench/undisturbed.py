"""The same rounds with no stubs, no pace and no kills. It also notes the right answers of every version."""

import json
import os
from typing import TYPE_CHECKING

from pbbackend.federation import Federation
from pbbackend.training import Callback
from soakbench import workload
from soakbench.plan import INPUTS, Plan

if TYPE_CHECKING:
    from pbbackend.training import Context


class Answers(Callback):
    def __init__(self) -> None:
        self.by_version: list[list[str]] = []

    def on_round_end(self, context: "Context") -> None:
        model = context.model
        self.by_version.append([workload.answer(model, input_id) for input_id in range(INPUTS)])

    on_train_start = on_round_end


def main() -> None:
    os.nice(5)
    plan, answers = Plan.inherited(), Answers()
    config = workload.config(plan, disturbed=False)
    Federation(
        config, out=plan.folder / "run", model=workload.Net, client=workload.StatefulClient, callbacks=[answers]
    ).run()
    (plan.folder / "answers.json").write_text(json.dumps(answers.by_version))


if __name__ == "__main__":
    main()
