"""Training methods: a batch of domains in, named losses out."""

from daod.methods.base import Method
from daod.methods.daf import DomainAdaptiveFasterRCNN
from daod.methods.diversify import Diversify
from daod.methods.divmatch import DiversifyAndMatch
from daod.methods.dt import DomainTransfer
from daod.methods.self_training import SelfTraining
from daod.methods.source import SourceOnly

METHODS: dict[str, type[Method]] = {
    "source": SourceOnly,
    "daf": DomainAdaptiveFasterRCNN,
    "divmatch": DiversifyAndMatch,
    "dt": DomainTransfer,
    "diversify": Diversify,
    "teacher": SelfTraining,
}

__all__ = ["METHODS", "Method"]
