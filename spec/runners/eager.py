"""The runner that launches each kernel as it comes, and grows and walks the trees on the host."""

import time
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from draftwood.spec.models.model import Model
from draftwood.spec.outputs import Output
from draftwood.spec.runners.base import ForwardPass, Result, chunk_result, tree_result
from draftwood.spec.sampling.walk import walk
from draftwood.spec.scheduling.scheduler import Chunk
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.controller import Controller
from draftwood.spec.speculation.drafter import Observer
from draftwood.spec.speculation.tree import Tree
from draftwood.verify_kernels.batch import Batch, Rows, slot_of
from draftwood.verify_kernels.interface import Pick


@dataclass
class EagerStep:
    """The trees' rows come first."""

    trees: list[Tree]
    chunks: list[Chunk]
    batch: Batch = field(init=False)
    hidden: Tensor = field(init=False)
    logits: Tensor = field(init=False)  # for the trees' rows, then for the last row of each chunk that ends a prompt


class EagerRunner:
    def __init__(self, model: Model, controller: Controller) -> None:
        self.model, self.kernels, self.controller = model, model.kernels, controller

    def draft(self, trees: list[Tree], chunks: list[Chunk]) -> EagerStep:
        self.controller.draft(trees, sum(chunk.size for chunk in chunks))
        return EagerStep(trees, chunks)

    def forward(self, step: EagerStep) -> ForwardPass:
        start_s = time.perf_counter()
        tokens = [node.token for tree in step.trees for node in tree.nodes]
        rows, sampled_at = [tree.rows() for tree in step.trees], list(range(len(tokens)))
        for sequence, count in step.chunks:
            tokens += sequence.tokens[sequence.computed : sequence.computed + count]
            rows.append(Rows.chain(sequence.pages, sequence.computed, count, sequence.state_slot))
            sampled_at += [len(tokens) - 1] * (count == sequence.pending)
        step.batch = Batch.of(rows, self.kernels.device)
        step.hidden, aux_states = self.model(tokens, step.batch, self.controller.drafter_set.aux_layers)
        if sampled_at:
            step.logits = self.model.lm_head(
                self.kernels.gather(Pick(step.hidden, sampled_at)) if step.chunks else step.hidden
            )
        else:
            step.logits = step.hidden[:0]
        self.kernels.synchronize()
        return ForwardPass(aux_states, len(tokens), time.perf_counter() - start_s)

    def accept(self, step: EagerStep) -> list[Result]:
        results, row = [], 0
        for tree in step.trees:
            output = tree.sequence.new_output()
            path = walk(tree, step.logits[row : row + len(tree.nodes)], output, self.kernels)
            results.append(tree_result(path, row, output))
            row += len(tree.nodes)
        logits_row = row
        for chunk in step.chunks:
            sample = partial(self.sample_first, chunk.sequence, step.logits[logits_row : logits_row + 1])
            results.append(result := chunk_result(self.model, chunk, row, step.hidden, sample))
            row, logits_row = row + chunk.size, logits_row + (result.output is not None)
        return results

    def sample_first(self, sequence: Sequence, logits: Tensor, output: Output) -> None:
        tree = Tree(sequence)
        walk(tree, logits, output, self.kernels)
        tree.dispose()

    def commit(self, step: EagerStep, results: list[Result]) -> None:
        """A node's keys were written at its row. Move them to its depth."""
        sources, targets = [], []
        for (sequence, position, _), _, path in results:
            for node in path:
                if node.row != node.depth:
                    sources.append(slot_of(sequence.pages, position + node.row))
                    targets.append(slot_of(sequence.pages, position + node.depth))
        if sources:
            self.model.move_keys(sources, targets)
        if self.model.recurrences and any(len(result.path) > 1 for result in results):
            branches = [path[0].tree.branches[path[-1].row] if path else 1 for _, _, path in results]
            paths = torch.from_numpy(np.array(branches, np.uint64).view(np.int64))
            self.model.commit_states(step.batch, paths.to(self.kernels.device))

    def set_drafters(self, drafters: list[Observer]) -> None:
        self.controller.drafter_set.replace(drafters)
