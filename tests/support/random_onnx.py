"""Random ONNX graphs over symbolic inputs, with sizes that are computed from other shapes."""

from support.onnx_models import build

SYMBOLS = ("A", "B", "C")
END = 2**63 - 1


class Drawer:
    """Each method adds nodes, and gives the name and the rank of a float tensor."""

    def __init__(self, rng):
        self.rng, self.lines, self.tensors, self.inputs = rng, [], [], []
        for name in "xw":
            dims = [rng.choice([*SYMBOLS, *SYMBOLS, 1, 2, 6]) for _ in range(rng.randint(1, 3))]
            self.inputs.append(f"float[{','.join(map(str, dims))}] {name}")
            self.tensors.append((name, len(dims)))

    def node(self, text):
        self.lines.append(f"v{len(self.lines)} = {text}")
        return f"v{len(self.lines) - 1}"

    def ints(self, *values, kind="int64"):
        return self.node(
            f"Constant<value = {kind}[{len(values)}] {{{','.join(map(str, values))}}}>()"
        )

    def pick(self):
        return self.rng.choice(self.tensors[-2:] + self.tensors)

    def size(self, depth=2):
        """An int64[1]."""
        rng = self.rng
        if depth == 0 or rng.random() < 0.35:
            if rng.random() < 0.3:
                return self.ints(rng.choice([0, 1, 1, 2, 3, 4, -1, -2]))
            x, rank = self.pick()
            axis = rng.randrange(rank)
            return self.node(f"Shape<start = {axis}, end = {axis + 1}>({x})")
        a, b, k = (
            self.size(depth - 1),
            self.size(depth - 1),
            self.ints(rng.choice([2, 2, 3, 4, -2])),
        )
        match rng.randrange(8):
            case 0 | 1 | 2:
                return self.node(
                    f"{rng.choice(['Add', 'Add', 'Sub', 'Mul', 'Min', 'Max'])}({a}, {b})"
                )
            case 3 | 4:
                return self.node(f"{rng.choice(['Div', 'Mod', 'Mul', 'Mod<fmod = 1>'])}({a}, {k})")
            case 5:
                test = self.node(
                    f"{rng.choice(['Equal', 'Less', 'GreaterOrEqual'])}({a}, {rng.choice([b, k])})"
                )
                test = self.node(f"Not({test})") if rng.random() < 0.3 else test
                return self.node(f"Where({test}, {rng.choice([a, k])}, {b})")
            case 6:
                real = self.node(f"Cast<to = 1>({a})")
                for _ in range(rng.randint(1, 2)):
                    scale = self.ints(
                        rng.choice([0.5, 0.7, 0.1, 1.5, 3.0, 0.35, 0.9, -2.0]), kind="float"
                    )
                    real = self.node(f"{rng.choice(['Mul', 'Div', 'Add'])}({real}, {scale})")
                return self.node(f"Cast<to = 7>({self.node(f'{rng.choice(ROUNDINGS)}({real})')})")
        return self.node(f"{rng.choice(['Abs', 'Neg', 'Sign'])}({a})")

    def sizes(self, count, *choices):
        parts = [self.rng.choice([self.size, *choices])() for _ in range(count)]
        return self.node(f"Concat<axis = 0>({', '.join(parts)})")

    def scalar(self):
        return self.node(f"Squeeze({self.size()})")

    def image(self, x, rank):
        """[1, 1, ...]"""
        return self.node(f"Unsqueeze({x}, {self.ints(0, 1)})"), rank + 2

    def add(self, x, rank):
        other, other_rank = self.pick()
        return self.node(f"Add({x}, {other})"), max(rank, other_rank)

    def concat(self, x, rank):
        other = self.rng.choice([name for name, r in self.tensors if r == rank])
        return self.node(f"Concat<axis = {self.rng.randrange(rank)}>({x}, {other})"), rank

    def matmul(self, x, rank):
        other, other_rank = self.pick()
        if min(rank, other_rank) < 2:
            return self.node(f"Transpose({x})"), rank
        return self.node(f"MatMul({x}, {other})"), max(rank, other_rank)

    def slice(self, x, rank):
        rng = self.rng
        step = rng.choice([1, 1, 1, 2, 3, -1, -2])
        start, end = (
            rng.choice([self.size, self.size, lambda e=e: self.ints(e)])()
            for e in (0, END if step > 0 else -END)
        )
        return self.node(
            f"Slice({x}, {start}, {end}, {self.ints(rng.randrange(rank))}, {self.ints(step)})"
        ), rank

    def reshape(self, x, rank):
        rank = self.rng.randint(1, 3)
        parts = [self.size(1) for _ in range(rank)]
        if self.rng.random() < 0.8:
            parts[self.rng.randrange(rank)] = self.ints(-1)
        shape = self.node(f"Concat<axis = 0>({', '.join(parts)})")
        return self.node(f"Reshape<allowzero = {int(self.rng.random() < 0.2)}>({x}, {shape})"), rank

    def expand(self, x, rank):
        return self.node(f"Expand({x}, {self.sizes(rank, lambda: self.ints(1))})"), rank

    def tile(self, x, rank):
        return self.node(
            f"Tile({x}, {self.sizes(rank, lambda: self.ints(1), lambda: self.ints(2))})"
        ), rank

    def pad(self, x, rank):
        return self.node(f"Pad({x}, {self.sizes(2 * rank, *[lambda: self.ints(0)] * 2)})"), rank

    def zeros(self, x, rank):
        return self.node(f"ConstantOfShape({self.sizes(rank)})"), rank

    def range(self, x, rank):
        step = self.node(f"Constant<value_int = {self.rng.choice([1, 1, 2, 3, -1, -2])}>()")
        numbers = self.node(f"Range({self.scalar()}, {self.scalar()}, {step})")
        if self.rng.random() < 0.5:
            return self.node(f"Gather<axis = {self.rng.randrange(rank)}>({x}, {numbers})"), rank
        return self.node(f"Cast<to = 1>({numbers})"), 1

    def split(self, x, rank):
        n = len(self.lines)
        self.lines.append(
            f"p{n}, q{n}, v{n} = Split<num_outputs = 3, axis = {self.rng.randrange(rank)}>({x})"
        )
        return f"{self.rng.choice('pv')}{n}", rank

    def window(self, x, rank):
        rng, (x, _) = self.rng, self.image(x, rank)
        kernel, strides = ([rng.randint(1, 3) for _ in range(rank)] for _ in range(2))
        pads = [rng.randrange(k) for k in kernel * 2]
        common = f"kernel_shape = {kernel}, strides = {strides}, pads = {pads}"
        w = self.node(f"ConstantOfShape({self.ints(1, 1, *kernel)})")
        kind = rng.choice(["MaxPool", "AveragePool"])
        pool = f"{kind}<{common}, ceil_mode = {rng.randrange(2)}>({x})"
        out = self.node(
            rng.choice([f"Conv<{common}>({x}, {w})", f"ConvTranspose<{common}>({x}, {w})", pool])
        )
        return self.node(f"Squeeze({out}, {self.ints(0, 1)})"), rank

    def resize(self, x, rank):
        scales = (self.rng.choice([1.0, 2.0, 0.5, 0.7, 1.5, 0.35, 0.9, 1 / 3]) for _ in range(rank))
        return self.node(f"Resize({x}, , {self.ints(*scales, kind='float')})"), rank

    def top_k(self, x, rank):
        k, n = self.size(1), len(self.lines)
        self.lines.append(f"v{n}, p{n} = TopK({x}, {k})")
        return f"v{n}", rank

    def choose(self, x, rank):
        mask = self.node(f"Greater({x}, {self.ints(0.5, kind='float')})")
        mask = self.node(f"Not({mask})") if self.rng.random() < 0.5 else mask
        return self.node(f"Cast<to = 1>({self.node(f'NonZero({mask})')})"), 2

    def subgraph(self, x, rank):
        """The text of a few nodes that make a tensor of the same rank from `x`, and its name."""
        start, known = len(self.lines), list(self.tensors)
        self.tensors.append((x, rank))
        y = self.rng.choice([self.slice, self.concat, self.pad, self.window, self.tile])(x, rank)[0]
        text, self.tensors = " ".join(self.lines[start:]), known
        self.lines[start:] = [""] * (len(self.lines) - start)
        return text, y

    def branch(self, x, rank):
        if self.rng.random() < 0.6:
            test = self.node(
                f"{self.rng.choice(['Less', 'Equal'])}({self.size(1)}, {self.size(0)})"
            )
        else:
            total = self.node(f"ReduceSum<keepdims = 0>({x})")
            test = self.node(f"Greater({total}, {self.ints(0.0, kind='float')})")
        bodies = (self.subgraph(x, rank) for _ in range(2))
        then, otherwise = (f"g () => ({y}) {{ {text} }}" for text, y in bodies)
        return self.node(f"If({test}) <then_branch = {then}, else_branch = {otherwise}>"), rank

    def loop(self, x, rank):
        count, n = (
            self.node(f"Squeeze({self.node(f'Min({self.size(1)}, {self.ints(3)})')})"),
            len(self.lines),
        )
        text, y = self.subgraph(f"s{n}", rank)
        state = f"float[{','.join('?' * rank)}]"
        head = f"g (int64 i{n}, bool c{n}, {state} s{n}) => (bool d{n}, {y})"
        body = f"{head} {{ d{n} = Identity(c{n}) {text} }}"
        return self.node(f'Loop({count}, "", {x}) <body = {body}>'), rank


ROUNDINGS = ("Floor", "Ceil", "Identity")
STEPS = [
    "add",
    "add",
    "concat",
    "concat",
    "matmul",
    "slice",
    "slice",
    "slice",
    "reshape",
    "reshape",
    "expand",
    "tile",
    "pad",
    "zeros",
    "range",
    "split",
    "window",
    "window",
    "resize",
    "top_k",
    "choose",
    "branch",
    "loop",
]


def random_model(rng):
    drawer = Drawer(rng)
    for _ in range(rng.randint(1, 4)):
        drawer.tensors.append(getattr(drawer, rng.choice(STEPS))(*drawer.pick()))
    body = " ".join([*drawer.lines, f"y = Identity({drawer.tensors[-1][0]})"])
    return build(", ".join(drawer.inputs), body)
