"""Logs config files, the git commit and package versions at the start of a run's first fit."""

import glob
import importlib.metadata
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from hookbus.errors import expect
from hookbus.hookspecs import hookimpl
from hookbus.loop import Loop
from hookbus.media import mask_text

LARGEST_FILE = 2 * 2**20
MOST_FILES = 1000


class ConfigSnapshot:
    """Logs the artifact `config`, with credentials masked.

    Args:
        files: Paths or globs. Hydra's `.hydra` folder is added wherever Hydra put it.
    """

    def __init__(
        self, files: Sequence[str | os.PathLike[str]] | str | os.PathLike[str] = ()
    ) -> None:
        patterns = [files] if isinstance(files, str | os.PathLike) else files
        valid = all(isinstance(pattern, str | os.PathLike) for pattern in patterns)
        expect("files", files, valid, "a list of paths or globs")
        self._patterns = [os.path.abspath(os.path.expanduser(pattern)) for pattern in patterns]
        self._base = Path.cwd()
        for pattern in self._patterns:
            if not _matches(pattern):
                raise FileNotFoundError(f"ConfigSnapshot found no file that matches {pattern}")
        self._done_for: str | None = None

    @hookimpl
    def fit_start(self, loop: Loop) -> None:
        if self._done_for == loop.bus.id or not loop.is_writer:
            return
        self._done_for, left_out = loop.bus.id, []
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "config")
            folder.mkdir()
            for count, (source, name) in enumerate(self._files()):
                try:
                    if count >= MOST_FILES or source.stat().st_size > LARGEST_FILE:
                        raise ValueError(f"over {LARGEST_FILE:,} bytes or {MOST_FILES:,} files")
                    # What is not UTF-8 text cannot be searched for credentials.
                    text = source.read_bytes().decode("utf-8-sig")
                    if "\0" in text:
                        raise ValueError("not UTF-8 text")
                except (OSError, ValueError) as error:
                    left_out.append(f"{source} ({error})")
                    continue
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(mask_text(text).encode())
            (folder / "hookbus-packages.txt").write_text(_packages(), encoding="utf-8")
            loop.bus.log_artifact(folder, type="config")
        environment = {"python": platform.python_version(), "command": shlex.join(sys.argv)}
        loop.bus.log_params({f"code/{k}": v for k, v in {**environment, **self._git()}.items()})
        if left_out:
            raise ValueError(f"These files were left out: {', '.join(left_out[:10])}")

    def _files(self) -> Iterator[tuple[Path, Path]]:
        """Each file, and its place in the artifact."""
        if hydra := _hydra_folder():
            for path in _matches(str(hydra)):
                yield path, Path(".hydra", path.relative_to(hydra))
        for path in dict.fromkeys(p for pattern in self._patterns for p in _matches(pattern)):
            inside = path.is_relative_to(self._base)
            yield (
                path,
                path.relative_to(self._base) if inside else Path("_outside", *path.parts[1:]),
            )

    def _git(self) -> dict[str, object]:
        script = Path(sys.argv[0] if sys.argv else "").resolve()
        for folder in (self._base, script.parent):
            try:
                status = (
                    subprocess.run(
                        ["git", "status", "--porcelain=v2", "--branch", "--untracked-files=no"],
                        cwd=folder,
                        env={**os.environ, "GIT_OPTIONAL_LOCKS": "0"},
                        capture_output=True,
                        check=True,
                        timeout=10,
                    )
                    .stdout.decode(errors="replace")
                    .splitlines()
                )
            except (OSError, subprocess.SubprocessError):
                continue
            fields = dict(line[2:].split(" ", 1) for line in status if line.startswith("# "))
            return {
                "git_commit": fields["branch.oid"],
                "git_branch": fields["branch.head"],
                "git_dirty": len(status) > len(fields),
            }
        return {}


def _matches(pattern: str) -> list[Path]:
    found = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    paths = (path for match in map(Path, found) for path in (match, *match.rglob("*")))
    return sorted(path for path in paths if path.is_file())


def _hydra_folder() -> Path | None:
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None or not module.HydraConfig.initialized():
        return None
    config = module.HydraConfig.get()
    if config.output_subdir is None or not config.runtime.get("output_dir"):
        return None
    return Path(config.runtime.output_dir, config.output_subdir)


def _packages() -> str:
    found = (dist.metadata for dist in importlib.metadata.distributions())  # Parsed on each use.
    lines = {f"{metadata['Name']}=={metadata['Version']}\n" for metadata in found}
    return "".join(sorted(lines, key=str.lower))
