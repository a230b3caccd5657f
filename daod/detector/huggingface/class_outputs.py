"""The mapping from a network's class outputs to a detector's classes.

The network keeps all of its pretrained outputs, and gains one for each class that has none. A class
merges the outputs that have its name, and a softmax's background merges all the others. Before
training, the detector thus gives the pretrained model's scores for the classes that it knows.

R is the number of outputs. The other shape letters are those of `daod.detector.structures`.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod.data import NO_MATCH, match_class_names

DISABLED_LOGIT = -1e4  # its probability is 0, and it is finite in fp16

_PLACEHOLDER_NAMES = ("", "n/a")


def list_pretrained_classes(label_names: Sequence[str]) -> list[str]:
    """Return the distinct names in `label_names`, without placeholders for unused indices."""
    names = (name for name in label_names if name.casefold() not in _PLACEHOLDER_NAMES)
    return list(dict.fromkeys(names))


class ClassOutputs(nn.Module):
    """Merges logits [..., R] into [..., K], each followed by the background's for a softmax.

    Args:
        label_names: the names of the pretrained outputs.
        classes: the detector's classes.
        class_map: renames `label_names`, except those that are among `classes`.
        has_background: whether the logits are those of a softmax.

    Attributes:
        names: of each output, without the background.
        class_indices: each class's outputs.
    """

    padded_indices: Tensor  # [K, the most outputs of a class], padded with the index after the last
    is_used: Tensor  # [R], whether an output belongs to a class

    def __init__(
        self,
        *,
        label_names: Sequence[str],
        classes: Sequence[str],
        class_map: Mapping[str, str],
        has_background: bool,
    ) -> None:
        super().__init__()
        self.has_background = has_background
        self.names = list(label_names)
        self.class_indices: list[list[int]] = [[] for _ in classes]
        for index, class_index in enumerate(_match_labels(label_names, classes, class_map)):
            if class_index != NO_MATCH:
                self.class_indices[class_index].append(index)
        for name, indices in zip(classes, self.class_indices, strict=True):
            if not indices:
                indices.append(len(self.names))
                self.names.append(name)

        output_count = len(self.names) + has_background
        rows = [torch.tensor(indices) for indices in self.class_indices]
        padded_indices = nn.utils.rnn.pad_sequence(rows, True, output_count)
        is_used = torch.isin(torch.arange(output_count), padded_indices)
        self.register_buffer("padded_indices", padded_indices, persistent=False)
        self.register_buffer("is_used", is_used, persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        grouped_logits = F.pad(logits, (0, 1), value=DISABLED_LOGIT)[..., self.padded_indices]
        if not self.has_background:
            return grouped_logits.amax(-1)
        background = logits.masked_fill(self.is_used, DISABLED_LOGIT).logsumexp(-1, keepdim=True)
        return torch.cat([grouped_logits.logsumexp(-1), background], -1)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Return the class probabilities [..., K] of the network's `logits`."""
        logits = self(logits)
        return logits.softmax(-1)[..., :-1] if self.has_background else logits.sigmoid()


class MaskedLinear(nn.Linear):
    """A copy of `layer` whose outputs are `DISABLED_LOGIT` where `is_used` is false."""

    is_used: Tensor

    def __init__(self, layer: nn.Linear, is_used: Tensor) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self.register_buffer("is_used", is_used, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(self.is_used, super().forward(x), DISABLED_LOGIT)


def _match_labels(
    label_names: Sequence[str], classes: Sequence[str], class_map: Mapping[str, str]
) -> list[int]:
    """Return the index in `classes` of each of `label_names`, or `NO_MATCH`."""
    new_names = list(class_map.values())
    renamed = [
        name if index == NO_MATCH else new_names[index]
        for name, index in zip(label_names, match_class_names(label_names, class_map), strict=True)
    ]
    matches = match_class_names(label_names, classes), match_class_names(renamed, classes)
    return [
        renamed_index if index == NO_MATCH else index
        for index, renamed_index in zip(*matches, strict=True)
    ]
