"""Where keys and values are stored, and which sequence reads which of them.

A stored token is known by a *slot*, an integer that is unique across pools. All bookkeeping is
numpy on the host, so it never waits for the device. Tensors are made when a layer first writes,
with that layer's heads, dtype and device.
"""

from dataclasses import dataclass

import numpy as np
import torch

from vramplan.engine.backend import Bools, Ints, upload

KeysValues = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Readers:
    """Who reads a pool in one decode step. Sequences are named by their place in the batch."""

    sequences: Ints  # [pages, readers]: whose queries meet each page
    visible: Bools  # [pages, readers, page tokens]
    positions: Ints  # [pages, page tokens]
    results: Ints  # [batch, most pages read]: page * readers + reader, or -1


class KvPool:
    """Tensors of [pages, kv heads, page tokens, head dim] for each layer."""

    def __init__(self, pages: int, page_tokens: int, first_slot: int) -> None:
        self.pages = pages
        self.page_tokens = page_tokens
        self.first_slot = first_slot
        self.end_slot = first_slot + pages * page_tokens
        self.layers: dict[int, KeysValues] = {}

    def owns(self, slots: Ints) -> Bools:
        return (slots >= self.first_slot) & (slots < self.end_slot)

    def locate(self, slots: Ints) -> Ints:
        """The page and the offset of each slot, [2, slots], as `read` and `write` take them."""
        return np.stack(np.divmod(slots - self.first_slot, self.page_tokens))

    def tensors(self, layer: int, like: KeysValues) -> KeysValues:
        if layer not in self.layers:
            # Zeros, because a weight of 0 on uninitialised memory could still give NaN.
            keys, values = (
                state.new_zeros(self.pages, state.shape[1], self.page_tokens, state.shape[2])
                for state in like
            )
            if self._has_keys_by_dim(keys):
                keys = keys.view(keys.mT.shape).mT
            self.layers[layer] = keys, values
        return self.layers[layer]

    def _has_keys_by_dim(self, keys: torch.Tensor) -> bool:
        """Whether a page's keys lie in memory as [head dim, page tokens], for `page_parts`."""
        return False

    def write(self, layer: int, where: torch.Tensor, states: KeysValues) -> None:
        """Store [tokens, kv heads, head dim] keys and values."""
        for stored, state in zip(self.tensors(layer, states), states, strict=True):
            stored[where[0], :, where[1]] = state

    def read(self, layer: int, where: torch.Tensor) -> KeysValues:
        keys, values = self.layers[layer]
        return keys[where[0], :, where[1]], values[where[0], :, where[1]]

    def copy_from(self, source: "KvPool", source_slots: Ints, slots: Ints) -> None:
        for layer, (keys, _) in source.layers.items():
            states = source.read(layer, upload(source.locate(source_slots), keys.device))
            self.write(layer, upload(self.locate(slots), keys.device), states)


class SharedPool(KvPool):
    """One long page for tokens that many sequences read: a single matmul serves them all."""

    def __init__(self, tokens: int, sequences: int) -> None:
        super().__init__(1, tokens, first_slot=0)
        self._held = np.zeros(tokens, bool)
        self._readers = np.zeros(tokens, np.int64)
        self._positions = np.zeros(tokens, np.int64)
        self._visible = np.zeros((sequences, tokens), bool)

    def allocate(self, positions: Ints) -> Ints | None:
        """Slots for tokens at these positions, held until `release`; None when it is full."""
        slots = np.flatnonzero(~self._held & (self._readers == 0))[: len(positions)]
        if len(slots) < len(positions):
            return None
        self._held[slots] = True
        self._positions[slots] = positions
        return slots

    def release(self, slots: Ints) -> None:
        self._held[slots] = False

    def attach(self, sequences: Ints, slots: Ints) -> None:
        self._visible[np.ix_(sequences, slots)] = True
        self._readers[slots] += len(sequences)

    def detach(self, sequences: Ints) -> None:
        self._readers -= self._visible[sequences].sum(0)
        self._visible[sequences] = False

    def readers(self, batch: Ints) -> Readers | None:
        read = np.flatnonzero(self._readers)
        if not len(read):
            return None
        end = read[-1] + 1
        everyone = np.arange(len(batch))
        visible = self._visible[None, batch, :end]
        return Readers(everyone[None], visible, self._positions[None, :end], everyone[:, None])


class PagedPool(KvPool):
    """Short pages with few readers each. Queries travel to the pages, so no page is copied.

    A decode step computes over the pages up to the last one in use. Slots name pages through
    `_place`, which lets `compact` close the holes without telling anyone.
    """

    def __init__(self, pages: int, page_tokens: int, first_slot: int) -> None:
        super().__init__(pages, page_tokens, first_slot)
        self._place = np.arange(pages)
        self._held_tokens = np.zeros(pages, np.int64)
        self._readers = np.zeros(pages, np.int64)
        self._positions = np.zeros((pages, page_tokens), np.int64)
        # One link for each sequence and page that it reads.
        self._link_sequence = np.zeros(0, np.int64)
        self._link_page = np.zeros(0, np.int64)
        self._link_visible = np.zeros((0, page_tokens), bool)

    def locate(self, slots: Ints) -> Ints:
        pages, offsets = super().locate(slots)
        return np.stack([self._place[pages], offsets])

    def allocate(self, positions: Ints) -> Ints | None:
        """Slots for tokens at these positions, held until `release`; None when it is full."""
        pages = self._free_pages(-(-len(positions) // self.page_tokens))
        if len(pages) * self.page_tokens < len(positions):
            return None
        slots = (pages[:, None] * self.page_tokens + np.arange(self.page_tokens)).ravel()
        slots = slots[: len(positions)]
        self._positions.ravel()[slots] = positions
        np.add.at(self._held_tokens, slots // self.page_tokens, 1)
        return slots + self.first_slot

    def release(self, slots: Ints) -> None:
        np.subtract.at(self._held_tokens, super().locate(slots)[0], 1)

    def most_readers(self, slots: Ints) -> int:
        return int(self._readers[super().locate(slots)[0]].max())

    def attach(self, sequences: Ints, slots: Ints) -> None:
        """Let each of the sequences read all of the slots."""
        pages, offsets = super().locate(slots)
        pages, page_of_slot = np.unique(pages, return_inverse=True)
        visible = np.zeros((len(pages), self.page_tokens), bool)
        visible[page_of_slot, offsets] = True
        count = len(sequences)
        self._link(
            sequences.repeat(len(pages)), np.tile(pages, count), np.tile(visible, (count, 1))
        )

    def open_pages(self, sequences: Ints, first_positions: Ints) -> Ints:
        """Give each sequence a page of its own to write in, and return the first slots."""
        pages = self._free_pages(len(sequences))
        self._positions[pages] = first_positions[:, None] + np.arange(self.page_tokens)
        self._link(sequences, pages, np.ones((len(pages), self.page_tokens), bool))
        return self.first_slot + pages * self.page_tokens

    def detach(self, sequences: Ints) -> None:
        stays = ~np.isin(self._link_sequence, sequences)
        np.subtract.at(self._readers, self._link_page[~stays], 1)
        self._link_sequence = self._link_sequence[stays]
        self._link_page = self._link_page[stays]
        self._link_visible = self._link_visible[stays]

    def readers(self, batch: Ints) -> Readers | None:
        if not len(self._link_page):
            return None
        places = self._place[self._link_page]
        sequences = np.searchsorted(batch, self._link_sequence)
        reader, nth_page = _rank_among_equals(places), _rank_among_equals(sequences)
        pages, width = places.max() + 1, reader.max() + 1
        readers = Readers(
            sequences=np.zeros((pages, width), np.int64),
            visible=np.zeros((pages, width, self.page_tokens), bool),
            positions=np.zeros((pages, self.page_tokens), np.int64),
            results=np.full((len(batch), nth_page.max() + 1), -1),
        )
        readers.sequences[places, reader] = sequences
        readers.visible[places, reader] = self._link_visible
        readers.positions[places] = self._positions[self._link_page]
        readers.results[sequences, nth_page] = places * width + reader
        return readers

    def compact(self) -> None:
        """Close the holes once they are half of what a step computes over, as when input ends."""
        used = np.flatnonzero(self._held_tokens + self._readers)
        if not len(used) or self._place[used].max() < 2 * len(used):
            return
        moved = used[self._place[used] >= len(used)]
        holes = self._free_pages(len(moved))
        for keys, values in self.layers.values():
            source, target = upload(self._place[np.stack([moved, holes])], keys.device)
            keys[target], values[target] = keys[source], values[source]
        self._place[moved], self._place[holes] = self._place[holes], self._place[moved]

    def _has_keys_by_dim(self, keys: torch.Tensor) -> bool:
        return keys.is_cpu and keys.dtype == torch.float32

    def _free_pages(self, count: int) -> Ints:
        free = np.flatnonzero(self._held_tokens + self._readers == 0)
        return free[np.argsort(self._place[free])[:count]]

    def _link(self, sequences: Ints, pages: Ints, visible: Bools) -> None:
        np.add.at(self._readers, pages, 1)
        self._link_sequence = np.concatenate([self._link_sequence, sequences])
        self._link_page = np.concatenate([self._link_page, pages])
        self._link_visible = np.concatenate([self._link_visible, visible])


def _rank_among_equals(values: Ints) -> Ints:
    """How many equal values precede each one: [7, 3, 7, 7] gives [0, 0, 1, 2]."""
    order = np.argsort(values, kind="stable")
    ranks = np.empty_like(values)
    ranks[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return ranks
