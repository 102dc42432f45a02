"""First-fit bookkeeping of the free ranges in a stretch of memory."""

import bisect


class Extents:
    def __init__(self, size: int) -> None:
        self.free: list[tuple[int, int]] = [(0, size)] if size else []  # Sorted (start, end) pairs that never touch.

    @property
    def free_bytes(self) -> int:
        return sum(end - start for start, end in self.free)

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self.free):
            if end - start >= size:
                self.free[index : index + 1] = [(start + size, end)] if end - start > size else []
                return start
        return None

    def remove(self, start: int, size: int) -> None:
        """Take a range that is known to be free."""
        index = bisect.bisect(self.free, start, key=lambda extent: extent[0]) - 1
        first, last = self.free[index]
        self.free[index : index + 1] = [(a, b) for a, b in ((first, start), (start + size, last)) if a < b]

    def give(self, start: int, size: int) -> None:
        end = start + size
        first = last = bisect.bisect(self.free, (start, end))
        if last < len(self.free) and self.free[last][0] == end:
            end = self.free[last][1]
            last += 1
        if first and self.free[first - 1][1] == start:
            first -= 1
            start = self.free[first][0]
        self.free[first:last] = [(start, end)]
