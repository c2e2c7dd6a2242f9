"""A checkpoint on disk: its manifest, and the renames that put it in place.

A save writes to `PATH.unfinished/new`. When that is complete, it moves what is at `PATH` to
`PATH.unfinished/old`, and `new` to `PATH`. So at every moment a complete checkpoint, if there ever
was one, is at `PATH` or at `old`.
"""

import dataclasses
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from autoshard.checkpoint.leaves import Record
from autoshard.errors import ShardingError, did_you_mean

FORMAT_VERSION = 1
MANIFEST = "autoshard.json"
UNFINISHED = ".unfinished"


@dataclass(frozen=True)
class Manifest:
    """The skeleton of Orbax's tree, each leaf's record, and the size of each of Orbax's files."""

    tree: Any
    leaves: dict[str, Record]
    files: dict[str, int] = dataclasses.field(default_factory=dict)


class Folder:
    """A checkpoint's path, and the scratch folder beside it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ShardingError(
                f"The first argument is the checkpoint's path, not {path!r:.60}. Write "
                "save(path, state) or restore(path, like)."
            )
        if "://" in os.fspath(path):
            raise ShardingError(
                f"{path} is a URL, but a checkpoint needs a file system that can rename folders. "
                "Mount the storage on every host, and give the mounted path."
            )
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self.scratch = self.path.parent / (self.path.name + UNFINISHED)
        self.new, self.old = self.scratch / "new", self.scratch / "old"

    def prepare(self) -> None:
        """Checks that nothing would be lost, and clears what an interrupted save has left."""
        if self._is_between_renames():
            self.old.rename(self.path)
        if strangers := self._strangers():
            raise ShardingError(
                f"Saving to {self.path} would delete {strangers[0]}, which is not part of a "
                "checkpoint. Move it away, or save to a folder of the checkpoint's own."
            )
        if self.scratch.exists():
            for entry in self.scratch.iterdir():
                if entry.name.partition(".")[0] not in (self.new.name, self.old.name):
                    raise ShardingError(f"A save needs {self.scratch} for itself. Move it away.")
            shutil.rmtree(self.scratch)
        self.scratch.mkdir(parents=True)

    def _strangers(self) -> list[Path]:
        """What lies at the path and is no part of a checkpoint."""
        if not self.path.is_dir():
            return [self.path] if self.path.exists() else []
        entries = sorted(self.path.iterdir())
        if not (self.path / MANIFEST).exists():
            return entries
        try:
            own = {MANIFEST, *(Path(file).parts[0] for file in _read_manifest(self.path).files)}
        except ShardingError:
            return []  # A damaged checkpoint may be replaced.
        return [e for e in entries if e.name not in own and e.name != ".DS_Store" and _has_files(e)]

    def publish(self, manifest: Manifest) -> None:
        """Completes `new` with the manifest, and puts it in the place of any old checkpoint."""
        files = {
            file.relative_to(self.new).as_posix(): file.stat().st_size
            for file in sorted(self.new.rglob("*"))
            if file.is_file()
        }
        content = {"version": FORMAT_VERSION} | dataclasses.asdict(manifest) | {"files": files}
        with open(self.new / MANIFEST, "w", encoding="utf-8") as file:
            json.dump(content, file)
            file.flush()
            os.fsync(file.fileno())
        if self.path.exists():
            self.path.rename(self.old)
        self.new.rename(self.path)
        shutil.rmtree(self.scratch, ignore_errors=True)  # The next save clears what remains.

    def remove(self) -> None:
        """Deletes the checkpoint, so that a crash leaves no part of it under its name."""
        self.prepare()
        if self.path.exists():
            self.path.rename(self.new)
        shutil.rmtree(self.scratch)

    def _is_between_renames(self) -> bool:
        return not self.path.exists() and all((f / MANIFEST).exists() for f in (self.old, self.new))

    def open(self) -> tuple[Path, Manifest]:
        """Where the checkpoint is and what it holds. The processes share out the files to check."""
        found = self.old if self._is_between_renames() else self.path
        if not (found / MANIFEST).exists():
            raise ShardingError(self._why_absent())
        manifest = _read_manifest(found)
        for name, size in list(manifest.files.items())[jax.process_index() :: jax.process_count()]:
            file = found / name
            if not file.is_file():
                raise damaged(found, f"its file {name} is missing")
            if (actual := file.stat().st_size) != size:
                how = "is truncated" if actual < size else "has changed"
                raise damaged(found, f"its file {name} {how}, with {actual} bytes of {size}")
        return found, manifest

    def _why_absent(self) -> str:
        path = self.path
        if self.scratch.exists() or any(p.endswith(UNFINISHED) for p in path.parts[-2:]):
            return (
                f"The checkpoint {path} is unfinished: its save was interrupted, or is still "
                "running. Restore an earlier one."
            )
        if not path.exists():
            near = did_you_mean(path.name, _checkpoints_in(path.parent))
            return f"The checkpoint {path} is missing: the path does not exist.{near}"
        if (path / "_METADATA").exists():
            return (
                f"{path} has no {MANIFEST}, so it is an incomplete copy of a checkpoint, or one "
                "that Orbax wrote without autoshard. Copy it again, or read it with Orbax."
            )
        if inside := _checkpoints_in(path):
            return f"{path} is not a checkpoint, but holds some. Name one, as {path / inside[-1]}."
        return f"{path} is not a checkpoint: {MANIFEST} is missing. Name a folder that save wrote."


def damaged(path: Path, cause: str) -> ShardingError:
    return ShardingError(
        f"The checkpoint {path} is damaged: {cause}. Copy it again, or restore an earlier one."
    )


def _has_files(entry: Path) -> bool:
    return not entry.is_dir() or any(not inner.is_dir() for inner in entry.rglob("*"))


def _checkpoints_in(folder: Path) -> list[str]:
    return sorted(file.parent.name for file in folder.glob(f"*/{MANIFEST}"))


def _read_manifest(path: Path) -> Manifest:
    try:
        content = json.loads((path / MANIFEST).read_bytes())
        if (version := content["version"]) == FORMAT_VERSION:
            leaves = {
                name: Record(**fields | {"shape": tuple(fields["shape"])})
                for name, fields in content["leaves"].items()
            }
            return Manifest(content["tree"], leaves, dict(content["files"]))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(path, f"its file {MANIFEST} is truncated or corrupt") from error
    raise ShardingError(
        f"The checkpoint {path} has format version {version!r}, and this release of autoshard "
        f"reads version {FORMAT_VERSION}. Upgrade autoshard."
    )
