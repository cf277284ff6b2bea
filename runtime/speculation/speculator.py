"""Joins proposals to sequences' tails, and verifies them. Every engine speculates through one `Speculator`."""

import math
from collections import Counter, abc
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from runtime.executor.commands import Drafted
from runtime.model.chunk import Chunk, Drafting, Proposal, SampledTokens
from runtime.sequences.ngrams import NO_MATCH, Match
from runtime.sequences.sequence import Sequence
from runtime.speculation.acceptance import AcceptanceEstimator
from runtime.speculation.depth import DepthChoice, DepthController
from runtime.speculation.proposers import Proposer

NO_PROPOSAL = Proposal()
_SURE = 0.9  # Beyond this chance of lookup's, a drafter's forward would add less than it costs.
_MATCH_FOR_LONG_COPY = 4  # After a match of this many tokens, lookup may add up to `longest_copy` drafts.
_MOST_REMAINING = 128  # A sequence is expected to go on for at most this many tokens, over which catching up must pay.


@dataclass
class Speculator:
    """With its defaults, the only drafts are a grammar's forced tokens. With no `proposer`, lookup drafts alone."""

    depth: int = 0  # Every round has this depth, unless a controller chooses one.
    controller: DepthController | None = None
    proposer: Proposer | None = None
    # This function runs a proposer's work on a device and waits for it. The answer is None if the device was lost.
    run_drafter: Callable[[Drafting], Drafted | None] = lambda _: None
    longest_copy: int = 0  # the most drafts that lookup may add under a controller, after a long match
    stepwise: bool = False  # whether each draft is weighed before the next is made, for which a GPU would wait
    looks_up: bool = True
    estimator: AcceptanceEstimator = field(default_factory=AcceptanceEstimator)

    def join(
        self,
        sequence: Sequence,
        proposal: Proposal = NO_PROPOSAL,
        most: int = 0,
        forced: abc.Sequence[int] = (),
        match: Match | None = None,
        chosen: abc.Sequence[int] = (),
    ) -> None:
        """Adds drafts to the sequence's tail.

        1. The tokens that a grammar has `forced` come first. The proposal goes on only if it begins with them.
        2. Each proposed token stands unless lookup's is likelier. The proposal ends at one that is overruled.
        3. Lookup goes on alone, until `most` drafts have been added in all.

        `match` is lookup's, if it was found in advance. `chosen` has step 2's outcome, if a device has taken it.
        """
        tokens = sequence.tokens
        start = len(tokens)
        drafts, probabilities = proposal
        if forced:
            if drafts[: len(forced)] != forced:
                sequence.forget_kv_from(start)
                drafts = ()
            tokens += forced
            drafts = drafts[len(forced) :]
            probabilities = probabilities[len(forced) :]
        if drafts:
            self._weigh(sequence, drafts[:most], probabilities, match, chosen)
        added = len(tokens) - start
        if added < most:
            length, copies = self.look_up(sequence, most - added)
            for index, copied in enumerate(copies):
                estimate = self.estimator.estimate(None, 0.0, copied, length + index, sequence.greedy)
                sequence.estimates[start + added] = estimate
                added += 1
            tokens += copies
        sequence.speculation.draft_tokens += added

    def _weigh(
        self,
        sequence: Sequence,
        drafts: abc.Sequence[int],
        probabilities: abc.Sequence[float],
        match: Match | None,
        chosen: abc.Sequence[int],
    ) -> None:
        """Step 2 of `join`. Lookup searches only where it has no match, since one that comes true stays the longest."""
        tokens = sequence.tokens
        first = len(tokens)
        tokens += chosen or drafts
        end = len(tokens)
        length, copies = match or NO_MATCH
        for position, draft, probability in zip(range(first, end), drafts, probabilities, strict=False):
            if not (copies or match) and self.looks_up:
                length, copies = sequence.ngrams.find(tokens, sequence.committed, position, end - position)
            copied = copies[0] if copies else None
            token, chance, predictions = self.estimator.estimate(draft, probability, copied, length, sequence.greedy)
            token = tokens[position] if chosen else token
            sequence.estimates[position] = token, chance, predictions
            if token != tokens[position]:
                tokens[position:] = [token]
                sequence.forget_kv_from(position)
                break
            copies = copies[1:] if token == copied else []
            length += 1

    def verify(self, sequence: Sequence, chunk: Chunk, sampled: SampledTokens) -> bool:
        """Commits the target's tokens as `Sequence.verify` does, and learns from them. False if a draft was rejected.

        The target's own last token also scores a draft that was trimmed.
        """
        estimates = sequence.estimates
        first = sequence.committed
        no_rejection = sequence.verify(chunk, sampled)
        if estimates and sequence.committed > first:
            self.estimator.learn(estimates, sequence.tokens, range(first, sequence.committed))
            _, last_was_accepted = sequence.last_verdict
            if estimates and not last_was_accepted:  # Otherwise they are for drafts that are still in a pipeline.
                estimates.clear()
        return no_rejection

    def learn_acceptance(self) -> None:
        """Gives the controller the outcome of the batch that has just been verified."""
        if self.controller:
            self.controller.observe_acceptance(self.estimator.accepted, self.estimator.verified)
        self.estimator.accepted = self.estimator.verified = 0

    def look_up(self, sequence: Sequence, count: int = 1) -> Match:
        """Prompt lookup's match for `count` tokens after the sequence's tail."""
        tokens = sequence.tokens
        return sequence.ngrams.find(tokens, sequence.committed, len(tokens), count) if self.looks_up else NO_MATCH

    def lookup_is_sure(self, sequence: Sequence) -> bool:
        """Whether lookup's next token is so likely that the sequence needs no drafter."""
        length, copies = self.look_up(sequence)
        if not copies:
            return False
        _, chance, _ = self.estimator.estimate(None, 0.0, copies[0], length, sequence.greedy)
        return chance > _SURE

    # The methods below make a round's drafts just before the forward that verifies them.

    def choose(self, sequences: Iterable[Sequence], stages: int = 1) -> DepthChoice:
        """How the next round drafts. In a pipeline, the sequences make a batch for each stage."""
        if not self.controller:
            return DepthChoice(self.depth)
        decoding = [each for each in sequences if each.committed > each.prompt_len and each.room > 0]
        if not decoding:
            return DepthChoice()
        backlogs = list(map(self.proposer.backlog, decoding)) if self.proposer else [0]
        remaining = sum(min(sequence.room, _MOST_REMAINING) for sequence in decoding) / len(decoding)
        batches = min(stages, len(decoding))
        backlog = sum(backlogs) // batches
        choice = self.controller.choose(math.ceil(len(decoding) / batches), backlog, remaining, batches / stages)
        return self.controller.probe(choice, backlog if choice.depth else min(backlogs))

    def wanted_drafts(self, sequences: list[Sequence], choice: DepthChoice) -> dict[Sequence, int]:
        """The most drafts that each of these decoding sequences could use."""
        if choice.probing == 1:  # The probe goes to the sequence of which the drafter has the least to read.
            by_backlog = sorted(sequences, key=self.proposer.backlog) if self.proposer else sequences
            sequences = by_backlog[:1]
        if not (choice.is_adaptive and self.controller):
            return dict.fromkeys(sequences, choice.depth)
        copying = [each for each in sequences if self.look_up(each)[0] >= _MATCH_FOR_LONG_COPY]
        return dict.fromkeys(sequences, self.controller.max_depth) | dict.fromkeys(copying, self.longest_copy)

    def draft(self, allowed: dict[Sequence, int], rows: int, choice: DepthChoice) -> None:
        """Gives each sequence up to its `allowed` drafts, to be verified in a forward that has `rows` already."""
        seconds = self._ask(self.proposer, allowed, rows, choice) if self.proposer and allowed else 0.0
        for sequence, most in allowed.items():
            if lacking := most - sequence.tail:
                self.join(sequence, most=lacking)
        if self.controller and choice.probing:
            self.controller.pay_for_probe(choice, seconds)
        elif self.controller and allowed:
            self._trim(self.controller, allowed, rows, choice.token_seconds)

    def _ask(self, proposer: Proposer, allowed: dict[Sequence, int], rows: int, choice: DepthChoice) -> float:
        """Joins the proposer's tokens to the tails, and returns the seconds that making them took."""
        asking = list(allowed)
        seconds = 0.0
        stride = 1 if self.stepwise else choice.depth
        controller = self.controller
        while asking:
            if choice.is_adaptive:
                asking = [sequence for sequence in asking if not self.lookup_is_sure(sequence)]
            work = proposer.submit({sequence: min(stride, allowed[sequence] - sequence.tail) for sequence in asking})
            drafted = self.run_drafter(work) if work.chunks else None
            if drafted:
                seconds += drafted.seconds
                if controller and any(work.depths) and proposer.is_usual(work):
                    controller.observe_drafting(len(work.chunks), drafted.seconds, max(work.depths))
            proposals = proposer.collect(drafted)
            for sequence, proposal in proposals.items():
                self.join(sequence, proposal, len(proposal.tokens))
            asking = [each for each in proposals if self.stepwise and each.tail < allowed[each]]
            if asking and controller and choice.is_adaptive:
                chances = {sequence: sequence.chances()[-1] for sequence in asking}
                asking.sort(key=chances.__getitem__, reverse=True)
                drafted_rows = rows + sum(sequence.tail for sequence in allowed)
                ranked = [chances[sequence] for sequence in asking]
                count = controller.worth_a_forward(ranked, drafted_rows, choice.token_seconds)
                asking = asking[:count]
        return seconds

    def _trim(self, controller: DepthController, sequences: Collection[Sequence], rows: int, worth: float) -> None:
        """Keeps the batch's likeliest drafts, as many as pay for their rows if a token is `worth` those seconds."""
        drafts = [(chance, sequence) for sequence in sequences for chance in sequence.chances()]
        drafts.sort(key=lambda draft: draft[0], reverse=True)
        count = controller.worth_a_row([chance for chance, _ in drafts], rows, worth)
        kept = Counter(sequence for _, sequence in drafts[:count])
        for sequence in sequences:
            sequence.keep_drafts(kept[sequence])
