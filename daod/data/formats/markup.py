"""Parsing XML and JSON, with errors that give the file and line."""

import json
import re
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import msgspec
from defusedxml import DefusedXmlException, ElementTree

from daod.data.files import BOM, MAX_INDEX_BYTES, read_bytes
from daod.utils.errors import UserError

_NON_FINITE_LITERAL = re.compile(rb"[:,\[]\s*(NaN|-?Infinity)\s*[,\]}]")
_BARE_AMPERSAND = re.compile(r"&(?!(amp|lt|gt|quot|apos|#[0-9]+|#x[0-9a-fA-F]+);)[#\w.:-]*")

JSON_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class XmlDocument:
    """A parsed XML file that can report the line number of an element."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self._data = data.removeprefix(BOM)
        self._lines: dict[Element, int] = {}
        text = self._data.lstrip()  # the parser allows nothing before the declaration
        try:
            self.root: Element = ElementTree.fromstring(text)
        except DefusedXmlException as error:
            raise UserError(
                f"{path}: XML entities are not allowed, as their expansion is unbounded. "
                "Remove the DOCTYPE."
            ) from error
        except ParseError as error:
            line = error.position[0] + self._data.count(b"\n", 0, len(self._data) - len(text))
            if ampersand := _find_bare_ampersand(text, error):
                raise UserError(
                    f"{path}:{line}: this is not valid XML: the & at line {line}, column "
                    f"{ampersand} starts no entity. Write it as &amp;."
                ) from error
            cause = str(error).partition(": line")[0]
            raise UserError(f"{path}:{line}: this is not valid XML ({cause}).") from error
        except (ValueError, LookupError) as error:
            raise UserError(f"{path}: cannot read the file ({error}). Save it as UTF-8.") from error

    def get_location(self, element: Element) -> str:
        """Return the `file:line` of `element`."""
        if element not in self._lines:
            text = re.sub(
                rb"(?s)<!--.*?-->", lambda match: b"\n" * match[0].count(b"\n"), self._data
            )
            starts = re.finditer(rb"<%b[\s>/]" % re.escape(element.tag.encode()), text)
            line, previous_offset = 1, 0
            for sibling, start in zip(self.root.iter(element.tag), starts, strict=False):
                line, previous_offset = (
                    line + text.count(b"\n", previous_offset, start.start()),
                    start.start(),
                )
                self._lines[sibling] = line
        return f"{self.path}:{self._lines.setdefault(element, 1)}"


def _find_bare_ampersand(data: bytes, error: ParseError) -> int | None:
    """Return the column, from 1, of the unescaped `&` that caused `error`, if one did."""
    line_number, column = error.position
    line = b"".join(data.splitlines()[line_number - 1 : line_number]).decode(errors="replace")
    # The parser stops at the & of an unknown entity, or else after the name that follows it.
    for match in _BARE_AMPERSAND.finditer(line):
        if match.start() <= column <= match.end():
            return match.start() + 1
    return None


def read_json(path: str, schema: Any, description: str) -> Any:
    """Decode a JSON file. Numbers may be quoted, and Python's NaN and Infinity are read as null.

    Args:
        schema: the msgspec type to decode.
        description: names the expected content in errors, such as "a COCO label file".
    """
    data = read_bytes(path, MAX_INDEX_BYTES).removeprefix(BOM)
    try:
        if _has_non_finite_literal(data):  # only `json` parses them; msgspec encodes them as null
            data = msgspec.json.encode(json.loads(data))
        return msgspec.json.decode(data, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: this is not {description}: {error}.") from error
    except (ValueError, *JSON_ERRORS) as error:
        line = _find_error_line(data, error)
        raise UserError(
            f"{path}:{line}: this is not valid JSON in UTF-8 ({error}). Export it again."
        ) from error


def _has_non_finite_literal(data: bytes) -> bool:
    has_keyword = b"NaN" in data or b"Infinity" in data  # much faster than the pattern
    return has_keyword and _NON_FINITE_LITERAL.search(data) is not None


def _find_error_line(data: bytes, error: Exception) -> int:
    if isinstance(error, json.JSONDecodeError):
        return error.lineno
    offset = re.search(r"\(byte (\d+)\)", str(error))
    return data.count(b"\n", 0, int(offset[1]) if offset else len(data)) + 1
