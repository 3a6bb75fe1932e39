"""`opwire run`."""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opwire._client.client import Client
from opwire._client.connection import check_device
from opwire._host.files import mapped
from opwire.cli import arguments, files
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import InvalidArgument, quote, suggestion
from opwire_ops.spec import spec_of

DESCRIPTION = """\
Run one op, or an ONNX or Paddle model, on tensors from files.

Inputs come in the op's order (see `opwire ops OP`). A model's may start with NAME=. Each is one of:
  x.npy                     an array
  data.npz:key              one array from an .npz or .safetensors file
  data.npz                  its only array, or else those named like the op's inputs
  0.25  or  '[1, 2, 3]'     numbers, which take the dtype of the arrays beside them
  -                         an optional input that is left out"""

EPILOG = """\
examples:
  opwire run swiglu x.npy --out y.npy
  opwire run lerp a.npy b.npy 0.25 --server gpu-box:50051 --device cuda
  opwire run pad x.npy --attr paddings=1,2,0,0 --attr pad_value=-inf --out y.npy
  opwire run warpctc batch.npz --out loss.npy --out grad.npy
  opwire run unique weights.safetensors:ids --out unique.npz
  opwire run model.onnx x=batch.npy --out y.npz"""

_KEYED = re.compile(r"(.+?\.(?:npz|safetensors)):(.+)", re.I | re.S)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP|MODEL", help="an op's name, or a model's file")
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="its inputs")
    arguments.add_attrs(parser)
    parser.add_argument(
        "--out",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="an .npz or .safetensors file for all the outputs, or one --out for each "
        "(default: print them). A file that exists must be an earlier output, or hold nothing "
        "but one of the inputs",
    )
    arguments.add_server(parser, "a private server")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the server's best)")


def _match_archive(path: Path, names: Sequence[str]) -> list[files.Source | None]:
    """The arrays in an archive for the op's remaining inputs, which are called `names`."""
    keys = files.keys_in(path)
    if len(keys) == 1:
        return [files.Source(path, keys[0])]
    if not names or names[0] not in keys:
        raise InvalidArgument(
            f"{path} holds {quote(keys, 300)}, and the next inputs are {list(names)}. "
            f"Choose an array with {path}:KEY."
        )
    if (unused := [key for key in keys if key not in names]) and not set(names) <= set(keys):
        print(f"{path}: not using {quote(unused)}; the inputs are {list(names)}.", file=sys.stderr)
    last = max(position for position, name in enumerate(names) if name in keys)
    return [files.Source(path, name) if name in keys else None for name in names[: last + 1]]


def _parse_input(word: str, names: Sequence[str]) -> list[Any]:
    """The inputs that a word stands for: numbers, None, or where in a file they are."""
    if word.lower() in arguments.ABSENT:
        return [None]
    if isinstance(number := arguments.read_item(word), int | float):
        return [number]
    path = Path(word)
    if word.startswith("[") and path.suffix.lower() not in files.SUFFIXES:
        try:
            return [json.loads(word)]
        except (RecursionError, ValueError) as error:
            raise InvalidArgument(f"{quote(word)} is not a JSON list: {error}.") from None
    if keyed := _KEYED.fullmatch(word):
        path, key = Path(keyed[1]), keyed[2]
        if key not in (keys := files.keys_in(path)):
            raise InvalidArgument(
                f"{path} has no array {quote(key)}.{suggestion(key, keys)} "
                f"It holds {quote(keys, 300)}."
            )
        return [files.Source(path, key)]
    return [files.Source(path)] if files.kind_of(path) == ".npy" else _match_archive(path, names)


def _check_destinations(paths: Sequence[Path], source: str, names: str, count: int) -> None:
    is_archive = len(paths) == 1 and files.kind_of(paths[0]) != ".npy"
    if paths and not is_archive and len(paths) != count:
        raise InvalidArgument(
            f"{source} gives {count} outputs ({names}), not {len(paths)}. "
            "Give one --out for each, or one .npz or .safetensors file for all."
        )
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise InvalidArgument("two outputs would go to one file. Give each --out its own name.")


def _read(source: files.Source, destinations: Sequence[Path]) -> HostArray:
    array = files.read(source)
    # Windows cannot replace a file that is mapped.
    return np.array(array) if any(map(source.is_in, destinations)) else array


def _report(
    outputs: dict[str, HostArray], paths: Sequence[Path], sources: Sequence[files.Source]
) -> None:
    kinds = {name: spec_of(array) for name, array in outputs.items()}
    if not paths:
        for name, array in outputs.items():
            print(f"{name}: {kinds[name]}\n{np.array2string(array)}")
        return
    groups = [list(outputs)] if len(paths) == 1 else [[name] for name in outputs]
    for path, names in zip(paths, groups):
        files.check_dtypes(path, [kinds[name].dtype for name in names])
        files.check_replaceable(path, sources)  # It may have changed during the work.
    for path, names in zip(paths, groups):
        files.write(path, {name: outputs[name] for name in names})
        for name in names:
            print(f"{name}: {kinds[name]} -> {path}")


def _connect(options: argparse.Namespace) -> Client:
    if options.device is not None:
        check_device(options.device)
    flags = ["--devices=cpu"] * (options.device == "cpu")
    return arguments.connect(options, flags, options.device, timeout=None)


def _read_inputs(
    inputs: Sequence[Any], out: Sequence[Path]
) -> tuple[list[Any], list[files.Source]]:
    """The inputs' values, and the sources of those that are in files."""
    sources = [each for each in inputs if isinstance(each, files.Source)]
    for path in out:
        files.check_replaceable(path, sources)
    return [_read(x, out) if isinstance(x, files.Source) else x for x in inputs], sources


def _run_op(options: argparse.Namespace) -> None:
    signature = arguments.find_signature(options.op, options)
    attrs = arguments.read_attrs(signature, options.attr)
    names = ", ".join(each.name for each in signature.outputs) + "..." * signature.variadic
    if not signature.variadic:
        _check_destinations(options.out, signature.name, names, len(signature.outputs))
    inputs: list[Any] = []
    declared = signature.inputs_for(len(options.inputs))
    for word in options.inputs:
        inputs += _parse_input(word, [each.name for each in declared[len(inputs) :]])
    inputs, sources = _read_inputs(inputs, options.out)

    with _connect(options) as client:
        outputs = client.execute(options.op, inputs, attrs)
    _check_destinations(options.out, signature.name, names, len(outputs))
    _report(dict(zip(signature.output_names(len(outputs)), outputs)), options.out, sources)


def _model_inputs(words: Sequence[str], declared: Sequence[str]) -> dict[str, Any]:
    """What the words give for each input. Those with no name fill the rest, in order."""
    found: dict[str, Any] = {}
    unnamed = []
    for word in words:
        # A name may itself have an equals sign, and so may a path.
        name = max((n for n in declared if word.startswith(f"{n}=")), key=len, default="")
        if not name and "=" in word and not os.path.exists(word):
            name = word.partition("=")[0]
        if not name:
            unnamed.append(word)
        elif name in found:
            raise InvalidArgument(f"the input {name} is given twice.")
        else:
            [found[name]] = _parse_input(os.path.expanduser(word[len(name) + 1 :]), [name])
    for word in unnamed:
        if not (rest := [name for name in declared if name not in found]):
            raise InvalidArgument(f"{quote(word)} is one too many: the inputs are {[*declared]}.")
        found.update(zip(rest, _parse_input(word, rest)))
    return {name: given for name, given in found.items() if given is not None}


def _run_model(options: argparse.Namespace) -> None:
    if options.attr:
        raise InvalidArgument("a model takes no --attr.")
    mapped(Path(options.op)).close()  # The path is checked before a server starts.
    with _connect(options) as client:
        model = client.load(options.op)
        _check_destinations(options.out, "the model", ", ".join(model.outputs), len(model.outputs))
        given = _model_inputs(options.inputs, [*model.inputs])
        inputs, sources = _read_inputs([*given.values()], options.out)
        outputs = model.run(dict(zip(given, inputs)))
    _report(dict(zip(model.output_names, outputs)), options.out, sources)


def main(options: argparse.Namespace) -> None:
    (_run_model if arguments.is_model(options.op, options.inputs) else _run_op)(options)
