"""`daod.doctor`: a description of the installation, and a check of its kernels."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from daod.utils.errors import UserError
from daod.utils.progress import console_output

if TYPE_CHECKING:
    from daod.ops.diagnosis import KernelCheck

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Diagnosis:
    build: dict[str, str]
    findings: "list[KernelCheck]"  # one for each kernel and device

    @property
    def healthy(self) -> bool:
        return all(check.problem is None for check in self.findings)


def doctor(*, quiet: bool = False) -> Diagnosis:
    """Describe the installation, and compare every kernel with its reference on each device."""
    try:
        from daod.ops import diagnosis
    except ImportError as error:
        raise UserError(str(error)) from error

    build, checks = diagnosis.describe_build(), []
    with console_output(quiet=quiet):
        for name, value in build.items():
            logger.info("%-14s%s", name, value)
        logger.info("")
        for check in diagnosis.check_kernels():
            checks.append(check)
            status = "ok" if check.problem is None else f"FAILED {check.problem}"
            logger.info("%-8s%-20s%s", check.device, check.subject, status)
        return Diagnosis(build, checks)
