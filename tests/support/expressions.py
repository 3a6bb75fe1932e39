"""Python as the judge of what the text of a dim or a constraint means."""


def broadcast(a, b):
    if a != b and 1 not in (a, b):
        raise ArithmeticError(f"{a} and {b} do not broadcast")
    return b if a == 1 else a


def evaluate(expression, binding):
    names = {"__builtins__": {}, "min": min, "max": max, "broadcast": broadcast}
    return eval(str(expression), names, dict(binding))
