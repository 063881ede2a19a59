"""A command that lists its flags in sections, suggests our name for another server's flag, and refuses repeats."""

from collections import Counter, defaultdict
from typing import Any

from typer.core import TyperCommand

from triton_ssd.config.settings import OTHER_NAMES


class HelpfulCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            self._refuse_repeats(ctx, args)
            return super().parse_args(ctx, args)
        except Exception as error:  # NoSuchOption, whose module differs between Typer's releases
            if meant := OTHER_NAMES.get(getattr(error, "option_name", "").lstrip("-")):
                own = [flag for parameter in self.params for flag in parameter.opts if flag == f"--{meant}"]
                vars(error)["possibilities"] = own
            raise

    def _refuse_repeats(self, ctx: Any, args: list[str]) -> None:
        """The parser would keep the last value of a flag, and drop the others in silence."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, times in Counter(given).items():
            is_harmless = getattr(flag, "is_flag", False) and not flag.secondary_opts  # as --verbose is
            is_size = type(flag.default) is int  # of a measurement, as --repeats is. A script may override its own.
            if times > 1 and not (flag.multiple or is_harmless or is_size):
                names = "/".join([*flag.opts, *flag.secondary_opts])
                ctx.fail(f"{names} is given {times} times. Keep one of them.")

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Typer has sections only in its rich help, which is slow to import and takes brackets for markup."""
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                own = f"{parameter.param_type_name.title()}s"  # Arguments or Options
                sections[getattr(parameter, "rich_help_panel", None) or own].append(record)
        for heading in sorted(sections, key=lambda heading: heading != "Arguments"):
            with formatter.section(heading):
                formatter.write_dl(sections[heading])
