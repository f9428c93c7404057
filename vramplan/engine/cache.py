"""Generation's KV cache: decides where each part of a prompt is stored, and what to compute."""

from functools import partial

import numpy as np

from vramplan.engine.backend import Ints
from vramplan.engine.decode import Decode
from vramplan.engine.pools import PagedPool, SharedPool
from vramplan.engine.prefill import TokenRun
from vramplan.engine.prefix_tree import Node, PrefixTree
from vramplan.frameworks.builtin.layout import PAGE_TOKENS, CacheLayout


class Cache:
    """Three pools, by the number of readers: contexts, prompts, and each sequence's own tokens."""

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.shared = SharedPool(layout.shared_tokens, layout.sequences)
        self.prompts = PagedPool(layout.prompt_pages, PAGE_TOKENS, self.shared.end_slot)
        self.own = PagedPool(layout.completion_pages, PAGE_TOKENS, self.prompts.end_slot)
        # Not a method: in a reference cycle, the tensors would outlive a dropped cache.
        self.tree = PrefixTree(partial(_release, self.shared, self.prompts))
        self._pools = self.shared, self.prompts, self.own
        self._page_slots = np.zeros(layout.sequences, np.int64)
        self._runs: list[TokenRun] = []
        self._uncomputed: set[Node] = set()

    def admit(self, leaf: Node, sequences: Ints) -> bool:
        """Let the sequences read the prompt that ends in `leaf`, if there is room to store it."""
        nodes = leaf.path()
        for node in nodes:
            self._relieve(node, len(sequences))
        missing = [node for node in nodes if node.slots is None]
        if not self._allocate(missing):
            return False
        path = leaf.path_slots()
        self._runs += [TokenRun(node.tokens, path[: node.end]) for node in missing]
        self._uncomputed.update(missing)
        for pool in (self.shared, self.prompts):
            pool.attach(sequences, path[pool.owns(path)])
        return True

    def take_runs(self) -> list[TokenRun]:
        """What must be computed, in this order, before the admitted sequences can decode."""
        runs, self._runs = self._runs, []
        self._uncomputed.clear()
        return runs

    def decode(self, batch: Ints, tokens: Ints, positions: Ints, written: Ints) -> Decode:
        """The pass for these sequences, which have each written so many tokens of their own."""
        offsets = written % PAGE_TOKENS
        full = offsets == 0
        self._page_slots[batch[full]] = self.own.open_pages(batch[full], positions[full])
        readers = [(pool, read) for pool in self._pools if (read := pool.readers(batch))]
        return Decode(tokens, positions, self.own, self._page_slots[batch] + offsets, readers)

    def retire(self, sequences: Ints) -> None:
        for pool in self._pools:
            pool.detach(sequences)

    def compact(self) -> None:
        self.prompts.compact()
        self.own.compact()

    def evict(self) -> None:
        """Give up the prompt pages that are kept for rows in the queue."""
        for node in self.tree.nodes():
            if node.slots is not None and self.prompts.owns(node.slots[:1]):
                self.tree.forget(node)

    def _relieve(self, node: Node, newcomers: int) -> None:
        """Move tokens that proved popular to the shared pool; failing that, store them again."""
        if node.slots is None or not self.prompts.owns(node.slots[:1]):
            return
        is_movable = _is_popular(node) and node not in self._uncomputed
        if is_movable and (slots := self.shared.allocate(node.positions)) is not None:
            self.shared.copy_from(self.prompts, node.slots, slots)
            self.tree.forget(node)
            node.slots = slots
        elif self.prompts.most_readers(node.slots) + newcomers > self.layout.page_readers:
            self.tree.forget(node)

    def _allocate(self, nodes: list[Node]) -> bool:
        for node in filter(_is_popular, nodes):
            node.slots = self.shared.allocate(node.positions)
        paged = [node for node in nodes if node.slots is None]
        if not paged:
            return True
        slots = self.prompts.allocate(np.concatenate([node.positions for node in paged]))
        if slots is None:
            for node in nodes:
                self.tree.forget(node)
            return False
        for node in paged:
            node.slots, slots = slots[: len(node.tokens)], slots[len(node.tokens) :]
        return True


def _is_popular(node: Node) -> bool:
    """Whether several rows have the tokens. In a page, their readers would widen every step."""
    return node.users > 1


def _release(shared: SharedPool, prompts: PagedPool, slots: Ints) -> None:
    (shared if shared.owns(slots[:1]) else prompts).release(slots)
