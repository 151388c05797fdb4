"""The flower section, for a run whose clients are Flower's."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from pbbackend.config._schema import Section
from pbbackend.config._values import Table
from pbbackend.config.paths import Code


class FlowerTable(Table):
    """Its keys are any text, such as "local-epochs"."""

    has_arguments = False


class FlowerSection(Section):
    client: Annotated[str, Code(example="client_fn")] | None = None
    run_config: FlowerTable = FlowerTable()
    fit_config: FlowerTable = FlowerTable()
    evaluate_config: FlowerTable = FlowerTable()
    on_fit_config_fn: Annotated[str, Code(example="fit_config")] | None = None
    on_evaluate_config_fn: Annotated[str, Code(example="evaluate_config")] | None = None
    fraction_evaluate: Annotated[float, Field(ge=0, le=1)] = 1.0

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        for key in "evaluate_config", "on_evaluate_config_fn":
            if getattr(self, key) and not self.fraction_evaluate:
                raise ValueError(f"flower.{key} is set, but flower.fraction_evaluate is 0, so no client evaluates")
        return self

    def without_secrets(self) -> Self:
        return self.model_copy(update={key: each.without_secrets() for key, each in self if isinstance(each, Table)})
