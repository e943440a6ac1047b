"""The fixed buffers that every graph reads, and how the host fills them for a step.

Prompt chunks take the first batch indices and rows, then come the trees, then padding.
The host sends each tree as its root alone, and the device makes room for the nodes that it picks.
"""

from collections import abc
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from draftwood.spec.runners.cuda_graph.buckets import SMALL_ROWS, batch_bucket, row_bucket
from draftwood.spec.runners.cuda_graph.packed_buffer import PackedBuffer
from draftwood.spec.scheduling.page_pool import pages_for
from draftwood.spec.scheduling.scheduler import Chunk
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import RECYCLED_TOKENS
from draftwood.spec.speculation.tree import Node, Tree
from draftwood.verify_kernels.batch import MAX_TREE_ROWS, PAGE_TOKENS, Batch, upload
from draftwood.verify_kernels.graph_kernels import HASH_FACTOR
from draftwood.verify_kernels.interface import LogitsLayout, SamplingMetadata, encode_draws

CALIBRATION_KNOTS = 25  # evenly spaced in the square root of a confidence
RANKED_DRAWS = 128  # in a larger step nothing is recycled, since the host would take too long over it


class Shape(NamedTuple):
    """The sizes are buckets."""

    batch_size: int
    rows: int
    draws: int  # rows that need logits
    ranks: bool = False  # whether the target's best tokens at those rows are wanted, for a drafter to recycle


def child_hash(parent: int, token: int) -> int:
    """A node is known by a hash of its path, so two drafters that guess alike agree. A root is 0. Wraps like int64."""
    return ((parent + token + 1) * HASH_FACTOR + 2**63) % 2**64 - 2**63


class InputBuffers(PackedBuffer):
    def __init__(self, device: torch.device, batch_size: int, rows: int, max_len: int) -> None:
        row, sequence, node = (rows + 1,), (batch_size,), (batch_size, MAX_TREE_ROWS)
        ints: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(("tokens", "trunks", "branches", "positions", "slots"), row),
            "owners": row,  # each row's batch index
            "drawn": row,  # the token after the row: the prompt's next, or the target's draw
            "kept": row,  # whether the row's keys stay
            "draw_rows": row,  # the rows that need logits, padded with the spare row
            "row_starts": (batch_size + 1,),
            "draws": (batch_size, len(SamplingMetadata._fields)),
            "state_slots": sequence,
            "lora_ids": sequence,
            "roots": sequence,  # the position of the tree's root, or -1
            "ends": sequence,  # the row where the walk stopped
            "capacity": sequence,  # the keys that the tree's pages can hold
            "room": sequence,  # the most nodes besides the root
            "budget": (1,),  # the same for the whole batch
            "last_index": sequence,  # the batch index in the last step, where the device's guesses for this one are
            "drafted_depth": sequence,  # how deep those may be used
            "ahead": sequence,  # whether the host planned before that step's end, and so does not know the root
            "deepest": sequence,  # the last position that a node may have
            **dict.fromkeys(("node_tokens", "node_hashes", "node_parents"), node),  # the host's guesses, root first
            "picked": node,  # where each row of a tree came from: below MAX_TREE_ROWS the host, or else the device
            "best_tokens": (RANKED_DRAWS, RECYCLED_TOKENS),  # after each row that has logits
        }
        floats: dict[str, tuple[int, ...]] = {
            "node_path_probs": node,
            "best_logprobs": (RANKED_DRAWS, RECYCLED_TOKENS),
            "row_cost": sequence,  # the path probability that pays for one more row's attention
            # The acceptance rate at each confidence, under the root and under other nodes.
            "calibration_table": (batch_size, 2, CALIBRATION_KNOTS),
        }
        super().__init__(device, ints, floats)
        self.sizes = batch_size, rows, max_len
        self.spare_row, self.most_keys = rows, max_len + 2 * MAX_TREE_ROWS
        self.pages = torch.zeros(batch_size, pages_for(self.most_keys), dtype=torch.int64, device=device)
        # Where the last step's walks ended. These outlive the next step's inputs.
        self.next_roots, self.next_tokens = (self.pages.new_zeros(batch_size) for _ in range(2))
        self.tables: dict[Sequence, tuple[list[int], NDArray[np.int64]]] = {}  # the last step's, in both forms
        self.host.branches[self.spare_row] = 1

    def batch(self, batch_size: int, rows: int) -> Batch:
        on = self.device
        columns = on.trunks[:rows], on.branches[:rows], on.positions[:rows], on.slots[:rows]
        tables = on.row_starts[: batch_size + 1], self.pages[:batch_size]
        return Batch(*columns, *tables, rows, self.most_keys, state_slots=on.state_slots[:batch_size])

    def shape(self, sequences: int, rows: int, draws: int) -> Shape:
        """Large steps all take the largest batch size, which spares start-up most of their graphs."""
        batch_size = len(self.pages) if rows > SMALL_ROWS[-1] else batch_bucket(sequences)
        return Shape(batch_size, row_bucket(rows), row_bucket(draws))

    def logits_layout(self, draws: int) -> LogitsLayout:
        on = self.device
        return LogitsLayout(on.draw_rows[:draws], on.owners, on.tokens, on.branches, on.row_starts, on.positions)

    def fill_rows(self, exact: Batch, draw_rows: abc.Sequence[int], shape: Shape) -> None:
        """Everything that a forward pass needs but the tokens, from a batch on the host. No sequence has a tree yet."""
        assert exact.state_slots is not None
        host, count, rows, starts = self.host, len(exact.pages), len(exact.slots), exact.row_starts.numpy()
        for name, padding in (("trunks", 0), ("branches", 1), ("positions", 0), ("slots", -1)):
            getattr(host, name)[:rows], getattr(host, name)[rows : shape.rows] = getattr(exact, name).numpy(), padding
        for column in (host.tokens, host.owners, host.drawn, host.kept):
            column[: shape.rows] = 0
        host.owners[:rows] = np.repeat(np.arange(count), np.diff(starts))
        host.row_starts[:count], host.row_starts[count:] = starts[:count], rows
        host.draw_rows[: len(draw_rows)], host.draw_rows[len(draw_rows) : shape.draws] = draw_rows, self.spare_row
        host.roots[:], host.state_slots[:count] = -1, exact.state_slots.numpy()
        for column in (host.capacity, host.room, host.drafted_depth, host.last_index, host.ahead, host.node_path_probs):
            column[: shape.batch_size] = 0
        self.pages[:count, : exact.pages.shape[1]].copy_(upload(exact.pages, self.pages.device))

    def fill(self, chunks: list[Chunk], trees: list[Tree], draw_rows: abc.Sequence[int], shape: Shape) -> None:
        host, spans = self.host, [*chunks, *(Chunk(tree.sequence, 1) for tree in trees)]
        self.fill_rows(self.chains(spans), draw_rows, shape)
        host.draws[: len(spans)] = encode_draws([sequence.sampler.metadata for sequence, _ in spans])
        host.lora_ids[: len(spans)] = [sequence.lora_id for sequence, _ in spans]
        tokens = [token for s, count in spans for token in s.tokens[s.computed : s.computed + count]]
        host.tokens[: len(tokens)] = tokens
        for (sequence, count), start in zip(chunks, host.row_starts, strict=False):
            following = sequence.tokens[sequence.computed + 1 : sequence.computed + 1 + count]
            host.drawn[start : start + len(following)], host.kept[start : start + count] = following, 1
        own = slice(len(chunks), len(spans))
        host.roots[own] = [tree.position for tree in trees]
        host.capacity[own] = [len(tree.sequence.pages) * PAGE_TOKENS for tree in trees]
        host.deepest[own] = [tree.sequence.max_length - 2 for tree in trees]
        host.node_tokens[own, 0], host.node_path_probs[own, 0] = [tree.root.token for tree in trees], 1
        for batch_index, tree in enumerate(trees, len(chunks)):
            if len(tree.nodes) > 1:
                self.fill_nodes(batch_index, tree.nodes)

    def chains(self, spans: list[Chunk]) -> Batch:
        """On the host. Few page tables change from one step to the next, so the others are not converted again."""
        known, self.tables = self.tables, {}
        table = np.zeros((len(spans), max(len(sequence.pages) for sequence, _ in spans)), np.int64)
        for row, (sequence, _) in zip(table, spans, strict=True):
            pages, before = known.get(sequence, ([], row))
            row[: len(sequence.pages)] = before[: len(pages)] if pages == sequence.pages else sequence.pages
            self.tables[sequence] = sequence.pages[:], row
        computed, sizes, states = np.array([(s.computed, size, s.state_slot) for s, size in spans], np.int64).T
        starts, owners = np.append(0, sizes.cumsum()), np.repeat(np.arange(len(spans)), sizes)
        keys = (computed - starts[:-1])[owners] + np.arange(len(owners))
        slots = table[owners, keys // PAGE_TOKENS] * PAGE_TOKENS + keys % PAGE_TOKENS
        trunks, branches, slot, start, page, state = map(
            torch.from_numpy, (keys, np.ones_like(keys), slots, starts, table, states)
        )
        return Batch(trunks, branches, trunks, slot, start, page, int(sizes.max()), self.most_keys, state_slots=state)

    def fill_nodes(self, batch_index: int, nodes: list[Node]) -> None:
        names, parents, at = [0], [0], (batch_index, slice(len(nodes)))
        for node in nodes[1:]:
            parents.append(names[node.parent.row if node.parent else 0])
            names.append(child_hash(parents[-1], node.token))
        self.host.node_hashes[at], self.host.node_parents[at] = names, parents
        self.host.node_tokens[at] = [node.token for node in nodes]
        self.host.node_path_probs[at] = [node.path_prob for node in nodes]
