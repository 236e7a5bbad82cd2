"""The `oarlock` command. Plugins add their subcommands with the `oarlock_commands` hook."""

from __future__ import annotations

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import oarlock
from oarlock.commands import bench, inspect
from oarlock.extension import list_plugins, plugin_commands


class _ExtensibleGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *plugin_commands()})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.commands.get(cmd_name) or plugin_commands().get(cmd_name)


@click.group(cls=_ExtensibleGroup)
@click.version_option(oarlock.__version__, prog_name="oarlock")
def main() -> None:
    """Train a model, prune it to 2:4, and run it faster than dense."""


main.add_command(bench)
main.add_command(inspect)


@main.command()
def plugins() -> None:
    """List the installed plugins, with their hooks and state."""
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("plugin", "version", "state", "hooks"):
        table.add_column(heading, overflow="fold")
    records = list_plugins()
    for record in records:
        cells = (
            record.name,
            f"{record.distribution} {record.version}",
            record.state,
            "\n".join(record.hooks),
        )
        table.add_row(*map(Text, cells))  # Text, so that nothing from a plugin is read as markup
    Console().print(table)
    for record in records:
        if record.reason:
            click.echo(f"{record.name} is {record.state}: {record.reason}")
