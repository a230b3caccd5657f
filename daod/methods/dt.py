"""Domain transfer (Inoue, Furuta, Yamasaki and Aizawa, CVPR 2018): the pixel-level baseline."""

from msgspec import field

from daod.methods.base import SOURCE_DOMAIN, Phases
from daod.methods.source import SourceOnly
from daod.methods.translation import TranslatorName
from daod.utils.settings import Fraction, Settings


class DTOptions(Settings, frozen=True, kw_only=True):
    translator: TranslatorName = field(default="both", name="shifter")
    finetune_from: Fraction = 0.7  # the fraction of the steps after which fine-tuning starts


class DomainTransfer(SourceOnly):
    """Trains on the source, then fine-tunes on source images translated to the target's style."""

    Options = DTOptions

    @staticmethod
    def get_phases(options: DTOptions) -> Phases:
        return {0: (SOURCE_DOMAIN,), options.finetune_from: (options.translator,)}

    @classmethod
    def needs_target(cls, options: DTOptions) -> bool:
        return True
