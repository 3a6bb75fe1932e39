"""The `opwire` command."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence

from opwire._host.private_server import has_server, server_command
from opwire._host.tables import printable
from opwire.cli import ops, protos, run, sessions, shape, status
from opwire.cli.arguments import read_item
from opwire_ops.errors import Error, Unavailable
from opwire_ops.version import VERSION
from opwire_protos.tokens import DiscreetParser

_SERVER_COMMANDS = {
    "serve": ("opwire_server", "Run a server."),
    "check": ("opwire_server.check", "Check every op on a device against the CPU's plain forms."),
}

_EPILOG = """\
examples:
  opwire serve
  opwire check --device cuda
  opwire run swiglu x.npy --out y.npy
  opwire run model.onnx x=batch.npy --out y.npz
  opwire shape pad 'float32[N,3]' --attr paddings=1,2,0,0
  opwire shape model.onnx
  opwire ops warpctc

`opwire COMMAND --help` says more."""


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    layout = argparse.RawDescriptionHelpFormatter
    parser = DiscreetParser(
        "opwire",
        description="Run tensor ops on a CPU or GPU server, and infer their symbolic shapes.",
        epilog=_EPILOG,
        formatter_class=layout,
    )
    parser.add_argument("--version", action="version", version=f"opwire {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (_, summary) in _SERVER_COMMANDS.items():
        commands.add_parser(name, help=summary)
    for module in (run, shape, ops, status, sessions, protos):
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=module.DESCRIPTION.partition("\n")[0],
            description=module.DESCRIPTION,
            epilog=module.EPILOG,
            formatter_class=layout,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(action=module.main)
    return parser, dict(commands.choices)


def _escape_negative_number(word: str) -> str:
    """Put a space before a float such as -1e-3 or -inf, which argparse would take for a flag."""
    return f" {word}" if word.startswith("-") and isinstance(read_item(word), float) else word


def _flush_or_discard_output() -> None:
    # Otherwise Python fails on standard output again at exit.
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run_command(name: str, action: Callable[[], int | None]) -> int:
    """The exit status of `action`, whose failure is printed as one line."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that partial files are removed.
    try:
        status = action()
        print(end="", flush=True)
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        _flush_or_discard_output()
        return 141
    except (Error, MemoryError, OSError) as error:
        lines = map(printable, (str(error) or "out of memory").split("\n"))
        print(f"opwire {name}:", "\n".join(lines), file=sys.stderr)
        _flush_or_discard_output()
        return 1
    except KeyboardInterrupt:
        return 130
    return status or 0


def _exec_server_command(name: str, words: Sequence[str]) -> None:
    """Replace this process with a server command, whose code the client may not import."""
    if name == "check" and not has_server():
        raise Unavailable(
            "this is opwire-client, which has no kernels to compare with. Install opwire in its "
            "place, or run the check on the server's machine.",
            "NO_SERVER_INSTALLED",
        )
    os.execv(sys.executable, [*server_command(_SERVER_COMMANDS[name][0]), *words])


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its notes repeat ours, less clearly.
    if words and words[0] in _SERVER_COMMANDS:
        return run_command(words[0], lambda: _exec_server_command(words[0], words[1:]))
    parser, commands = _parsers()
    if not words or words[0] not in commands:
        parser.parse_args(words)
        parser.print_help(sys.stderr)
        return 2
    options = commands[words[0]].parse_intermixed_args([*map(_escape_negative_number, words[1:])])
    return run_command(words[0], lambda: options.action(options))
