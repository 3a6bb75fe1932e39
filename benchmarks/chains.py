"""Times chains of ops through a real server on loopback: what recording and fusion save."""

import numpy as np

import opwire as ow
from servers import each_device
from timing import median_seconds

SMALL_OPS = 1000
ROUNDS = 9


def small_chain(x: ow.Array) -> ow.Array:
    for _ in range(SMALL_OPS // 2):
        x = x * 1.0001 + 0.5
    return x


def small_ops(client: ow.Client) -> None:
    start = np.random.default_rng(0).random(16, "float32")
    resident, jitted = ow.asarray(start), ow.jit(small_chain)
    factor, term = np.float32(1.0001), np.float32(0.5)

    def one_by_one() -> np.ndarray:
        x = start
        for _ in range(SMALL_OPS // 2):
            [x] = client.execute("add", [*client.execute("multiply", [x, factor]), term])
        return x

    rivals = {
        "one `execute` for each op": one_by_one,
        "recorded": lambda: np.asarray(small_chain(resident)),
        "under `jit`": lambda: np.asarray(jitted(resident)),
    }
    for rival in rivals.values():
        np.testing.assert_array_equal(rival(), small_chain(start))
    times = median_seconds(rivals, ROUNDS)
    print(f"\n| {SMALL_OPS:,} ops on 16 floats | ms | `execute` / this |\n|---|--:|--:|")
    for name, seconds in times.items():
        print(f"| {name} | {seconds * 1e3:.1f} | {max(times.values()) / seconds:.0f} |")


def large_ops() -> None:
    a, b = np.random.default_rng(0).random((2, 4096, 4096), "float32")
    x, y = ow.asarray(a), ow.asarray(b)
    formulas = {
        "1 op: `x * y`": lambda x, y: x * y,
        "10 ops": lambda x, y: ((((x * y + 1) * 0.5 - x) / 3 + y) * x - 2) * y + 0.25,
        "the same and a `sum`": lambda x, y: (
            ((((x * y + 1) * 0.5 - x) / 3 + y) * x - 2) * y + 0.25
        ).sum(1),
    }
    for formula in formulas.values():
        np.testing.assert_allclose(formula(x, y), formula(a, b), 1e-5)
    rivals = {name: lambda f=f: ow.evaluate(f(x, y)) for name, f in formulas.items()}
    times = median_seconds(rivals, ROUNDS, 3)
    local = median_seconds({name: lambda f=f: f(a, b) for name, f in formulas.items()}, 3)
    print("\n| On 4096 x 4096 floats | opwire, ms | this / 1 op | local NumPy, ms |")
    print("|---|--:|--:|--:|")
    for name, seconds in times.items():
        ratio = seconds / next(iter(times.values()))
        print(f"| {name} | {seconds * 1e3:.1f} | {ratio:.2f} | {local[name] * 1e3:.0f} |")


if __name__ == "__main__":
    for connected in each_device():
        small_ops(connected)
        large_ops()
