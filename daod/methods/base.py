"""The base class of training methods, and the names of their domains."""

from typing import TYPE_CHECKING, Any, ClassVar

from daod.detector import Detector
from daod.engine.train_module import Role, TrainModule
from daod.utils.settings import Settings

if TYPE_CHECKING:
    from daod.methods.diversify import DiversificationOptions

SOURCE_DOMAIN = "src"
TARGET_DOMAIN = "tgt"
LABELLED_TARGET_DOMAIN = "tgt-labelled"  # target images with true labels; last in a batch
STYLE_DOMAIN = "look"  # target images that are used only as style images

Phases = dict[float, tuple[str, ...]]


class Method(TrainModule):
    """A detector and any auxiliary modules that train with it. Only the detector is saved."""

    is_capturable = True
    Options: ClassVar[type[Settings]] = Settings  # the type of the config's [adapt] table
    presets: ClassVar[dict[str, dict[str, Any]]] = {}  # overrides of the shared presets

    def __init__(self, *, detector: Detector, options: Any) -> None:
        super().__init__()
        self.detector = detector
        self.options = options
        self.is_capturable = self.is_capturable and detector.is_capturable
        self.has_unused_parameters = detector.has_unused_parameters

    def get_parameter_role(self, parameter: str) -> Role:
        owner, _, name = parameter.partition(".")
        if owner != "detector":
            return "adaptation"
        return "pretrained" if self.detector.is_pretrained_parameter(name) else "new"

    @staticmethod
    def get_phases(options: Any) -> Phases:
        """Map the start of each phase, as a fraction of the steps, to its `Batch.domains`.

        A domain is one of this module's constants, the name of an image translator, or the path of
        a directory of translated source images.
        """
        raise NotImplementedError

    @classmethod
    def needs_target(cls, options: Any) -> bool:
        """Return whether the method needs target images, in its batches or in an earlier stage."""
        return any(TARGET_DOMAIN in domains for domains in cls.get_phases(options).values())

    @staticmethod
    def get_diversification(options: Any) -> "DiversificationOptions | None":
        """Return the style and scale augmentation options, or None if the method has none."""
        return None

    @staticmethod
    def get_narrow_scale_fraction(options: Any) -> float | None:
        """Return the final fraction of the steps that uses a narrow scale range, or None."""
        return None
