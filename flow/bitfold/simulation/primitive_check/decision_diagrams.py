"""Reduced ordered binary decision diagrams (BDDs). Equal Boolean functions have the same node number."""

import sys

from bitfold.runtime.errors import BitfoldError

FALSE, TRUE = 0, 1
MAX_NODES = 4_000_000


class DecisionDiagrams:
    """A table of nodes. A variable with a lower index is nearer to the root."""

    def __init__(self) -> None:
        # Each node is its variable, the node if that is 0, and the node if it is 1.
        self._nodes = [(sys.maxsize, FALSE, FALSE), (sys.maxsize, TRUE, TRUE)]
        self._node_numbers: dict[tuple[int, int, int], int] = {}
        self._selections: dict[tuple[int, int, int], int] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def get_variable(self, index: int) -> int:
        return self._get_node((index, FALSE, TRUE))

    def select(self, condition: int, if_true: int, if_false: int) -> int:
        """Return `condition ? if_true : if_false`, from which every other operator follows."""
        if condition == TRUE or if_true == if_false:
            return if_true
        if condition == FALSE:
            return if_false
        key = condition, if_true, if_false
        if (result := self._selections.get(key)) is None:
            # Shannon expansion on the operands' top variable.
            a, b, c = self._nodes[condition], self._nodes[if_true], self._nodes[if_false]
            top = min(a[0], b[0], c[0])
            a = a if a[0] == top else (top, condition, condition)
            b = b if b[0] == top else (top, if_true, if_true)
            c = c if c[0] == top else (top, if_false, if_false)
            low, high = self.select(a[1], b[1], c[1]), self.select(a[2], b[2], c[2])
            result = self._selections[key] = low if low == high else self._get_node((top, low, high))
        return result

    def _get_node(self, node: tuple[int, int, int]) -> int:
        if (number := self._node_numbers.get(node)) is None:
            number = self._node_numbers[node] = len(self._nodes)
            if number > MAX_NODES:
                raise BitfoldError(
                    f"The proof of the primitives needs over {MAX_NODES:,} BDD nodes. Please report this."
                )
            self._nodes.append(node)
        return number
