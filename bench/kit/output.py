"""The folder of --out: results.json, versions.txt and logs.zip."""

import io
import json
import zipfile
import zlib
from pathlib import Path

from kit.supervisor import Result

MOST_LOG_BYTES = 15 << 20


class Output:
    """Its files are whole at any moment, so a run that is cut short leaves what it has found."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._rows: list[dict[str, object]] = []
        self._logs = io.BytesIO()
        zipfile.ZipFile(self._logs, "w").close()
        self._publish()

    def set_versions(self, text: str) -> None:
        self._replace("versions.txt", text.encode())

    def add(self, result: Result) -> None:
        verdict = result.verdict
        row = {"name": result.name, "status": verdict.status, "detail": verdict.detail}
        extras = {} if verdict.data is None else {"data": verdict.data}
        self._rows.append(row | {"seconds": round(result.seconds, 1)} | extras)
        self._add_logs(result)
        self._publish()

    def _add_logs(self, result: Result) -> None:
        """A part may take a third of the room that is left, so that later parts have some."""
        room = (MOST_LOG_BYTES - self._logs.getbuffer().nbytes) // 3
        left_out = []
        with zipfile.ZipFile(self._logs, "a", zipfile.ZIP_DEFLATED) as archive:
            for name, contents in result.logs.items():
                size = len(zlib.compress(contents)) + 2 * len(name) + 256  # With its headers.
                if size > room:
                    left_out.append(name)
                    continue
                room -= size
                archive.writestr(f"{result.name}/{name}", contents)
            if left_out:
                archive.writestr(f"{result.name}/left-out.txt", "\n".join(left_out))

    def _publish(self) -> None:
        self._replace("logs.zip", self._logs.getvalue())
        self._replace("results.json", json.dumps(self._rows, indent=2).encode() + b"\n")

    def _replace(self, name: str, contents: bytes) -> None:
        draft = self._folder / f"{name}.new"
        draft.write_bytes(contents)
        draft.replace(self._folder / name)
