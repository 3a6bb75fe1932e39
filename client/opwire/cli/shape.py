"""`opwire shape`."""

import argparse
import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from opwire._client.client import Client
from opwire._host.files import bad_file
from opwire._host.onnx_file import opened
from opwire._host.paddle_file import is_paddle, read_program
from opwire.cli import arguments, inferences
from opwire_ops.errors import InvalidArgument, quote, suggestion
from opwire_ops.inference import Rule
from opwire_ops.spec import Spec

DESCRIPTION = """\
Infer the symbolic shapes of an op's outputs, or of an ONNX or Paddle model.

An op's inputs come in its order (see `opwire ops OP`). Each is one of:
  'float32[N, 2 * H, 3]'    a dtype, and dims that are ints, names or expressions
  'int64[2]=[A, B + 1]'     a small integer tensor with known contents
  -                         an optional input that is left out

The shapes hold wherever the listed constraints do. Names range over 0, 1, 2, ..."""

EPILOG = """\
examples:
  opwire shape pad 'float32[N,3]' --attr paddings=1,2,0,0
  opwire shape one_hot 'int64[N]' 'int64[]=K+1'
  opwire shape unique 'int64[N]' --json
  opwire shape model.onnx --assume 'total == past + seq' --out annotated.onnx
  opwire shape model.json
  opwire shape model.onnx --bind batch=8 --bind seq=128 --ask 'total <= 512'"""

_SPEC = re.compile(r"\s*(\w+)\s*\[([^\[\]]*)\]\s*(?:=\s*\[?([^\[\]]*)\]?\s*)?")
_MODEL_FLAGS = ("assume", "bind", "rules", "out", "all")
_RULE_KEYS = ("op", "inputs", "outputs", "requires")
_MAX_RULES_BYTES = 16 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP|MODEL", help="an op's name, or a model's file")
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="the op's inputs")
    arguments.add_attrs(parser)
    parser.add_argument(
        "--ask",
        action="append",
        default=[],
        metavar="CONDITION",
        help="say whether this always holds",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every value")
    arguments.add_server(parser, "a private server")
    model = parser.add_argument_group("for a model")
    model.add_argument(
        "--assume", action="append", metavar="CONDITION", help="a fact about its dims"
    )
    model.add_argument(
        "--bind",
        action="append",
        metavar="NAME=SIZE",
        help="evaluate the shapes and the peak memory",
    )
    model.add_argument(
        "--rules", type=Path, metavar="FILE", help="custom ops' shape rules, as JSON"
    )
    model.add_argument(
        "--out", metavar="FILE", help="write the model with the shapes that always hold"
    )
    model.add_argument("--all", action="store_true", help="list every value")


def _read_spec(word: str) -> Spec | None:
    if word.lower() in arguments.ABSENT:
        return None
    if not (match := _SPEC.fullmatch(word)):
        raise InvalidArgument(
            f"{quote(word)} is not a dtype and dims. Write 'float32[N,3]', with the quotes."
        )
    dtype, dims, values = match.groups()
    known = None if values is None else arguments.split_list(values)
    return Spec(arguments.split_list(dims), dtype, known)


def _read_binding(words: Sequence[str]) -> dict[str, int]:
    binding: dict[str, int] = {}
    for word in (part for each in words for part in re.split(r"(?<=[0-9]),", each)):
        name, _, size = (part.strip() for part in word.rpartition("="))
        if not name or not re.fullmatch(r"[0-9]{1,18}", size):
            raise InvalidArgument(f"--bind takes a name and a size, as in N=8, not {quote(word)}.")
        if binding.setdefault(name, int(size)) != int(size):
            raise InvalidArgument(f"--bind gives {name} two sizes.")
    return binding


def _read_rules(path: Path) -> list[Rule]:
    def refuse(problem: str) -> InvalidArgument:
        return bad_file(f"cannot read {path}: {problem}.")

    def without_repeats(pairs: Sequence[tuple[str, object]]) -> dict[str, object]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return found

    try:
        with path.open("rb") as file:
            listed = json.loads(file.read(_MAX_RULES_BYTES), object_pairs_hook=without_repeats)
    except OSError as error:
        raise refuse(str(error.strerror).lower()) from None
    except (ValueError, RecursionError) as error:
        raise refuse(f"it is not JSON ({error})") from None
    if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        raise refuse(
            'it must be a list such as [{"op": "A", "inputs": ["T[N]"], "outputs": ["T[N]"]}]'
        )
    for n, each in enumerate(listed, 1):
        for key in (*each, *_RULE_KEYS[:3]):
            if key not in _RULE_KEYS:
                raise refuse(
                    f"rule {n} has the key {quote(key)}.{suggestion(key, _RULE_KEYS)}".rstrip(".?")
                )
            if key not in each:
                raise refuse(f"rule {n} has no {key}")
    return [Rule(**each) for each in listed]


def _connect(options: argparse.Namespace) -> Client:
    return arguments.connect(options, ["--services=shape"], timeout=None)


def _of_model(options: argparse.Namespace) -> str:
    if options.inputs or options.attr:
        raise InvalidArgument("a model takes no inputs and no --attr. Use --assume or --bind.")
    rules = _read_rules(options.rules) if options.rules else ()
    bind = options.bind and _read_binding(options.bind)
    with opened(options.op, options.out):  # Paths are checked before a server starts.
        program = read_program(options.op) if is_paddle(options.op) else None
    if program and options.out:
        raise InvalidArgument(
            "--out is for an ONNX model. A Paddle program cannot hold the shapes."
        )
    with _connect(options) as client:
        infer = client.infer_paddle if program else partial(client.infer_onnx, out=options.out)
        found = infer(options.op, options.assume or (), rules=rules, bind=bind)
        answers = {question: client.ask(found, question) for question in options.ask}
    if options.json:
        return inferences.as_json(found, found.output_names, answers)
    return inferences.model_as_text(found, options.all, answers)


def _of_op(options: argparse.Namespace) -> str:
    for flag in _MODEL_FLAGS:
        if getattr(options, flag):
            raise InvalidArgument(f"--{flag} is for a model, and {quote(options.op)} is no file.")
    signature = arguments.find_signature(options.op, options)
    attrs = arguments.read_attrs(signature, options.attr)
    inputs = [*map(_read_spec, options.inputs)]
    with _connect(options) as client:
        found = client.infer(options.op, inputs, attrs)
        answers = {question: client.ask(found, question) for question in options.ask}
    names = signature.output_names(len(found.outputs))
    return (inferences.as_json if options.json else inferences.call_as_text)(found, names, answers)


def main(options: argparse.Namespace) -> None:
    print(_of_model(options) if arguments.is_model(options.op, options.inputs) else _of_op(options))
