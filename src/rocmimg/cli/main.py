"""The entry point. Commands import what they need when they run, so that --help and `list` start at once."""

from __future__ import annotations

import atexit
import gc
import signal
import sys

import click

from rocmimg import __version__
from rocmimg.cli import building, checking, examining, running, shipping, terminal

INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="rocmimg")
@click.option("--debug", is_flag=True, help="Show each command that is run, and tracebacks.")
def cli(debug: bool) -> None:
    """Build and check Docker images for RL training stacks on AMD ROCm bases."""


for module in (building, checking, examining, running, shipping):
    for value in vars(module).values():
        if isinstance(value, click.Command):
            cli.add_command(value)


def main(arguments: list[str] | None = None) -> int:
    gc.set_threshold(100_000)  # start-up makes many objects and almost no garbage
    atexit.register(gc.freeze)  # spares the interpreter's last collection
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # Accepted after the command too, where people type it.
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if "--debug" in own:
        import logging

        arguments.remove("--debug")
        logging.basicConfig(format="%(message)s")
        logging.getLogger("rocmimg").setLevel(logging.DEBUG)
    # CI cancels a job with SIGTERM, which needs the same clean-up as Ctrl-C.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    terminal.json_documents.clear()
    try:
        return int(cli.main(arguments, prog_name="rocmimg", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted.", err=True)
        return INTERRUPTED
    except Exception as error:
        from rocmimg.system.crashes import as_reportable

        reportable = as_reportable(error)
        terminal.show_error(reportable)
        if "--json" in own and not terminal.json_documents:  # a second document would make the output invalid
            terminal.show_json({"error": reportable.to_json()})
        return reportable.exit_code
