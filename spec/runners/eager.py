"""Carrying out a plan: draft, forward, accept, and move the kept keys into place."""

import time
from typing import NamedTuple

from torch import Tensor

from draftwood.spec.models.model import Model
from draftwood.spec.outputs import Output, StepStats
from draftwood.spec.sampling.sampler import score
from draftwood.spec.sampling.walk import walk
from draftwood.spec.scheduling.scheduler import Chunk, Plan
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.controller import Controller
from draftwood.spec.speculation.drafter import Commit
from draftwood.spec.speculation.tree import Node, Tree
from draftwood.verify_kernels.batch import MAX_TREE_ROWS, Batch, Rows, slot_of
from draftwood.verify_kernels.interface import Pick

SCORED_ROWS = 64  # of a prompt at a time, to bound the memory of their logits


class Result(NamedTuple):
    sequence: Sequence
    computed: int  # how many more of its tokens now have their keys in place
    output: Output | None  # None in the middle of a prompt


class Stopwatch:
    def __init__(self, stage_s: dict[str, float]) -> None:
        self.stage_s, self.last_s = stage_s, time.perf_counter()

    def lap(self, stage: str) -> None:
        now_s = time.perf_counter()
        self.stage_s[stage] = self.stage_s.get(stage, 0.0) + now_s - self.last_s
        self.last_s = now_s


class Runner:
    def __init__(self, model: Model, controller: Controller) -> None:
        self.model, self.kernels, self.controller, self.drafter_set = (
            model,
            model.kernels,
            controller,
            controller.drafter_set,
        )
        self.max_depth = min([MAX_TREE_ROWS, *filter(None, model.architecture.windows)]) - 1

    def run(self, plan: Plan, stats: StepStats, watch: Stopwatch) -> list[Result]:
        trees = [Tree(s, rows, min(self.max_depth, s.wanted - 1)) for s, rows in plan.decoding.items()]
        stats.prompt_rows = sum(chunk.size for chunk in plan.chunks)
        self.controller.draft(trees, stats.prompt_rows)
        watch.lap("draft")
        hidden, states, logits = self.forward(trees, plan.chunks)
        watch.lap("forward")
        paths, commits, outputs = self.accept(trees, plan.chunks, hidden, logits)
        watch.lap("accept")
        self.keep(paths)
        self.drafter_set.commit(commits, states)
        self.account(paths, plan.chunks, stats, stats.stage_s["forward"])
        for tree in trees:
            tree.dispose()
        return [Result(commit.sequence, len(commit.rows), out) for commit, out in zip(commits, outputs, strict=True)]

    def forward(self, trees: list[Tree], chunks: list[Chunk]) -> tuple[Tensor, dict[int, Tensor], Tensor]:
        """The trees' rows come first. Logits are for those, and for the last row of each chunk that ends a prompt."""
        tokens = [node.token for tree in trees for node in tree.nodes]
        rows, drawn_at = [tree.rows() for tree in trees], list(range(len(tokens)))
        for sequence, count in chunks:
            tokens += sequence.tokens[sequence.computed : sequence.computed + count]
            rows.append(Rows.chain(sequence.pages, sequence.computed, count))
            drawn_at += [len(tokens) - 1] * (count == sequence.pending)
        batch = Batch.of(rows, self.kernels.device)
        hidden, states = self.model(tokens, batch, self.drafter_set.aux_layers)
        if drawn_at:
            logits = self.model.lm_head(self.kernels.gather(Pick(hidden, drawn_at)) if chunks else hidden)
        else:
            logits = hidden[:0]
        self.kernels.synchronize()
        return hidden, states, logits

    def accept(
        self, trees: list[Tree], chunks: list[Chunk], hidden: Tensor, logits: Tensor
    ) -> tuple[list[list[Node]], list[Commit], list[Output | None]]:
        paths, commits, row = [], [], 0
        outputs: list[Output | None] = []
        for tree in trees:
            output = tree.sequence.new_output()
            path = walk(tree, logits[row : row + len(tree.nodes)], output, self.kernels)
            output.predicted_tokens = sum("prediction" in node.proposals for node in tree.nodes)
            output.tree = tree.trace(path) if tree.sequence.request.trace else None
            paths.append(path)
            commits.append(Commit(tree.sequence, tree.position, [row + node.row for node in path]))
            outputs.append(output)
            row += len(tree.nodes)
        ends = iter(logits[row:])
        for sequence, count in chunks:
            commits.append(Commit(sequence, sequence.computed, list(range(row, row + count))))
            if sequence.scores_prompt:
                self.score_prompt(sequence, hidden[row : row + count])
            outputs.append(self.begin_answer(sequence, next(ends)) if count == sequence.pending else None)
            row += count
        return paths, commits, outputs

    def score_prompt(self, sequence: Sequence, hidden: Tensor) -> None:
        scored, alternatives = sequence.prompt_logprobs, sequence.request.prompt_logprobs or 0
        end = min(sequence.computed + len(hidden), len(sequence.tokens) - 1)
        for start in range(len(scored), end, SCORED_ROWS):  # after a preemption, some are known already
            stop = min(start + SCORED_ROWS, end)
            logits = self.model.lm_head(hidden[start - sequence.computed : stop - sequence.computed])
            scored += score(logits, sequence.tokens[start + 1 : stop + 1], alternatives, self.kernels)

    def first_output(self, sequence: Sequence) -> Output:
        output = sequence.new_output()
        if sequence.scores_prompt:
            output.prompt_logprobs, sequence.scores_prompt = sequence.prompt_logprobs, False
        if sequence.wanted <= 0:
            output.finish = "length"
        return output

    def begin_answer(self, sequence: Sequence, logits: Tensor) -> Output:
        output = self.first_output(sequence)
        if not output.finish:
            tree = Tree(sequence)
            walk(tree, logits[None], output, self.kernels)
            tree.dispose()
        return output

    def keep(self, paths: list[list[Node]]) -> None:
        """A node's keys were written at its row. Move them to its depth."""
        sources, targets = [], []
        for path in paths:
            tree = path[0].tree
            for node in path:
                if node.row != node.depth:
                    sources.append(slot_of(tree.sequence.pages, tree.position + node.row))
                    targets.append(slot_of(tree.sequence.pages, tree.position + node.depth))
        if sources:
            self.model.cache.move(sources, targets)

    def account(
        self, paths: list[list[Node]], chunks: list[Chunk], stats: StepStats, forward_s: float, padded_rows: int = 0
    ) -> None:
        trees, costs = [path[0].tree for path in paths], self.controller.costs
        stats.decoding, stats.trees = len(trees), sum(len(tree.nodes) > 1 for tree in trees)
        stats.tokens = sum(map(len, paths))
        stats.drafted = [(node.source, node.depth) for tree in trees for node in tree.nodes[1:]]
        stats.accepted = [(node.source, node.depth) for path in paths for node in path[1:]]
        self.controller.learn(paths)

        keys, prompt_keys = sum(tree.position for tree in trees), sum(s.computed for s, _ in chunks)
        prompt_row_keys = sum(count * (s.computed + count // 2) for s, count in chunks)
        rows = len(trees) + len(stats.drafted) + stats.prompt_rows
        row_keys = sum(tree.position * len(tree.nodes) for tree in trees) + prompt_row_keys
        if trees:  # a prompt's rows need no logits, so steps of prompts alone would mislead
            costs.observe(max(rows, padded_rows), keys + prompt_keys, row_keys, forward_s)
        stats.plain_s = costs.seconds(len(trees) + stats.prompt_rows, keys + prompt_keys, keys + prompt_row_keys)
        stats.plain_s += costs.seconds(len(trees), keys, keys) * (stats.tokens / len(trees) - 1) if trees else 0.0
