"""Seeded indices of every kind that NumPy takes."""


def random_index(draw, shape, mistakes=True):
    items, axis, picked = [], 0, draw.shape(0, 2)
    has_dots = has_mask = has_array = False

    def slip():
        return int(mistakes and draw.chance(0.04))

    while axis < len(shape) + slip() and draw.chance(0.85):
        size, kind = [*shape, 1, 1, 1][axis], draw.randrange(8)
        if kind == 0:
            items.append(None)
        elif kind == 1 and not has_dots:
            # The items after it count from the end, so they must use up the axes.
            skipped, has_dots = draw.randint(0, max(len(shape) - axis, 0)), True
            items.append(...)
            axis += skipped
        elif kind == 2 and size:
            items.append(draw.randint(-size - slip(), size - 1 + slip()))
            axis += 1
        elif kind in (3, 4) and size and (mistakes or not has_mask):
            dims = draw.stretchable(picked) if mistakes else picked
            array = draw.integers(dims, -size - slip(), size - 1 + slip())
            items.append(array.tolist() if array.size and draw.chance(0.3) else array)
            axis, has_array = axis + 1, True
        elif kind == 5 and (mistakes or not (has_mask or has_array)):
            dims = [dim + slip() for dim in shape[axis : axis + draw.randint(0, 2)]]
            items.append(draw.integers(dims, 0, 1, "bool"))
            axis, has_mask = axis + len(dims), True
        else:
            bounds = [None, None, *range(-5, 6), 2**70]
            items.append(
                slice(draw.choice(bounds), draw.choice(bounds), draw.choice([None, 2, -1, -3]))
            )
            axis += 1
    return (*items, *[slice(None)] * ((len(shape) - axis) * has_dots))
