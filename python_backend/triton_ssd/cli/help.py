"""Help in sections. Typer has them only in its rich help, which is slow to import and takes brackets for markup."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand


class SectionedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                own = f"{parameter.param_type_name.title()}s"  # Arguments or Options
                sections[getattr(parameter, "rich_help_panel", None) or own].append(record)
        for heading in sorted(sections, key=lambda heading: heading != "Arguments"):
            with formatter.section(heading):
                formatter.write_dl(sections[heading])
