"""A radix tree of the token sequences that are queued or running: what they share, and how many."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from vramplan.engine.backend import Ints


@dataclass(eq=False)
class Node:
    """Consecutive tokens that the same sequences have in common."""

    tokens: Ints
    start: int
    parent: "Node | None"
    users: int = 0
    slots: Ints | None = None  # where their keys and values are, once computed
    children: dict[int, "Node"] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def positions(self) -> Ints:
        return np.arange(self.start, self.end)

    def path(self) -> list["Node"]:
        """The nodes from the first token to this one's last."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def path_slots(self) -> Ints:
        """The slots of the whole path, every node of which has them."""
        stored = [node.slots for node in self.path() if node.slots is not None]
        return np.concatenate([np.zeros(0, np.int64), *stored])


class PrefixTree:
    """The tree. A node lives while a sequence uses it; `release` gets the slots it gives up."""

    def __init__(self, release: Callable[[Ints], None]) -> None:
        self._root = Node(np.zeros(0, np.int64), 0, None)
        self._release = release
        self._last_removed: list[Node] = []

    def insert(self, tokens: Ints) -> Node:
        """Add a sequence. The node returned ends with its last token, whatever is split later."""
        node = self._root
        while node.end < len(tokens):
            rest = tokens[node.end :]
            child = node.children.get(int(rest[0]))
            if child is None:
                child = node.children[int(rest[0])] = Node(rest, node.end, node)
            elif (common := _common_length(child.tokens, rest)) < len(child.tokens):
                child = _split(node, child, common)
            child.users += 1
            node = child
        return node

    def remove(self, *leaves: Node) -> None:
        """Take sequences out, one call late, so that a shared context outlasts an empty queue."""
        for leaf in self._last_removed:
            for node in leaf.path():
                node.users -= 1
                if node.users == 0 and node.parent is not None:
                    self.forget(node)
                    del node.parent.children[int(node.tokens[0])]
        self._last_removed = list(leaves)

    def forget(self, node: Node) -> None:
        if node.slots is not None:
            self._release(node.slots)
            node.slots = None

    def nodes(self) -> Iterator[Node]:
        waiting = list(self._root.children.values())
        while waiting:
            node = waiting.pop()
            waiting.extend(node.children.values())
            yield node


def _common_length(left: Ints, right: Ints) -> int:
    length = min(len(left), len(right))
    different = np.flatnonzero(left[:length] != right[:length])
    return int(different[0]) if len(different) else length


def _split(parent: Node, node: Node, length: int) -> Node:
    head = Node(node.tokens[:length], node.start, parent, node.users)
    if node.slots is not None:
        head.slots, node.slots = node.slots[:length], node.slots[length:]
    node.tokens, node.start, node.parent = node.tokens[length:], head.end, head
    parent.children[int(head.tokens[0])] = head
    head.children[int(node.tokens[0])] = node
    return head
