"""Property files for tests."""


def write_property(path, lower, upper, outputs, bad, extra=""):
    """A box, with `bad` as the output condition; a plain box if `bad` is None."""
    lines = [f"(declare-const X_{i} Real)" for i in range(len(lower))]
    lines += [f"(declare-const Y_{j} Real)" for j in range(outputs)]
    for i, (low, high) in enumerate(zip(lower, upper, strict=True)):
        lines += [f"(assert (>= X_{i} {float(low)!r}))", f"(assert (<= X_{i} {float(high)!r}))"]
    path.write_text("\n".join([*lines, f"(assert {bad})" if bad else "", extra]))
    return path
