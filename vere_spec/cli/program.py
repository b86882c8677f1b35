"""What both programs do round every command: help, failures and Ctrl-C."""

from __future__ import annotations

import atexit
import gc
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from vere_spec.cli.console import say, write
from vere_spec.errors import InputError

INTERRUPTED = 130
GRACE_SECONDS = 3.0
"""How long after Ctrl-C a solver's native code may keep the process from stopping."""

_UsageError: Any = typer.BadParameter.__base__
_interrupted, _told = threading.Event(), threading.Event()


class Command(TyperCommand):
    """Its help names each argument by its metavar alone."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(str(p.metavar) for p in self.params if p.param_type_name == "argument"), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters: list[Any] = self.get_params(ctx)
        arguments = [(p.metavar, p.help or "") for p in parameters if p.param_type_name == "argument"]
        options = [p.get_help_record(ctx) for p in parameters if p.param_type_name == "option"]
        for title, records in (("Arguments", arguments), ("Options", options)):
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=26)


class Program(TyperGroup):
    """Turns every failure into one message and an exit code; with `--json`, into one object as well."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["json"] = "--json" in args
        with _failures(ctx.meta["json"]):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _failures(ctx.meta["json"]):
            return super().invoke(ctx)


def make_app() -> typer.Typer:
    return typer.Typer(
        cls=Program,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"]},
    )


@contextmanager
def _failures(as_json: bool) -> Iterator[None]:
    try:
        yield
    except typer.Exit:
        raise
    except _UsageError as error:
        if as_json:
            _print_json(error.format_message(), 2)
        raise
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, KeyboardInterrupt) or _interrupted.is_set():  # a library may wrap Ctrl-C
            message, code = _interruption(), INTERRUPTED
        elif isinstance(error, InputError):
            message, code = str(error), 2
        else:
            traceback.print_exc()
            advice = "Please report it with the lines above."
            message, code = f"this is a fault in vere-spec, not in your files: {error!r}. {advice}", 4
        _tell(message, code, as_json)
        raise typer.Exit(code) from None


def _interruption() -> str:
    return "interrupted" + ". Run the same command again to resume." * (sys.argv[1:2] in (["batch"], ["acasxu"]))


def _tell(message: str, code: int, as_json: bool) -> None:
    _told.set()
    say(f"error: {message}")
    if as_json:
        _print_json(message, code)


def _print_json(message: str, code: int) -> None:
    write(json.dumps({"error": message, "exit_code": code}) + "\n")


def start(app: typer.Typer, name: str) -> None:
    """Run `app` as this process."""
    # Imports make most of a short run's objects. Collecting among them, now or at exit, would be a third of its time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    as_json = "--json" in sys.argv
    if as_json:  # whatever a library prints goes to stderr
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    elif sys.stdout:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    listener, alarm = socket.socketpair()
    alarm.setblocking(False)
    signal.set_wakeup_fd(alarm.detach())
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    threading.Thread(target=_watch, args=(listener, as_json), daemon=True).start()
    try:
        app(prog_name=name)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _interrupt(*_: object) -> None:
    """Only the first: another would break into the cleaning up."""
    if not _interrupted.is_set():
        _interrupted.set()
        sys.unraisablehook = lambda _: None  # inside a callback from C it is lost, and `_watch` takes over
        raise KeyboardInterrupt


def _watch(listener: socket.socket, as_json: bool) -> None:
    """Python acts on a signal only between its own instructions, so a thread ends what does not stop by itself."""
    while listener.recv(1) != bytes([signal.SIGINT]):
        pass
    time.sleep(GRACE_SECONDS)
    if not _told.is_set():
        _tell(_interruption(), INTERRUPTED, as_json)
    os._exit(INTERRUPTED)
