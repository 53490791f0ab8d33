"""Reading a vocabulary file into one array of bytes, with no Python object per token."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embedckpt.common.dtypes import Array
from embedckpt.common.errors import RequestError, quoted
from embedckpt.common.ranges import split
from embedckpt.common.sizes import KIB
from embedckpt.edits.edit import Whitespace
from embedckpt.storage.files import InputFile
from embedckpt.storage.location import Location

#: In characters.
MAX_TOKEN_LENGTH = 1 << 16
#: Tokens are read eight bytes at a time, so this many follow the last one.
WORD = 8

_CHUNK_SIZE = 64 * KIB
_SPACES = " \t\u00a0\ufeff"
_KEEP = 'whitespace = "keep" in the edits file'


@dataclass(frozen=True, slots=True)
class Tokens:
    """Token i is `text[starts[i] : starts[i + 1] - 1]` in UTF-8, and is on line i + 1."""

    file: Location
    text: Array
    starts: Array

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, number: int) -> str:
        return self.text[self.starts[number] : self.starts[number + 1] - 1].tobytes().decode()


class Vocabulary:
    """A file of one token a line. Opening checks and counts them, in little memory; `load` reads them."""

    def __init__(self, file: Location, whitespace: Whitespace = None) -> None:
        if not file.is_file():
            raise RequestError(
                "this is not a vocabulary file",
                file=file,
                found="a folder" if file.is_folder() else "no such file",
                remedy="check the path, which is relative to the edits file",
            )
        self.file = file
        self._input = InputFile(file)
        self._whitespace = whitespace
        self.count = self.nbytes = 0
        for chunk in self._clean_chunks():
            self.count += chunk.count(b"\n")
            self.nbytes += len(chunk)
        if not self.count:
            raise RequestError("the vocabulary has no tokens", file=file, expected="one token a line")

    def load(self) -> Tokens:
        text = np.zeros(self.nbytes + WORD, np.uint8)
        starts = np.zeros(self.count + 1, np.uint32 if text.size < 1 << 32 else np.int64)
        size, count = 0, 1
        for chunk in self._clean_chunks():
            data = text[size : size + len(chunk)] = np.frombuffer(chunk, np.uint8)
            ends = np.flatnonzero(data == ord("\n"))
            starts[count : count + len(ends)] = ends + size + 1
            size, count = size + len(chunk), count + len(ends)
        return Tokens(self.file, text, starts)

    def _clean_chunks(self) -> Iterator[bytes]:
        """The tokens in UTF-8, each ending in a newline. Blank lines at the end of the file are not tokens."""
        blank_line = None
        for line, text in self._whole_lines():
            if (at := text.find("\0")) >= 0:
                raise self._refusal(line, text[:at], "this is not text", "a NUL character", "save the file as UTF-8")
            if (at := text.find("\r")) >= 0:
                found, remedy = "a carriage return in a line", "save the file with one kind of line ending"
                raise self._refusal(line, text[:at], "the line endings are mixed", found, remedy)
            if self._whitespace != "keep":
                whole = self._without_spaces(line, text)
                text = whole.rstrip("\n") + "\n" if whole.strip("\n") else ""
                if blank_line is None and (at := f"\n{whole}".find("\n\n")) >= 0:
                    blank_line = line + whole.count("\n", 0, at)
                if blank_line is not None and text and blank_line < line + text.count("\n"):
                    remedy = f"remove it; or if the empty token has a row, set {_KEEP}"
                    raise self._refusal(blank_line, "", "a blank line may or may not stand for a row", None, remedy)
            yield text.encode()

    def _without_spaces(self, line: int, text: str) -> str:
        if not any(space in text and (f"{space}\n" in text or f"\n{space}" in f"\n{text}") for space in _SPACES):
            return text
        if self._whitespace == "strip":
            return "\n".join([token.strip(_SPACES) for token in text.split("\n")])
        match = re.search(f"^[{_SPACES}]|[{_SPACES}]$", text, re.MULTILINE)
        before = text[: match.start() if match else 0]
        token = text[before.rfind("\n") + 1 :].partition("\n")[0]
        remedy = f'set whitespace = "strip" if it is not part of the token, or else {_KEEP}'
        raise self._refusal(line, before, "a token begins or ends with a space", quoted(token[:80]), remedy)

    def _whole_lines(self) -> Iterator[tuple[int, str]]:
        """(number of the first line, some lines), each ending in LF. CR alone ends lines if the first ends so."""
        head = self._input.read(0, min(self._input.size, 4))
        decoder = codecs.getincrementaldecoder(json.detect_encoding(head))()
        line, rest, ending = 1, "", ""
        for span in split(range(self._input.size), _CHUNK_SIZE):
            is_last = span.stop == self._input.size
            try:
                text = rest + decoder.decode(self._input.read(span.start, len(span)), is_last)
            except UnicodeDecodeError as error:
                before = error.object[: error.start].decode(error.encoding, "replace")
                fault = f"the text is not valid {error.encoding.upper()}"
                raise self._refusal(line, before, fault, None, "save the file as UTF-8") from None
            ending = ending or ("\n" if "\n" in text else "\r" if "\r" in text[:-1] or is_last else "")
            text += ending * (is_last and not text.endswith(ending))
            lines, found, rest = text.rpartition(ending or "\n")
            lines += found
            if "\r" in lines:
                lines = lines.translate({10: 13, 13: 10}) if ending == "\r" else lines.replace("\r\n", "\n")
            if max(len(rest), lines.find("\n")) > MAX_TOKEN_LENGTH:
                found, remedy = f"more than {MAX_TOKEN_LENGTH:,} characters", "put one token on each line"
                raise self._refusal(line, "" if len(lines) > len(rest) else lines, "it is too long", found, remedy)
            yield line, lines
            line += lines.count("\n")

    def _refusal(self, line: int, before: str, fault: str, found: str | None, remedy: str) -> RequestError:
        """`before` is the text between the start of `line` and the fault."""
        line += before.count("\n")
        return RequestError(f"line {line}: {fault}", file=self.file, found=found, remedy=remedy)
