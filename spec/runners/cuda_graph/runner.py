"""The runner that replays CUDA graphs, with one host-device sync a step."""

from functools import partial
from itertools import accumulate
from types import SimpleNamespace

from torch import Tensor

from draftwood.spec.runners.base import ForwardPass, Result, chunk_result, tree_result
from draftwood.spec.runners.cuda_graph.buckets import batch_bucket, row_bucket
from draftwood.spec.runners.cuda_graph.controller import FEEDBACK_SEQUENCES, BucketController
from draftwood.spec.runners.cuda_graph.graphed_model import GraphedModel
from draftwood.spec.runners.cuda_graph.graphs import Event
from draftwood.spec.runners.cuda_graph.in_flight import Drafts, InFlightStep
from draftwood.spec.runners.cuda_graph.input_buffers import Shape
from draftwood.spec.runners.cuda_graph.logits_processors import (
    Scores,
    ban,
    constrain,
    forbid_ending,
    is_plain,
    is_short,
)
from draftwood.spec.runners.cuda_graph.tree_builder import tree_builder_for
from draftwood.spec.scheduling.scheduler import Chunk
from draftwood.spec.speculation.drafter import Observer
from draftwood.spec.speculation.tree import Tree


class GraphRunner:
    def __init__(self, graphed: GraphedModel, controller: BucketController) -> None:
        self.model, self.controller, self.drafter_set = graphed.model, controller, controller.drafter_set
        self.graphed, self.inputs, self.tree_builder = graphed, graphed.inputs, graphed.tree_builder
        self.device = self.model.kernels.device
        self.drafts: Drafts | None = None  # under way for the next step
        # The last step, and the tokens that its trees gained.
        self.step_feedback: tuple[InFlightStep, list[list[int]]] | None = None

    def draft(self, trees: list[Tree], chunks: list[Chunk]) -> InFlightStep:
        """Run the host's drafters, choose the buckets, and send it all to the device."""
        controller, host, drafts = self.controller, self.inputs.host, self.drafts
        prompt_rows = sum(chunk.size for chunk in chunks)
        controller.draft(trees, prompt_rows)
        depths = [min(drafts.depth, t.max_depth) if drafts and t.sequence in drafts.batch_indices else 0 for t in trees]
        price, base_rows = controller.price(trees) if trees else 0.0, prompt_rows + len(trees)
        budget = controller.choose_rows(trees, depths, base_rows, price)

        ends = accumulate(chunk.size for chunk in chunks)
        draw_rows = [end - 1 for end, (sequence, count) in zip(ends, chunks, strict=True) if count == sequence.pending]
        draw_rows += range(prompt_rows, base_rows + budget)
        shape = Shape(
            batch_bucket(len(chunks) + len(trees)), row_bucket(base_rows + budget), row_bucket(len(draw_rows))
        )
        self.inputs.fill(chunks, trees, draw_rows, shape)
        host.budget[0] = budget
        for batch_index, (tree, depth) in enumerate(zip(trees, depths, strict=True), len(chunks)):
            host.room[batch_index], host.drafted_depth[batch_index] = controller.most_nodes(tree), depth
            host.drafted_index[batch_index] = drafts.batch_indices.get(tree.sequence, 0) if drafts else 0
            host.row_cost[batch_index] = 0 if controller.fixed_rows else price * controller.costs.row_s(tree.position)
            if self.tree_builder:
                host.calibration_table[batch_index] = controller.calibration_table(tree, self.tree_builder.drafter.name)
        self.inputs.send()
        return InFlightStep(chunks, trees, drafts, price, budget, shape, draw_rows)

    def forward(self, step: InFlightStep) -> ForwardPass:
        """The device also samples, walks and commits, and starts on the next step's drafts."""
        began = Event(self.device)
        self.verify(step)
        ended = Event(self.device)
        self.drafts = self.draft_ahead(step)
        self.learn()
        ended.wait()
        states = {layer: self.graphed.states[layer][: step.shape.rows] for layer in self.drafter_set.aux_layers}
        if self.drafter_set.observers:  # the next step overwrites the buffers, and an observer may keep its states
            states = {layer: state.clone() for layer, state in states.items()}
        return ForwardPass(states, step.shape.rows, ended.seconds_since(began))

    def accept(self, step: InFlightStep) -> list[Result]:
        results = []
        for batch_index, chunk in enumerate(step.chunks):
            rows = step.rows(batch_index)
            sample = partial(step.take, chunk.sequence, rows[-1], None)
            results.append(chunk_result(self.model, chunk, rows.start, self.graphed.hidden, sample))
        for batch_index, tree in enumerate(step.proposed, len(step.chunks)):
            output = tree.sequence.new_output()
            results.append(tree_result(step.follow_path(batch_index, output), step.rows(batch_index).start, output))
        return results

    def commit(self, step: InFlightStep, results: list[Result]) -> None:
        """The device has moved the keys. Calibration learns from this step while the device works on the next."""
        self.step_feedback = step, [output.tokens[:] for _, output, path in results if output and path]

    def set_drafters(self, drafters: list[Observer]) -> None:
        """The graphs hold the old draft's weights, so each is captured again when it is next needed."""
        self.learn()
        Event(self.device).wait()  # for the old draft's passes
        self.drafter_set.replace(drafters)
        self.tree_builder = self.graphed.tree_builder = tree_builder_for(drafters, self.inputs, self.controller.width)
        self.graphed.forget_graphs()
        self.drafts = None

    def verify(self, step: InFlightStep) -> None:
        """Queue everything from picking the nodes to fetching the results."""
        samplers = [sequence.sampler for sequence in step.sequences]
        if step.budget:
            self.graphed.pick(step.shape)
        if step.drafts and self.tree_builder:
            step.drafts.guesses = self.tree_builder.guesses.fetch()
        picked = None
        if step.budget and any(tree.sequence.sampler.masks for tree in step.proposed):
            step.fetched, picked = self.inputs.fetch(), Event(self.device)
        self.graphed.forward(step.shape, frozenset(self.drafter_set.aux_layers))
        if picked:  # masks are made on the host, from the tree. The device runs the forward pass meanwhile
            picked.wait()
        else:
            step.fetched = self.inputs.host
        if all(map(is_plain, samplers)):
            self.graphed.accept(step.shape)
        else:
            self.accept_adjusted(step)
        step.fetched = self.inputs.fetch()

    def accept_adjusted(self, step: InFlightStep) -> None:
        samplers = [sequence.sampler for sequence in step.sequences]
        logits = own = self.graphed.logits(step.shape.draws)
        if any(sampler.adjusts or is_short(sampler) for sampler in samplers):
            logits = self.graphed.penalties.apply(own, step.sequences)
        for batch_index, sequence in enumerate(step.sequences):
            is_tree = batch_index >= len(step.chunks)
            if sequence.sampler.masks and (is_tree or step.chunks[batch_index].size == sequence.pending):
                self.mask(step, batch_index, step.verified(batch_index) if is_tree else Tree(sequence), logits)
        if any(map(is_short, samplers)):
            forbid_ending(logits, samplers, self.inputs)
        tokens = self.graphed.accept_logits(step.shape.batch_size, logits)
        if wanted := [sampler.request.logprobs for sampler in samplers if sampler.request.logprobs is not None]:
            step.scores = Scores(own, tokens, max(wanted))

    def mask(self, step: InFlightStep, batch_index: int, tree: Tree, logits: Tensor) -> None:
        sampler, first = tree.sequence.sampler, step.rows(batch_index).stop - len(tree.nodes)
        if sampler.grammar:
            failures = constrain(logits, step.logits_index(first), tree, sampler.grammar)
            step.failures |= {first + row: why for row, why in failures.items()}
        if sampler.bad_words:
            ban(logits, step.logits_index(first), tree, sampler.bad_words)
        tree.dispose()

    def draft_ahead(self, step: InFlightStep) -> Drafts | None:
        """Queue the passes whose guesses the next step will pick from."""
        if not self.tree_builder or (drafter := self.tree_builder.drafter) not in self.drafter_set.drafters:
            return None
        trees, bucket, device = step.proposed, step.shape.batch_size, self.device
        depth = self.controller.choose_depth(trees, bucket, self.tree_builder.depths, step.price) if trees else 0
        try:
            self.graphed.follow(step.shape)
            began = Event(device)
            self.graphed.draft(bucket, depth)
            indices = {tree.sequence: batch_index for batch_index, tree in enumerate(trees, len(step.chunks))}
            return Drafts(drafter.name, depth, bucket, indices, began, Event(device)) if depth else None
        except Exception as error:
            self.drafter_set.drop(drafter, error)
            return None

    def learn(self) -> None:
        """From the last step, while the device works on this one."""
        if not self.step_feedback:
            return
        (step, gained), self.step_feedback, controller = self.step_feedback, None, self.controller
        drafts, feedback = step.drafts, list(zip(step.proposed, gained, strict=True))
        stride = -(-len(feedback) // FEEDBACK_SEQUENCES) or 1
        for tree, drawn in feedback[controller.steps % stride :: stride]:
            controller.learn_from_host(tree, drawn)
            if drafts and (batch_index := drafts.batch_indices.get(tree.sequence)) is not None:
                guesses = {name: array[batch_index, : drafts.depth] for name, array in vars(drafts.guesses).items()}
                controller.learn_from_device(tree, drawn, drafts.name, SimpleNamespace(**guesses))
        if drafts:
            path_prob = drafts.guesses.path_prob[list(drafts.batch_indices.values()), : drafts.depth]
            controller.observe_drafts(path_prob, drafts.batch_size, drafts.ended.seconds_since(drafts.began))
        for tree in step.proposed:
            tree.dispose()
