"""The runner that replays CUDA graphs, with one host-device sync a step."""

import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

from draftwood.spec.runners.base import Result, RunnerOutput, chunk_result, roots_of, timed, tree_result
from draftwood.spec.runners.cuda_graph.controller import FEEDBACK_SEQUENCES, BucketController
from draftwood.spec.runners.cuda_graph.graphed_model import GraphedModel
from draftwood.spec.runners.cuda_graph.graphs import Event
from draftwood.spec.runners.cuda_graph.in_flight import Drafts, InFlightStep, Scores
from draftwood.spec.runners.cuda_graph.input_buffers import RANKED_DRAWS
from draftwood.spec.runners.cuda_graph.tree_builder import DeviceTreeBuilder
from draftwood.spec.sampling.logits_processors import LogitsProcessor, LogitsProcessors, LogitsRows, process
from draftwood.spec.scheduling.scheduler import Plan
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.draft_model import DraftModel
from draftwood.spec.speculation.tree import Tree


class GraphRunner:
    """A step is queued in two halves: up to the forward pass, and from the draws on.

    The first half needs only the device's own results of the step before. So a step that is planned ahead has it queued
    behind that step, and the second half follows once the host has read that step, for the logits processors.
    """

    max_in_flight = 1  # and one more that is planned ahead

    def __init__(self, graphed: GraphedModel, controller: BucketController) -> None:
        self.model, self.controller, self.drafter_set = graphed.model, controller, controller.drafter_set
        self.graphed, self.inputs, self.tree_builder = graphed, graphed.inputs, graphed.tree_builder
        self.device = self.model.kernels.device
        self.processors = LogitsProcessors(self.model.kernels, self.model.architecture.vocab_size)
        self.drafts: Drafts | None = None  # under way for the next step
        self.latest: InFlightStep | None = None  # the step that started last
        self.last_indices: dict[Sequence, int] = {}  # of its trees in its batch
        self.waited_until_s = 0.0
        # The step that finished last, and the tokens that each of its trees gained.
        self.step_feedback: tuple[InFlightStep, list[tuple[Tree, list[int]]]] | None = None

    def plans_ahead(self) -> bool:
        step = self.latest
        return bool(step and step.proposed and self.controller.plans_ahead(len(step.proposed), step.price))

    def execute(self, plan: Plan) -> Callable[[], RunnerOutput]:
        stage_s: dict[str, float] = {}
        with timed(stage_s, "draft"):
            step = self.latest = self.draft(plan, stage_s)
        with timed(stage_s, "forward"):
            self.queue_forward(step)
            if not step.ahead and self.model.stages == 1:
                self.queue_draws(step)
        return partial(self.finish, step)

    def draft(self, plan: Plan, stage_s: dict[str, float]) -> InFlightStep:
        """Run the host's drafters, choose the buckets, and send it all to the device."""
        controller, host, drafts = self.controller, self.inputs.host, self.drafts
        trees, chunks, prompt_rows = roots_of(plan, self.model), plan.chunks, plan.prompt_rows
        if ahead := bool(self.latest and not self.latest.finished):
            controller.begin(trees, prompt_rows)
        else:
            controller.draft(trees, prompt_rows)
        depths = [min(drafts.depth, t.max_depth) if drafts and t.sequence in drafts.batch_indices else 0 for t in trees]
        price, base_rows = controller.price(trees) if trees else 0.0, prompt_rows + len(trees)
        budget = controller.choose_rows(trees, depths, base_rows, price)

        ends = accumulate(chunk.size for chunk in chunks)
        draw_rows = [end - 1 for end, (sequence, count) in zip(ends, chunks, strict=True) if count == sequence.pending]
        draw_rows += range(prompt_rows, base_rows + budget)
        shape = self.inputs.shape(len(chunks) + len(trees), base_rows + budget, len(draw_rows))
        shape = shape._replace(ranks=shape.draws <= RANKED_DRAWS and any(tree.recycles for tree in trees))
        self.inputs.fill(chunks, trees, draw_rows, shape)
        own, sequences = slice(len(chunks), len(chunks) + len(trees)), list(plan.decoding)
        host.budget[0], host.drafted_depth[own] = budget, depths
        host.room[own] = [controller.most_nodes(tree) for tree in trees]
        host.last_index[own] = [self.last_indices.get(sequence, 0) for sequence in sequences]
        host.ahead[own] = [sequence in plan.ahead for sequence in sequences]
        host.row_cost[own] = 0 if controller.fixed_rows else price * controller.costs.row_s(1) * host.roots[own]
        if self.tree_builder and trees:
            host.calibration_table[own] = [controller.calibration_table(t, self.tree_builder.name) for t in trees]
        self.inputs.send()
        if not ahead and not self.last_indices.keys().isdisjoint(sequences):
            controller.observe_host(time.perf_counter() - self.waited_until_s, len(trees))
        self.last_indices = {sequence: batch_index for batch_index, sequence in enumerate(sequences, len(chunks))}
        return InFlightStep(chunks, trees, drafts, price, budget, shape, draw_rows, ahead, Event(self.device), stage_s)

    def queue_forward(self, step: InFlightStep) -> None:
        if step.ahead:
            self.graphed.place_roots(step.shape.batch_size)
        if step.budget:
            self.graphed.pick(step.shape)
        if step.drafts and self.tree_builder:
            step.drafts.guesses = self.tree_builder.guesses.fetch()
        step.fetched = self.inputs.host
        if step.budget and any(processor.reads_paths for processor in self.processors.needed_by(step.samplers)):
            step.fetched, step.picked = self.inputs.fetch(), Event(self.device)
        self.graphed.forward(step.shape, frozenset(self.drafter_set.aux_layers))

    def keep_states(self, step: InFlightStep) -> None:
        self.graphed.collect()
        # The next step may overwrite the buffers before the host reads this one, and an observer may keep its states.
        readers = [*self.drafter_set.on_host, *self.drafter_set.observers]
        kept = {layer for reader in readers for layer in reader.aux_layers}
        step.aux_states = {layer: self.graphed.states[layer][: step.shape.rows].clone() for layer in kept}
        step.hidden = self.graphed.hidden[: step.shape.rows]
        if any(chunk.sequence.scores_prompt for chunk in step.chunks):
            step.hidden = step.hidden.clone()

    def queue_draws(self, step: InFlightStep) -> None:
        """The draws, the walks and the commit, the fetch of their results, and then the next step's draft passes."""
        self.keep_states(step)
        processors = self.processors.needed_by(step.samplers)
        alternatives = [s.request.logprobs for s in step.sequences if s.request.logprobs is not None]
        if step.picked:  # masks are made on the host, from the tree. The device runs the forward pass meanwhile
            step.picked.wait()
        if processors or alternatives:
            self.accept_processed(step, processors, alternatives)
        else:
            self.graphed.accept(step.shape)
        step.fetched, step.ended = self.inputs.fetch(), Event(self.device)
        self.drafts = self.draft_ahead(step)

    def finish(self, step: InFlightStep) -> RunnerOutput:
        with timed(step.stage_s, "forward"):
            if not step.ended:  # its pass has gone on in later pipeline stages
                self.queue_draws(step)
            assert step.ended
            self.learn()
            step.ended.wait()
        self.waited_until_s, step.finished = time.perf_counter(), True
        with timed(step.stage_s, "accept"):
            results = self.accept(step)
        if self.latest and self.latest is not step:
            with timed(step.stage_s, "forward"):
                self.queue_draws(self.latest)
        pass_s, draft_s = step.ended.seconds_since(step.began), step.drafts.seconds if step.drafts else 0.0
        return RunnerOutput(results, step.aux_states, step.shape.rows, pass_s, step.stage_s, draft_s)

    def accept(self, step: InFlightStep) -> list[Result]:
        results, gains = [], []
        for batch_index, chunk in enumerate(step.chunks):
            rows = step.rows(batch_index)
            sample = partial(step.take, chunk.sequence, rows[-1], None)
            results.append(chunk_result(self.model, chunk, rows.start, step.hidden, sample))
        for batch_index, tree in enumerate(step.proposed, len(step.chunks)):
            if not tree.sequence.ended:
                output = tree.sequence.new_output()
                results.append(tree_result(step.follow_path(batch_index, output), step.rows(batch_index).start, output))
                gains.append((tree, output.tokens[:]))
        self.step_feedback = step, gains
        return results

    def set_draft(self, draft: DraftModel, beside: DeviceTreeBuilder | None = None) -> None:
        """The graphs hold the old draft's weights, so each is captured again when it is next needed."""
        self.learn()
        Event(self.device).wait()  # for the old draft's passes
        builder = DeviceTreeBuilder(draft, self.inputs, self.controller.width, beside)
        if not beside:
            self.drafter_set.replace(self.tree_builder, builder)
        self.tree_builder = self.graphed.tree_builder = builder
        self.graphed.forget_graphs()
        self.drafts = None

    def accept_processed(self, step: InFlightStep, processors: list[LogitsProcessor], alternatives: list[int]) -> None:
        """The host queues this while the forward pass runs, so it needs no graph."""
        logits = own = self.graphed.logits(step.shape.draws, step.shape.ranks)
        if processors:
            rows = LogitsRows(step.samplers, self.inputs.logits_layout(len(own)), step.paths, step.failures)
            logits = process(processors, own, rows)
        tokens = self.graphed.accept_logits(step.shape.batch_size, logits)
        if alternatives:
            step.scores = Scores(own, tokens, max(alternatives))

    def draft_ahead(self, step: InFlightStep) -> Drafts | None:
        """Queue the passes whose guesses the next step will pick from."""
        if not (drafter := self.tree_builder) or drafter.listed not in self.drafter_set.drafters:
            return None
        trees, bucket, device = step.proposed, step.shape.batch_size, self.device
        depth = self.controller.choose_depth(trees, bucket, drafter.depths, step.price) if trees else 0
        try:
            self.graphed.follow(step.shape)
            began = Event(device)
            self.graphed.draft(bucket, depth)
            return Drafts(drafter.name, depth, bucket, self.last_indices, began, Event(device)) if depth else None
        except Exception as error:
            self.drafter_set.drop(drafter.listed, error)
            return None

    def learn(self) -> None:
        """From the last step, while the device works on this one."""
        if not self.step_feedback:
            return
        (step, feedback), self.step_feedback, controller = self.step_feedback, None, self.controller
        drafts, stride, host_gains = step.drafts, -(-len(feedback) // FEEDBACK_SEQUENCES) or 1, []
        for tree, drawn in feedback[controller.steps % stride :: stride]:
            controller.learn_from_host(tree, drawn)
            found = 0
            if drafts and (batch_index := drafts.batch_indices.get(tree.sequence)) is not None:
                guesses = {name: array[batch_index, : drafts.depth] for name, array in vars(drafts.guesses).items()}
                found = controller.learn_from_device(tree, drawn, drafts.name, SimpleNamespace(**guesses))
            host_gains.append(max(len(drawn) - 1 - found, 0))
        if step.shape.ranks:  # a step late, which loses little
            self.drafter_set.recycle(step.ranked_trees())
        if host_gains and not step.ahead:
            controller.observe_host_gains(host_gains)
        if drafts:
            path_prob = drafts.guesses.path_prob[list(drafts.batch_indices.values()), : drafts.depth]
            controller.observe_drafts(path_prob, drafts.batch_size, drafts.seconds)
        for tree in step.proposed:
            tree.dispose()
