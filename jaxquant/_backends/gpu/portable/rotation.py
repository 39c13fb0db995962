"""The Hadamard transform of a row that lies in the registers of several lanes."""

from collections.abc import Callable, Mapping

from jaxquant._backends.gpu.portable.thread import WARP, Register, Thread


def rotated(
    thread: Thread,
    values: Mapping[int, Register],
    size: int,
    lanes: int,
    first_of_lane: Callable[[int], int],
) -> dict[int, Register]:
    """Each `size` elements of a row times Sylvester's matrix of signs, which is not normalized.

    A row lies in that many neighbouring `lanes`, a power of two. The lane `i` of those holds the
    element `first_of_lane(i) + j` under the key `j`, and the two terms have no bit in common.
    """
    lane, values = thread.index % WARP, dict(values)
    partners = {first_of_lane(1 << i): 1 << i for i in range(lanes.bit_length() - 1)}
    for bit in (1 << i for i in range(size.bit_length() - 1)):
        if partner := partners.get(bit):
            sign = thread.select(lane & partner == 0, thread.as_float(lane * 0) + 1.0, -1.0)
            values = {j: thread.shuffle(v, lane ^ partner) + v * sign for j, v in values.items()}
        else:
            values = {
                j: values[j ^ bit] - v if j & bit else values[j ^ bit] + v
                for j, v in values.items()
            }
    return values
