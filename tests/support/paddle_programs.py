"""Programs that Paddle 3.3.1 saved, with random weights and its outputs at two sizes.

Where there is a paddle_shapes.json, it has the dynamic shapes that Paddle's own pass inferred.
"""

import json

import numpy as np

from support.cases import ROOT

PROGRAMS = {path.parent.name: path for path in sorted(ROOT.glob("tests/data/paddle/*/model.json"))}
_STRANGE = [
    None,
    -1,
    0,
    1,
    3,
    2**31,
    2**63,
    1e300,
    -0.5,
    "",
    "float32",
    True,
    [],
    [-1],
    [0] * 70,
    {},
]


def case_of(name, number):
    """The feeds, and Paddle's outputs."""
    with np.load(PROGRAMS[name].with_name(f"case{number}.npz")) as arrays:
        feeds = {key[3:]: arrays[key] for key in arrays if key.startswith("in_")}
        return feeds, [arrays[f"out_{n}"] for n in range(len(arrays) - len(feeds))]


def _places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list) and key != "OA":
            yield from _places(child)


def strange_program(rng, name=None):
    """A program with a few of its parts replaced, moved or removed."""
    program = json.loads(PROGRAMS[name or rng.choice([*PROGRAMS])].read_bytes())
    for _ in range(rng.randrange(1, 3)):
        places = [*_places(program)]
        (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
        match rng.randrange(4):
            case 0:
                del holder[key]
            case 1:
                holder[key] = json.loads(json.dumps(other[other_key]))
            case 2 if type(holder[key]) is int:
                holder[key] += rng.choice([-2, -1, 1, 2])
            case _:
                holder[key] = rng.choice(_STRANGE)
    return json.dumps(program).encode()
