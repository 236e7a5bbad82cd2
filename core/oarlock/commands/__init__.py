"""What the subcommands of `oarlock`, a plugin's among them, use to print alike."""

from oarlock.commands._output import plain_errors, print_table, printable

__all__ = ["plain_errors", "print_table", "printable"]
