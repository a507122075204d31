"""A prompt to fill in the middle is laid out with the model's own markers."""

from collections.abc import Mapping, Sequence

from laneway_abi.errors import Unsupported
from laneway_abi.infill import find_markers
from laneway_abi.protocol.requests import SourceFile

_REPOSITORY = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>", "<fim-repo>", "<REPO>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<filename>")
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "\u2581<EOT>", "<EOT>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
)
_UNNAMED = "untitled"


class InfillLayout:
    """This knows which of a vocabulary's special tokens have a part in filling in the middle.

    `tokens` has them all by their text. Any one of them ends the middle.
    """

    def __init__(self, special: Mapping[str, int]) -> None:
        self._markers = markers = find_markers(special.__contains__)
        related = (*markers, *_REPOSITORY, *_FILE, *_ENDS) if markers else ()
        self.tokens = {text: special[text] for text in related if text and text in special}
        self._repository, self._file = (
            next((self.tokens[text] for text in texts if text in self.tokens), None)
            for texts in (_REPOSITORY, _FILE)
        )

    def parts(self, prefix: str, suffix: str, files: Sequence[SourceFile]) -> list[str | int]:
        """Return a prompt as texts and markers' ids, or raise Unsupported if it has none."""
        if not (markers := self._markers):
            raise Unsupported.of_field(
                "suffix",
                "this model has no markers to fill in the middle with; use a model for code, such "
                "as Qwen2.5-Coder",
            )
        before: list[str | int] = [self.tokens[markers.prefix], prefix]
        after: list[str | int] = [self.tokens[markers.suffix], suffix]
        own = [*before, *after, self.tokens[markers.middle]] if markers.middle else after + before
        return [*self._other_files(files), *own]

    def _other_files(self, files: Sequence[SourceFile]) -> list[str | int]:
        """Return the parts that show other files, as a repository if the model was trained so."""
        if not files or self._file is None:
            return [f"{file.text}\n\n" for file in files]
        parts: list[str | int] = [] if self._repository is None else [self._repository, "project\n"]
        for file in (*files, SourceFile("")):  # the last is the one to fill in
            parts += [self._file, f"{file.filename or _UNNAMED}\n{file.text}"]
        return parts
