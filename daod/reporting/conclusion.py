"""The report's conclusion on whether adaptation improved the detector."""

from collections.abc import Sequence
from typing import NamedTuple

from daod.reporting.comparison import Gain, Outcome, compute_gain, get_reference_results
from daod.reporting.detector_results import DetectorResults
from daod.reporting.runs import ComparedModel

_CONFOUNDING_SETTINGS = ("model", "weights", "preset", "steps", "batch", "size")
_OUTCOMES_FROM_WORST: tuple[Outcome, ...] = ("worse", "unclear", "better")


class Conclusion(NamedTuple):
    headline: str
    details: list[str]
    outcome: Outcome = "unclear"


def build_conclusion(all_results: Sequence[DetectorResults]) -> Conclusion:
    """Summarize the adapted models, each by its worst comparison with a reference model."""
    references = {results: get_reference_results(results, all_results) for results in all_results}
    gains = {
        results: _compute_reference_gains(results, references[results]) for results in all_results
    }
    adapted = [results for results in all_results if results.model.role == "adapted"]
    gain_sentences = [
        sentence
        for results in adapted or all_results
        for reference, gain in gains[results].items()
        for sentence in _describe_gain(reference, results, gain)
    ]
    if not adapted:
        advice = "These runs trained on the source only. To compare, also pass an adapted run."
        return Conclusion("No adaptation was tried", [*gain_sentences, advice])

    details = [
        f"{results.name} kept its {selection.fallback}: "
        f"{results.model.run.selection_metric} did not favour self-training."
        for results in adapted
        if (selection := results.model.run.selection) and selection.fallback
    ]
    outcomes = [_choose_outcome(results, gains[results]) for results in adapted]
    all_fell_back = all(
        any(_is_fallback(reference.model, results.model) for reference in references[results])
        for results in adapted
    )
    if all_fell_back and "worse" not in outcomes:
        if any(len(references[results]) > 1 for results in adapted):
            details = gain_sentences + details
        return Conclusion("Self-training was not kept", details)

    details = gain_sentences + details
    details += [
        f"{results.name} was not scored on the same images and classes as {reference.name}."
        for results in adapted
        for reference in references[results]
        if results.scores and reference not in gains[results]
    ]
    if known_outcomes := [outcome for outcome in outcomes if outcome]:
        has_burn_in = any(results.model.role == "burn-in" for results in all_results)
        if has_burn_in:
            details.append(
                "The burn-in model trained for fewer steps, so part of any gain is from longer "
                "training. For a full baseline, train with --method source and pass both runs to "
                "`daod report`."
            )
        subject = "Self-training" if has_burn_in else "Adaptation"
        return _summarize_outcomes(subject, known_outcomes, details)
    if any(results.scores for results in adapted):
        if any(references[results] for results in adapted):
            return Conclusion("There is no comparable baseline", details)
        details.append(
            "To measure the effect of adaptation, train a run with --method source and pass both "
            "runs to `daod report`."
        )
        return Conclusion("There is no unadapted detector to compare with", details)
    if any(results.sample_detections for results in adapted):
        sentences = [
            _describe_self_consistency(references[results], results) for results in adapted
        ]
        headline = "Without target labels, whether adaptation worked cannot be proved"
        return Conclusion(headline, sentences + details)
    return Conclusion("There are no images or scores to evaluate", details)


def _compute_reference_gains(
    results: DetectorResults, references: Sequence[DetectorResults]
) -> dict[DetectorResults, Gain]:
    """Return the gain over each comparable reference. An initial model may have other classes."""
    gains = {}
    for reference in references:
        is_initial = reference.model is results.model.initial
        gain = compute_gain(reference, results)
        if gain and (is_initial or gain.shared_classes is None):
            gains[reference] = gain
    return gains


def _choose_outcome(adapted: DetectorResults, gains: dict[DetectorResults, Gain]) -> Outcome | None:
    """Return the worst outcome of `gains`, or None if they allow no conclusion on `adapted`."""
    outcomes = {gain.outcome for gain in gains.values()}
    initial = adapted.model.initial
    is_initial_compared = any(reference.model is initial for reference in gains)
    if "worse" not in outcomes and (initial or adapted.model.is_initial_missing):
        if not is_initial_compared:  # the run may be worse than its initial model
            return None
        # No change on the initial model's classes does not cancel a gain on all the classes.
        all_class_gains = [gain for gain in gains.values() if gain.shared_classes is None]
        outcomes = {gain.outcome for gain in all_class_gains} or outcomes
    return next((outcome for outcome in _OUTCOMES_FROM_WORST if outcome in outcomes), None)


def _is_fallback(reference: ComparedModel, adapted: ComparedModel) -> bool:
    """Return whether the run of `adapted` selected its earlier stage `reference`."""
    selection = adapted.run.selection
    if not selection:
        return False
    if selection.fallback == "initial model":
        return reference is adapted.initial
    stage = {"burn-in": "burn-in", "source only": "baseline"}.get(reference.role, "")
    return selection.fallback == stage and reference.file.is_relative_to(adapted.run.directory.path)


def _summarize_outcomes(subject: str, outcomes: list[Outcome], details: list[str]) -> Conclusion:
    if len(set(outcomes)) > 1:
        headline = f"{subject} worked in {outcomes.count('better')} of {len(outcomes)} runs"
        if "worse" in outcomes:
            headline += f", and made the detector worse in {outcomes.count('worse')}"
        return Conclusion(headline, details)
    predicates = {
        "better": "worked",
        "worse": "made the detector worse",
        "unclear": "made no clear difference",
    }
    return Conclusion(f"{subject} {predicates[outcomes[0]]}", details, outcomes[0])


def _describe_gain(reference: DetectorResults, adapted: DetectorResults, gain: Gain) -> list[str]:
    """Return a sentence on `gain`, and one on the effect of resolution if the sizes differ."""
    margin = "" if gain.margin is None else f" ± {gain.margin:.1f}"
    sentence = (
        f"{adapted.name} scores {gain.ap50:.1f} AP50 against {gain.reference_ap50:.1f} "
        f"for {reference.name}, a change of {gain.difference:+.1f}{margin}."
    )
    if gain.shared_classes is not None:
        sentence += f" That is on their shared classes: {', '.join(gain.shared_classes)}."
    if reference.model is not adapted.model.initial:
        config, reference_config = adapted.model.run.config, reference.model.run.config
        differing_keys = [
            key
            for key in _CONFOUNDING_SETTINGS
            if getattr(config, key) != getattr(reference_config, key)
        ]
        if differing_keys:
            sentence += f" They also differ in {', '.join(differing_keys)}, which may explain it."

    size, reference_size = adapted.model.size, reference.model.size
    if size == reference_size or adapted.model.is_ensemble or reference.model.is_ensemble:
        return [sentence]
    sizes = f"{adapted.name} predicts at size {size} and {reference.name} at {reference_size}"
    resized_ap50 = gain.resized_reference_ap50
    if resized_ap50 is None:
        return [sentence, f"{sizes}, so part of the change may come from resolution alone."]
    return [
        sentence,
        f"{sizes}. At {size}, {reference.name} scores {resized_ap50:.1f}, so resolution "
        f"alone accounts for {resized_ap50 - gain.reference_ap50:+.1f} and training for "
        f"{gain.ap50 - resized_ap50:+.1f}.",
    ]


def _describe_self_consistency(
    references: Sequence[DetectorResults], adapted: DetectorResults
) -> str:
    """Return a sentence on the self-consistency of `adapted` and of its first reference."""
    if adapted.self_consistency is None:
        return f"{adapted.name} has no confident detections in the target images."
    sentence = f"{adapted.name} has a self-consistency of {adapted.self_consistency:.1f}"
    if not references:
        return f"{sentence}."
    reference = references[0]
    if reference.self_consistency is None:
        return f"{sentence}, while {reference.name} has no confident detections."
    return f"{sentence} against {reference.self_consistency:.1f} for {reference.name}."
