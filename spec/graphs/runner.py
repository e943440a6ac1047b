"""Carrying out a plan with one wait for the device."""

from itertools import accumulate
from types import SimpleNamespace

from draftwood.spec.drafter import Commit
from draftwood.spec.graphs.adjustments import Scores, constrain, forbid_ending, is_plain, is_short, penalized
from draftwood.spec.graphs.buckets import row_bucket, seat_bucket
from draftwood.spec.graphs.controller import LESSONS, BucketController
from draftwood.spec.graphs.flight import Drafts, Flight
from draftwood.spec.graphs.graphs import Mark
from draftwood.spec.graphs.passes import Passes
from draftwood.spec.graphs.stage import Shape
from draftwood.spec.report import Output, StepStats
from draftwood.spec.runner import Result, Runner, Stopwatch
from draftwood.spec.scheduler import Chunk, Plan
from draftwood.spec.tree import Node, Tree


class GraphRunner(Runner):
    controller: BucketController

    def __init__(self, passes: Passes, controller: BucketController) -> None:
        super().__init__(passes.model, controller)
        self.passes, self.stage, self.growth = passes, passes.stage, passes.growth
        self.drafts: Drafts | None = None  # under way for the next step
        self.lesson: tuple[Flight, list[list[int]]] | None = None  # the last step, and the tokens that its trees gained

    def run(self, plan: Plan, stats: StepStats, watch: Stopwatch) -> list[Result]:
        stats.prompt_rows = sum(chunk.size for chunk in plan.chunks)
        flight = self.board(plan, stats.prompt_rows)
        watch.lap("draft")
        began = Mark(self.kernels.device)
        self.verify(flight)
        landed = Mark(self.kernels.device)
        self.drafts = self.draft_ahead(flight)
        self.learn()
        landed.wait()
        watch.lap("forward")
        paths, commits, outputs = self.report(flight)
        watch.lap("accept")
        rows = flight.shape.rows
        # The buffers are overwritten by the next step, and an observer may keep what it is given.
        states = {tap: self.passes.states[tap][:rows] for tap in self.followers.taps}
        self.followers.commit(
            commits, {t: s.clone() for t, s in states.items()} if self.followers.observers else states
        )
        self.account(paths, plan.chunks, stats, landed.seconds_since(began), padded_rows=rows)
        self.lesson = flight, [output.tokens[:] for output in outputs[len(plan.chunks) :] if output]
        for path in paths:
            path[0].tree.dispose()
        return [Result(commit.sequence, len(commit.rows), out) for commit, out in zip(commits, outputs, strict=True)]

    def board(self, plan: Plan, prompt_rows: int) -> Flight:
        """Run the host's drafters, choose the buckets, and send it all to the device."""
        controller, host, chunks, drafts = self.controller, self.stage.host, plan.chunks, self.drafts
        trees = [Tree(s, rows, min(self.max_depth, s.wanted - 1)) for s, rows in plan.decoding.items()]
        controller.draft(trees, prompt_rows)
        depths = [min(drafts.depth, t.max_depth) if drafts and t.sequence in drafts.seats else 0 for t in trees]
        price, base_rows = controller.price(trees) if trees else 0.0, prompt_rows + len(trees)
        budget = controller.choose_rows(trees, depths, base_rows, price)

        ends = accumulate(chunk.size for chunk in chunks)
        draw_rows = [end - 1 for end, (sequence, count) in zip(ends, chunks, strict=True) if count == sequence.pending]
        draw_rows += range(prompt_rows, base_rows + budget)
        shape = Shape(seat_bucket(len(chunks) + len(trees)), row_bucket(base_rows + budget), row_bucket(len(draw_rows)))
        self.stage.fill(chunks, trees, draw_rows, shape)
        host.budget[0] = budget
        for seat, (tree, depth) in enumerate(zip(trees, depths, strict=True), len(chunks)):
            host.room[seat], host.drafted_depth[seat] = controller.most_nodes(tree), depth
            host.drafted_seat[seat] = drafts.seats.get(tree.sequence, 0) if drafts else 0
            host.toll[seat] = 0 if controller.fixed_rows else price * controller.costs.row_s(tree.position)
            if self.growth:
                host.trust[seat] = controller.trust(tree, self.growth.drafter.name)
        self.stage.send()
        return Flight(chunks, trees, drafts, price, budget, shape, draw_rows)

    def verify(self, flight: Flight) -> None:
        """Queue everything from picking the nodes to fetching the results."""
        samplers = [sequence.sampler for sequence in flight.sequences]
        if flight.budget:
            self.passes.pick(flight.shape)
        if flight.drafts and self.growth:
            flight.drafts.guesses = self.growth.guesses.fetch()
        picked = None
        if flight.budget and any(tree.sequence.sampler.grammar for tree in flight.offered):
            flight.staged, picked = self.stage.fetch(), Mark(self.kernels.device)
        self.passes.forward(flight.shape, frozenset(self.followers.taps))
        if picked:  # a grammar has to see the tree. The device is busy with the forward pass meanwhile
            picked.wait()
        else:
            flight.staged = self.stage.host
        if all(map(is_plain, samplers)):
            self.passes.accept(flight.shape)
        else:
            self.accept_adjusted(flight)
        flight.staged = self.stage.fetch()

    def accept_adjusted(self, flight: Flight) -> None:
        samplers = [sequence.sampler for sequence in flight.sequences]
        logits = own = self.passes.logits(flight.shape.draws)
        if any(sampler.adjusts or is_short(sampler) for sampler in samplers):
            logits = penalized(self.passes.card, own, samplers, self.stage)
        for seat, sequence in enumerate(flight.sequences):
            is_tree = seat >= len(flight.chunks)
            if (grammar := sequence.sampler.grammar) and (is_tree or flight.chunks[seat].size == sequence.pending):
                tree = flight.verified(seat) if is_tree else Tree(sequence)
                first = flight.rows(seat).stop - len(tree.nodes)
                failures = constrain(logits, flight.logits_index(first), tree, grammar)
                flight.failures |= {first + row: why for row, why in failures.items()}
                tree.dispose()
        if any(map(is_short, samplers)):
            forbid_ending(logits, samplers, self.stage)
        tokens = self.passes.draw_and_keep(flight.shape.seats, logits)
        if wanted := [sampler.request.logprobs for sampler in samplers if sampler.request.logprobs is not None]:
            flight.scores = Scores(own, tokens, max(wanted))

    def draft_ahead(self, flight: Flight) -> Drafts | None:
        """Queue the passes whose guesses the next step will pick from."""
        if not self.growth or (drafter := self.growth.drafter) not in self.followers.drafters:
            return None
        trees, bucket, device = flight.offered, flight.shape.seats, self.kernels.device
        depth = self.controller.choose_depth(trees, bucket, self.growth.depths, flight.price) if trees else 0
        try:
            self.passes.follow(flight.shape)
            began = Mark(device)
            self.passes.draft(bucket, depth)
            seats = {tree.sequence: seat for seat, tree in enumerate(trees, len(flight.chunks))}
            return Drafts(drafter.name, depth, bucket, seats, began, Mark(device)) if depth else None
        except Exception as error:
            self.followers.drop(drafter, error)
            return None

    def learn(self) -> None:
        """From the last step, while the device works on this one."""
        if not self.lesson:
            return
        (flight, gained), self.lesson, controller = self.lesson, None, self.controller
        drafts, lessons = flight.drafts, list(zip(flight.offered, gained, strict=True))
        stride = -(-len(lessons) // LESSONS) or 1
        for tree, drawn in lessons[controller.steps % stride :: stride]:
            controller.learn_from_host(tree, drawn)
            if drafts and (seat := drafts.seats.get(tree.sequence)) is not None:
                guesses = {name: array[seat, : drafts.depth] for name, array in vars(drafts.guesses).items()}
                controller.learn_from_device(tree, drawn, drafts.name, SimpleNamespace(**guesses))
        if drafts:
            reach = drafts.guesses.reach[list(drafts.seats.values()), : drafts.depth]
            controller.observe_drafts(reach, drafts.seat_bucket, drafts.ended.seconds_since(drafts.began))
        for tree in flight.offered:
            tree.dispose()

    def report(self, flight: Flight) -> tuple[list[list[Node]], list[Commit], list[Output | None]]:
        paths, commits = [], []
        outputs: list[Output | None] = []
        for seat, chunk in enumerate(flight.chunks):
            commits.append(Commit(chunk.sequence, chunk.sequence.computed, list(flight.rows(seat))))
            outputs.append(self.report_chunk(flight, chunk, flight.rows(seat)))
        for seat, offered in enumerate(flight.offered, len(flight.chunks)):
            output, start = offered.sequence.new_output(), flight.rows(seat).start
            paths.append(path := flight.follow_path(seat, output))
            output.predicted_tokens = sum("prediction" in node.offers for node in path[0].tree.nodes)
            output.tree = path[0].tree.trace(path) if offered.sequence.request.trace else None
            commits.append(Commit(offered.sequence, offered.position, [start + node.row for node in path]))
            outputs.append(output)
        return paths, commits, outputs

    def report_chunk(self, flight: Flight, chunk: Chunk, rows: range) -> Output | None:
        sequence = chunk.sequence
        if sequence.scores_prompt:
            self.score_prompt(sequence, self.passes.hidden[rows.start : rows.stop])
        if chunk.size < sequence.pending:
            return None
        output = self.first_output(sequence)
        if not output.finish:
            flight.take(sequence, rows[-1], None, output)
        return output
