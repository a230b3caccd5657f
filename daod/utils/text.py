"""Text that is safe to print."""

import unicodedata


def escape_unprintable(text: str) -> str:
    """Escape the control characters and surrogates in `text`, which could drive a terminal."""
    if text.isprintable():
        return text
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cs") else character
        for character in text
    )
