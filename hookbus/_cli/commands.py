"""The `hookbus` command."""

import contextlib
import dataclasses
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from hookbus import __version__
from hookbus._cli import cleanup, summary, terminal
from hookbus._cli.inventory import inventory
from hookbus._delivery.sync import sync as sync_run
from hookbus._journal.contents import read_contents
from hookbus._journal.finding import find_run, run_folders, runs_root
from hookbus._text.messages import printable
from hookbus.errors import HookbusError, RunError

_json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (HookbusError, OSError) as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Look at runs and deliver them. RUN is a path, an id prefix, a name or "latest".

    Runs are looked for under .hookbus, or $HOOKBUS_DIR.
    """


@main.command()
@_json_flag
def runs(as_json: bool) -> None:
    """List runs, with what each sink still lacks."""
    rows = [summary.glance(folder) for folder in run_folders()]
    if as_json:
        click.echo(json.dumps(rows, indent=1))
    else:
        click.echo(terminal.runs_table(rows) if rows else f"There are no runs in {runs_root()}.")
    if unreadable := [row["error"] for row in rows if "error" in row]:
        raise RunError(" ".join(unreadable))


@main.command()
@click.argument("names", metavar="RUN...", nargs=-1, required=True)
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Write one page.")
@_json_flag
def show(names: tuple[str, ...], html: Path | None, as_json: bool) -> None:
    """Summarise runs, or overlay them on a page that needs no network."""
    found = [read_contents(folder) for folder in dict.fromkeys(map(find_run, names))]
    if html is not None:
        from hookbus._cli.page import render

        html.write_text(render(found), encoding="utf-8")
        click.echo(f"Wrote {html}", err=as_json)
    if as_json:
        details = [summary.details(run) for run in found]
        click.echo(json.dumps(details if len(names) > 1 else details[0], indent=1))
    elif html is None:
        click.echo("\n\n".join(map(terminal.run_summary, found)))
    if damaged := [f"{run.name}: {message}" for run in found for message in run.damage[:1]]:
        raise RunError(f"Everything else is shown. {' '.join(damaged)}")


def _parse_options(_: object, __: object, given: tuple[str, ...]) -> dict[str, Any]:
    options = {}
    for item in given:
        name, separator, value = item.partition("=")
        if not separator:
            raise click.BadParameter(f"{name!r} must be NAME=TEXT or NAME:=JSON.")
        try:
            options[name.removesuffix(":")] = json.loads(value) if name.endswith(":") else value
        except ValueError as error:
            raise click.BadParameter(f"the value of {name[:-1]!r} is not JSON: {error}") from None
    return options


@main.command()
@click.argument("run")
@click.option("--to", metavar="SINK", multiple=True, help="Deliver the whole run to this sink.")
@click.option(
    "-o",
    "--option",
    "options",
    metavar="NAME=TEXT",
    multiple=True,
    callback=_parse_options,
    help="An option for the sink. NAME:=JSON gives a number, list or boolean.",
)
@click.option("--follow", is_flag=True, help="Keep delivering until a live run ends.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=30.0,
    show_default=True,
    help="Give up after this many seconds without progress.",
)
def sync(
    run: str, to: tuple[str, ...], options: dict[str, Any], follow: bool, timeout: float
) -> None:
    """Finish a run's delivery, or replay it into another tracker."""
    if not sync_run(find_run(run), to, options, follow=follow, patience=timeout):
        raise click.ClickException("The run is not fully delivered.")
    click.echo("Delivered.")


@main.command()
@_json_flag
def plugins(as_json: bool) -> None:
    """List adapters, sinks and plugins, and say why any cannot load."""
    with contextlib.redirect_stdout(sys.stderr):  # Some packages print as they are imported.
        found = list(inventory())
    if as_json:
        click.echo(json.dumps([dataclasses.asdict(item) for item in found], indent=1))
        return
    rows = [[x.kind, x.name, x.distribution, x.problem or "ok"] for x in found]
    click.echo(terminal.table([["KIND", "NAME", "FROM", "STATE"], *rows]))


@main.command()
@click.argument("names", metavar="[RUN]...", nargs=-1)
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@click.option("--undelivered", is_flag=True, help="Also remove runs that a sink still lacks.")
@click.option("--journal-only", is_flag=True, help="Also remove runs that went to no named sink.")
def gc(names: tuple[str, ...], dry_run: bool, undelivered: bool, journal_only: bool) -> None:
    """Remove the folders of runs that every one of their sinks has in full."""
    freed = 0
    for folder in list(dict.fromkeys(map(find_run, names))) or run_folders():
        reason = cleanup.reason_to_keep(folder, undelivered=undelivered, journal_only=journal_only)
        if reason is not None:
            click.echo(printable(f"Kept {folder.name}: {reason}."))
            continue
        freed += cleanup.size_on_disk(folder)
        if not dry_run:
            shutil.rmtree(folder)
        click.echo(printable(f"{'Would remove' if dry_run else 'Removed'} {folder.name}."))
    click.echo(f"{'Would free' if dry_run else 'Freed'} {freed / 1e6:,.1f} MB.")
