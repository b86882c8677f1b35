"""What both programs do round every command: help, failures and Ctrl-C."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from click.exceptions import Exit

from vere_spec import watchdog
from vere_spec.cli.console import tell, write_error
from vere_spec.errors import InputError

INTERRUPTED = 130
GRACE_SECONDS = 3.0
"""How long after Ctrl-C a solver's native code may keep the process from stopping."""

_interrupted, _told = threading.Event(), threading.Event()


class Argument(click.Argument):
    """Its metavar says how many values it takes: `[PROP]` may be left out, and `PROP...` repeated."""

    def __init__(self, name: str, metavar: str, text: str, kind: Any = Path) -> None:
        super().__init__([name], "[" not in metavar, metavar=metavar, type=kind, nargs=-1 if "..." in metavar else 1)
        self.text = text


class Command(click.Command):
    """Its help puts the arguments first, and says what each is."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(str(p.metavar) for p in self.params if isinstance(p, Argument)), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(p.metavar, p.text) for p in self.params if isinstance(p, Argument)]
        options = [p.get_help_record(ctx) for p in self.get_params(ctx) if isinstance(p, click.Option)]
        for title, records in (("Arguments", arguments), ("Options", options)):
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=26)


def command(*parameters: click.Parameter, kind: type[Command] = Command, **more: Any) -> Callable[[Any], Command]:
    """Make a function a command, which gets these parameters as keyword arguments."""
    return click.command(cls=kind, params=list(parameters), **more)


class Group(click.Group):
    """Its help lists the commands in the order given."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(self.commands)


class Program(Group):
    """Turns every failure into one message and an exit code; with `--json`, into one object as well."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(context_settings={"help_option_names": ["--help", "-h"]}, **settings)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["json"] = "--json" in args
        with _failures(ctx.meta["json"]):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _failures(ctx.meta["json"]):
            return super().invoke(ctx)


@contextmanager
def _failures(as_json: bool) -> Iterator[None]:
    try:
        yield
    except Exit:
        raise
    except click.UsageError as error:
        if as_json:
            write_error(error.format_message(), 2)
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
        raise Exit(code) from None


def _interruption() -> str:
    return "interrupted" + ". Run the same command again to resume." * (sys.argv[1:2] in (["batch"], ["acasxu"]))


def _tell(message: str, code: int, as_json: bool) -> None:
    _told.set()
    tell(message, code, as_json)


def start(app: Program, name: str) -> None:
    """Run `app` as this process."""
    watchdog.start(time.monotonic() - min(time.process_time(), 0.3))  # Python itself has taken that long to start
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
    except SystemExit as end:
        if watchdog.ended_late() and isinstance(end.code, int):
            os._exit(end.code)  # all is written and flushed, and unloading torch can take a second
        raise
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
