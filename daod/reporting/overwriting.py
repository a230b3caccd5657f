"""Whether a new page would lose content that an existing one has."""

import re
from pathlib import Path

_DATA_SECTIONS = {"scores", "classes", "curves", "errors", "pictures", "features"}


def would_lose_content(path: Path, page: str) -> bool:
    """Return whether the report at `path` has a section that `page` lacks, or more images."""
    try:
        existing_page = path.read_text("utf-8", "replace")
    except OSError:
        return False
    if "Written by daod" not in existing_page:
        return False
    lost_sections = _find_sections(existing_page) - _find_sections(page)
    return bool(lost_sections) or _find_image_count(existing_page) > _find_image_count(page)


def _find_sections(page: str) -> set[str]:
    return _DATA_SECTIONS.intersection(re.findall(r'<section id="(\w+)"', page))


def _find_image_count(page: str) -> int:
    """Return the number of images that were scored for `page` itself, or 0."""
    count = re.search(r'<section id="scores" data-images="(\d+)"', page)
    count = count or re.search(r"Protocol: [^<]*, (\d+) images?", page)  # a page of daod 0.1.0
    return int(count[1]) if count else 0
