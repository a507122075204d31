"""The page pool tracks which KV pages belong to which sequence. It holds no keys or values."""

from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field


class PoolExhausted(Exception):
    """`PagePool` raises this when a sequence needs a KV page and none is free.

    The daemon counts pages before it sends a plan, so this means that its count is wrong.
    """


@dataclass
class PageTable:
    """A page table lists one sequence's KV pages in order, with its length in tokens.

    `PagePool` keeps one for each sequence, and the C kernels find the sequence's KV through it.
    """

    pages: "array[int]" = field(default_factory=lambda: array("i"))
    length: int = 0


class PagePool:
    """This gives KV page numbers to the native engine's sequences, and counts each page's owners.

    `KVStore` holds the pages' contents. Only full pages are shared, so appending never writes to
    another sequence's page.
    """

    def __init__(self, pages: int, page_tokens: int, copy_page: Callable[[int, int], None]) -> None:
        self._capacity = pages
        self._page_tokens = page_tokens
        self._copy_page = copy_page
        self._tables: dict[int, PageTable] = {}
        self._owners: list[int] = []  # for each page touched so far, how many tables hold it
        self._free: list[int] = []  # reused before an untouched page, to keep memory low

    @property
    def used(self) -> int:
        """Return the number of pages that at least one sequence holds."""
        return len(self._owners) - len(self._free)

    def length(self, sequence: int) -> int:
        """Return the number of tokens in a sequence, or 0 if it does not exist."""
        return self._tables[sequence].length if sequence in self._tables else 0

    def extend(self, sequence: int, tokens: int) -> PageTable:
        """Lengthen a sequence by `tokens`, creating it if it is new, and return its page table.

        Raise PoolExhausted if there are too few free pages.
        """
        table = self._tables.setdefault(sequence, PageTable())
        while len(table.pages) * self._page_tokens < table.length + tokens:
            table.pages.append(self._allocate_page())
        table.length += tokens
        return table

    def fork(self, source: int, target: int, length: int) -> None:
        """Create the sequence `target` from the first `length` tokens of `source`.

        The two share their full pages, and a partly filled last page is copied. Raise ValueError if
        `target` exists, or `source` is too short.
        """
        if target in self._tables or length > self.length(source):
            raise ValueError(f"cannot fork {length} tokens of sequence {source} into {target}")
        pages = self._tables[source].pages[: -(-length // self._page_tokens)]
        for page in pages:
            self._owners[page] += 1
        self._tables[target] = PageTable(pages, length)
        self._unshare_last_page(self._tables[target])

    def cut(self, sequence: int, length: int) -> None:
        """Shorten a sequence to `length` tokens, and release the pages beyond that."""
        table = self._tables[sequence]
        if length > table.length:
            raise ValueError(f"cannot cut sequence {sequence} of {table.length} tokens to {length}")
        while len(table.pages) > -(-length // self._page_tokens):
            self._release_page(table.pages.pop())
        table.length = length
        self._unshare_last_page(table)

    def drop(self, sequence: int) -> None:
        """Delete a sequence, if it exists, and release its pages."""
        if sequence in self._tables:
            self.cut(sequence, 0)
            del self._tables[sequence]

    def audit(self) -> None:
        """Raise AssertionError if the owner counts, free list and page tables disagree.

        Each page is checked, since totals can be right while owners are wrong.
        """
        held = Counter(page for table in self._tables.values() for page in table.pages)
        if held != {page: owners for page, owners in enumerate(self._owners) if owners}:
            raise AssertionError("the KV pages' owner counts differ from the page tables")
        if sorted([*self._free, *held]) != list(range(len(self._owners))):
            raise AssertionError("a KV page is lost, or both free and in use")
        for sequence, table in self._tables.items():
            if table.length % self._page_tokens and held[table.pages[-1]] > 1:
                raise AssertionError(f"sequence {sequence} shares the page that it appends to")

    def _unshare_last_page(self, table: PageTable) -> None:
        """Replace a sequence's last page with a private copy, if it is shared and not full."""
        if table.length % self._page_tokens and self._owners[table.pages[-1]] > 1:
            shared, table.pages[-1] = table.pages[-1], self._allocate_page()
            self._copy_page(shared, table.pages[-1])
            self._release_page(shared)

    def _allocate_page(self) -> int:
        """Return a free page, with one owner. Raise PoolExhausted if there is none."""
        if not self._free:
            if len(self._owners) == self._capacity:
                raise PoolExhausted(f"all {self._capacity} KV pages are in use")
            self._free.append(len(self._owners))
            self._owners.append(0)
        page = self._free.pop()
        self._owners[page] = 1
        return page

    def _release_page(self, page: int) -> None:
        """Remove one owner from a page, and free the page if that was its last."""
        self._owners[page] -= 1
        if not self._owners[page]:
            self._free.append(page)
