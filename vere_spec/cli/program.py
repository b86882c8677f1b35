"""What `vere-spec` and `vere-spec-solver` share: the layout of help pages, error handling and Ctrl-C."""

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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import click
from click.exceptions import Exit

from vere_spec import watchdog
from vere_spec.cli.console import report_error, write_json
from vere_spec.errors import InputError

INTERRUPTED = 130
GRACE_SECONDS = 3.0
"""How long after Ctrl-C the process is ended by force, if native code has not returned."""

_interrupted, _error_reported = threading.Event(), threading.Event()


class Argument(click.Argument):
    """An argument with a help text. The metavar sets the arity: `[PROP]` is optional, and `PROP...` repeats."""

    def __init__(self, name: str, metavar: str, text: str, kind: Any = Path) -> None:
        super().__init__([name], "[" not in metavar, metavar=metavar, type=kind, nargs=-1 if "..." in metavar else 1)
        self.text = text


class Command(click.Command):
    """A command whose help page describes its arguments before its options."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(str(p.metavar) for p in self.params if isinstance(p, Argument)), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(p.metavar, p.text) for p in self.params if isinstance(p, Argument)]
        options = [p.get_help_record(ctx) for p in self.get_params(ctx) if isinstance(p, click.Option)]
        for title, records in (("Arguments", arguments), ("Options", options)):
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=26)


class Group(click.Group):
    """A group whose help page lists the commands in the order given."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(self.commands)


class Program(Group):
    """The top-level group. It turns every exception into a message and an exit code, and with `--json` an object."""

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
            write_json({"error": error.format_message(), "exit_code": 2})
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
        _error_reported.set()
        report_error(message, code, as_json)
        raise Exit(code) from None


def _interruption() -> str:
    resumes = sys.argv[1:2] in (["batch"], ["acasxu"])
    return "interrupted. Run the same command again to resume." if resumes else "interrupted"


def start(app: Program, name: str) -> None:
    """Run `app` as the main program of this process."""
    watchdog.start(watchdog.now() - min(time.process_time(), 0.3))  # count Python's own start-up time
    # Imports create most objects of a short run. Garbage-collecting them takes a fifth of its time.
    gc.set_threshold(100_000)
    # torch's idle threads spin for milliseconds by default. On busy cores that slows the others many times over.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    codes: list[int] = []
    if not atexit._ncallbacks():  # the first handler runs last, so it cuts off no other
        atexit.register(lambda: codes and _exit_now(codes[0]))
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
        if isinstance(end.code, int):
            codes.append(end.code)
            if watchdog.ended_late():
                _exit_now(end.code)
        raise
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _exit_now(code: int) -> NoReturn:
    """Without unloading the libraries, which is a tenth of a short run, and can take a second with torch."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(code)


def _interrupt(*_: object) -> None:
    """Raise on the first Ctrl-C only, because a second would interrupt the clean-up."""
    if not _interrupted.is_set():
        _interrupted.set()
        sys.unraisablehook = lambda _: None  # a callback from C swallows the exception; `_watch` then exits
        raise KeyboardInterrupt


def _watch(listener: socket.socket, as_json: bool) -> None:
    """End the process after Ctrl-C if it is stuck in native code, where Python runs no signal handler."""
    while listener.recv(1) != bytes([signal.SIGINT]):
        pass
    time.sleep(GRACE_SECONDS)
    if not _error_reported.is_set():
        report_error(_interruption(), INTERRUPTED, as_json)
    os._exit(INTERRUPTED)
