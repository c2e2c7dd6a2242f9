"""A YAML file as a tree of entries that know their place, so that errors can point at it."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from autoshard.errors import ShardingError

MERGE_TAG = "tag:yaml.org,2002:merge"
NULL_TAG = "tag:yaml.org,2002:null"

MOST_BYTES = 256 * 1024
MOST_VALUES = 100_000
MOST_DEPTH = 64
"""These two count each alias as what it stands for, since a few lines can stand for billions."""

# Text pasted from a web page has these, and YAML doesn't take them for spaces.
NO_BREAK_SPACE = "\xa0"
RETYPE_SPACES = "The file has no-break spaces (U+00A0). Replace them with ordinary ones."


_TOO_DEEP = f"nests without end, as an alias inside its anchor does, or over {MOST_DEPTH} deep"


class _TooLarge(Exception):
    """Takes the place in the file, and what is wrong there."""


class _Loader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, where `1e-3` is a string; this reads it as a number."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.depth > MOST_DEPTH:
            raise _TooLarge(self.peek_event().start_mark, _TOO_DEEP)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


@dataclass(frozen=True)
class Entry:
    """One value of the file. `name` is its dotted path from the top, and `line` counts from 1."""

    node: yaml.Node
    file: Path
    name: str
    line: int

    def error(self, problem: str) -> ShardingError:
        where = f"{self.file}, line {self.line}" + (f", {self.name}" if self.name else "")
        return ShardingError(f"{where}: {problem}")

    def mismatch(self, expected: str) -> ShardingError:
        if self.is_null:
            found = "nothing"
        elif self.is_scalar:
            found = repr(self.node.value)
        else:
            found = "a list" if self.is_list else "a mapping"
        return self.error(f"expected {expected}, but found {found}.")

    @property
    def is_null(self) -> bool:
        return self.node.tag == NULL_TAG

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and not self.is_null

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def text(self) -> str:
        """A scalar as it was typed: YAML's own guesses would turn an axis `no` into False."""
        return self.node.value.strip()

    def elements(self) -> list["Entry"]:
        return [
            Entry(node, self.file, f"{self.name}[{index}]", node.start_mark.line + 1)
            for index, node in enumerate(self.node.value)
        ]

    def members(self) -> dict[str, "Entry"]:
        """A mapping's values by key, with those that `<<` merges in."""
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key_node, node in self.node.value:
            key = replace(self, node=key_node, line=key_node.start_mark.line + 1)
            if not key.is_scalar:
                raise key.mismatch("a name as the key")
            if NO_BREAK_SPACE in key_node.value:
                raise key.error(RETYPE_SPACES)
            member = replace(key, node=node, name=f"{self.name}.{key.text}".lstrip("."))
            if key_node.tag == MERGE_TAG:
                for source in member.elements() if member.is_list else [member]:
                    if not source.is_mapping:
                        raise source.mismatch("a mapping to merge")
                    merged = replace(source, name=self.name).members() | merged
            elif key.text in own:
                raise member.duplicate_of(own[key.text])
            else:
                own[key.text] = member
        return merged | own

    def duplicate_of(self, first: "Entry") -> ShardingError:
        return self.error(f"duplicate key, first given on line {first.line}. Remove one of them.")

    def plain(self) -> Any:
        """The value with YAML's own types, for settings whose types we don't know."""
        if self.is_mapping:
            return {key: member.plain() for key, member in self.members().items()}
        if self.is_list:
            return [element.plain() for element in self.elements()]
        try:
            return _Loader("").construct_object(self.node)
        except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
            raise self.error(f"cannot read {self.text!r}. Put it in quotes, untagged.") from error


def _check_size(root: yaml.Node) -> None:
    pending, count = [(root, 0)], 1
    while pending:
        node, depth = pending.pop()
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            children = [value for _, value in children]
        count += len(children)
        if depth > MOST_DEPTH:
            raise _TooLarge(node.start_mark, _TOO_DEEP)
        if count > MOST_VALUES:
            problem = f"has more than {MOST_VALUES:,} values once its aliases are expanded"
            raise _TooLarge(node.start_mark, problem)
        pending += [(child, depth + 1) for child in children]


def read_document(file: Path) -> Entry:
    try:
        with file.open("rb") as stream:
            data = stream.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ShardingError(
                f"{file} is larger than a config's limit of {MOST_BYTES // 1024} KiB. Keep data "
                "in files of its own, and name them."
            )
        if (node := yaml.compose(data, _Loader)) is not None:
            _check_size(node)
    except _TooLarge as error:
        mark, problem = error.args
        raise ShardingError(
            f"{file}, line {mark.line + 1}: the config {problem}. Write it out more simply, and "
            "keep data in files of its own."
        ) from None
    except OSError as error:
        raise ShardingError(
            f"Cannot read the config {file}: {error.strerror}. Give the path of a YAML file."
        ) from error
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(file, error) from error
    except yaml.reader.ReaderError as error:
        raise ShardingError(
            f"{file} is not UTF-8 text: {error.reason} at position {error.position}. "
            "Save it as UTF-8."
        ) from error
    if node is None:
        raise ShardingError(f"{file} is empty. A config needs at least a mesh: `mesh: {{dp: 8}}`.")
    return Entry(node, file, "", node.start_mark.line + 1)


def _syntax_error(file: Path, error: yaml.MarkedYAMLError) -> ShardingError:
    mark = error.problem_mark or error.context_mark
    assert mark is not None
    cause = f"{error.problem}"
    if error.context and error.context_mark:
        cause += f" ({error.context}, from line {error.context_mark.line + 1})"
    if "alias" in cause:
        remedy = "Put quotes around a pattern that starts with *."
    elif "'\\t'" in cause:
        remedy = "Use spaces in place of tabs."
    elif NO_BREAK_SPACE in (mark.buffer or ""):
        remedy = RETYPE_SPACES
    else:
        remedy = "Check the indentation, colons, brackets and quotes there."
    return ShardingError(
        f"{file}, line {mark.line + 1}, column {mark.column + 1}: invalid YAML: {cause}. {remedy}"
    )
