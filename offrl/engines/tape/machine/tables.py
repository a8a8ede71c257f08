"""The machine's kernels that check indices, and that read and write the rows of a table by them."""

from offrl.engines.tape.machine.instruction_set import Op
from offrl.pointers import as_float32, compiled


@compiled()
def are_within(n: int, least: int, limit: int, values_at: int) -> bool:
    """Say whether all `n` values are at least `least` and below `limit`. NaN is not."""
    values = as_float32(values_at)
    outside = 0
    for i in range(n):
        outside += not ((values[i] >= least) & (values[i] < limit))
    return outside == 0


@compiled()
def index_rows(op: int, rows: int, cols: int, length: int, out_at: int, a_at: int, index_at: int) -> None:
    """Take rows from a table of this `length`, add to them or overwrite them.

    A `CHECK` has gone before. Even so, an index outside the table is passed over.
    """
    out, a, index = as_float32(out_at), as_float32(a_at), as_float32(index_at)
    for row in range(rows):
        if not 0 <= index[row] < length:
            continue
        in_table = int(index[row]) * cols
        to = row * cols if op == Op.TAKE_ROWS else in_table
        source = in_table if op == Op.TAKE_ROWS else row * cols
        if cols == 1:  # spares the setting up of a vectorised loop
            out[to] = out[to] + a[source] if op == Op.ADD_TO_ROWS else a[source]
        elif op == Op.ADD_TO_ROWS:
            for col in range(cols):
                out[to + col] += a[source + col]
        else:
            for col in range(cols):
                out[to + col] = a[source + col]
