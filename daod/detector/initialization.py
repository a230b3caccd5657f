"""Initializing a detector from another one, whose classes may differ."""

import copy

import torch

from daod.data import NO_MATCH, match_class_names
from daod.detector.protocol import Detector
from daod.utils.errors import UserError


def find_shared_classes(detector: Detector, initial: Detector) -> dict[str, int]:
    """Map each class of `detector` that `initial` also has to its label in `initial`."""
    indices = match_class_names(detector.classes, initial.classes)
    pairs = zip(detector.classes, indices, strict=True)
    return {name: index + 1 for name, index in pairs if index != NO_MATCH}


@torch.no_grad()
def copy_initial_weights(detector: Detector, initial: Detector) -> None:
    """Copy the weights of `initial`. Per-class layers get only the rows of the shared classes."""
    initial_state = initial.state_dict()
    for name, tensor in detector.state_dict().items():
        initial_tensor = initial_state.get(name)
        outputs_per_class = detector.class_layers.get(name.rpartition(".")[0])
        if initial_tensor is not None and outputs_per_class:
            rows = tensor.unflatten(0, (-1, outputs_per_class))
            initial_rows = initial_tensor.unflatten(0, (-1, outputs_per_class))
            matches = detector.match_class_rows(initial, len(rows), len(initial_rows))
            rows[list(matches)] = initial_rows[list(matches.values())].to(rows.device)
        elif initial_tensor is not None and initial_tensor.shape == tensor.shape:
            tensor.copy_(initial_tensor)
        else:
            raise UserError(
                f"The --init model has a different architecture: its tensor {name} is missing or "
                f"does not have the shape {list(tensor.shape)}. Omit --model and the [detector] "
                "settings, or pass the ones that it was trained with."
            )


@torch.no_grad()
def build_initial_candidate(detector: Detector, initial: Detector) -> Detector | None:
    """Return `initial` as a candidate for the run's model, or None if it shares no class.

    Args:
        detector: the run's detector before training, with the weights of `initial`.
        initial: the --init model.

    Returns:
        A copy of `detector` on the CPU that never detects the classes that `initial` lacks.
    """
    shared_classes = find_shared_classes(detector, initial)
    if not shared_classes:
        return None
    candidate = copy.deepcopy(detector).cpu().eval()
    for label, name in enumerate(candidate.classes, 1):
        if name not in shared_classes:
            candidate.disable_class(label)
    return candidate
