"""Answer a question from a folder of notes.

usage: python examples/ask_notes.py FOLDER QUESTION

The daemon needs a chat model and an embedding model. If it has a reranker too, that is used.
"""

import re
import sys
from pathlib import Path

import laneway

CANDIDATES, SOURCES = 20, 3


def read_passages(folder: Path) -> list[tuple[Path, str]]:
    """Return each paragraph of the folder's Markdown and text files, with its file."""
    files = (path for path in folder.rglob("*") if path.suffix.lower() in (".md", ".txt"))
    return [
        (path, paragraph.strip())
        for path in sorted(filter(Path.is_file, files))
        for paragraph in re.split(r"\n\s*\n", path.read_text("utf-8-sig", "replace"))
        if paragraph.strip()
    ]


def search(client: laneway.Client, question: str, texts: list[str]) -> list[int]:
    """Return the indexes of the texts that best suit a question, the best first."""
    index = client.embed(
        texts, prompt="document", normalize=True, truncate=True, priority="background"
    )
    (query,) = client.embed([question], prompt="query", truncate=True, priority="interactive")
    nearest: list[int] = (-(index @ query)).argsort()[:CANDIDATES].tolist()
    if all(model.kind != "rerank" for model in client.models()):
        return nearest[:SOURCES]
    hits = client.rerank(question, [texts[n] for n in nearest], top_n=SOURCES, truncate=True)
    return [nearest[hit.index] for hit in hits]


def main(folder: str, question: str) -> None:
    """Print the answer, and then the files that it was drawn from."""
    if not (passages := read_passages(Path(folder))):
        sys.exit(f"there are no .md or .txt notes in {folder}")
    with laneway.connect() as client:
        found = [passages[n] for n in search(client, question, [text for _, text in passages])]
        notes = "\n\n".join(text for _, text in reversed(found))  # the best is next to the question
        prompt = f"Answer the question from these notes.\n\n{notes}\n\nQuestion: {question}"
        chat = [{"role": "user", "content": prompt}]
        for delta in client.chat(chat, temperature=0, max_tokens=200, priority="interactive"):
            print(delta.text, end="", flush=True)
    print("\n\nFrom:", ", ".join(dict.fromkeys(str(path) for path, _ in found)))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except laneway.Error as error:
        sys.exit(str(error))
