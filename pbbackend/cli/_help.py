"""Help that names an argument as the manual does. Newer versions of typer write `{DIR}` and `DIR <path>`."""

from typing import Any, get_type_hints

from typer.core import TyperCommand

from pbbackend._util.addresses import hide_in_text


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """A usage error quotes the argument, which may be an address with a password."""
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if "message" in vars(error):
                vars(error)["message"] = hide_in_text(vars(error)["message"])
            raise

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.get_params(ctx) if each.param_type_name == "argument"]
        return ["[OPTIONS]", *(f"{each.metavar}{'' if each.nargs == 1 else '...'}" for each in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows: dict[str, list[tuple[str, str]]] = {"argument": [], "option": []}
        hints = get_type_hints(self.callback, include_extras=True)
        for each in self.get_params(ctx):
            if each.param_type_name == "argument":  # A new click erases it under the typer that Flower asks for.
                vars(each)["help"] = hints[str(each.name)].__metadata__[0].help
            if record := each.get_help_record(ctx):
                kind, text = each.param_type_name, record[1].replace("\\[", "[")  # That typer escapes it for rich.
                rows[kind].append((str(each.metavar) if kind == "argument" else record[0], text))
        for kind, records in rows.items():
            if records:
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl(records)
