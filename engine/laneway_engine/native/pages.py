"""The page pool tracks which KV pages belong to which sequence. It holds no keys or values."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from laneway_engine.native.slots import Slots


@dataclass
class PageTable:
    """A page table lists one sequence's KV pages in order, with its length in tokens.

    `PagePool` keeps one for each sequence, and the C kernels find the sequence's KV through it.
    """

    pages: "array[int]" = field(default_factory=lambda: array("i"))
    length: int = 0
    first: int = 0  # the pages before this one have left a window, and are no longer held


class PagePool:
    """This gives KV page numbers to the native engine's sequences, and counts each page's owners.

    `KVStore` holds the pages' contents. Only full pages are shared, so appending never writes to
    another sequence's page.
    """

    def __init__(self, pages: int, page_tokens: int, copy_page: Callable[[int, int], None]) -> None:
        self.slots = Slots(pages)
        self._page_tokens = page_tokens
        self._copy_page = copy_page
        self._tables: dict[int, PageTable] = {}

    @property
    def used(self) -> int:
        """Return the number of pages that at least one sequence holds."""
        return self.slots.used

    def length(self, sequence: int) -> int:
        """Return the number of tokens in a sequence, or 0 if it does not exist."""
        table = self._tables.get(sequence)
        return table.length if table else 0

    def extend(self, sequence: int, tokens: int) -> PageTable:
        """Lengthen a sequence by `tokens`, creating it if it is new, and return its page table.

        Raise PoolExhausted if there are too few free pages.
        """
        table = self._tables.setdefault(sequence, PageTable())
        while len(table.pages) * self._page_tokens < table.length + tokens:
            table.pages.append(self.slots.allocate())
        table.length += tokens
        return table

    def reserve(self, sequence: int, length: int, first: int = 0) -> None:
        """Lengthen a sequence to `length`. A new one holds no page before the index `first`."""
        if sequence not in self._tables:
            skipped = PageTable(array("i", [0] * first), first * self._page_tokens, first)
            self._tables[sequence] = skipped
        self.extend(sequence, length - self.length(sequence))

    def pages_of(self, sequence: int, first: int, length: int) -> Sequence[int]:
        """Return a sequence's pages from the index `first`, as far as it has `length` tokens."""
        table = self._tables.get(sequence, PageTable())
        return table.pages[first : -(-length // self._page_tokens)]

    def fork(self, source: int, target: int, length: int) -> None:
        """Create the sequence `target` from the first `length` tokens of `source`.

        The two share their full pages, and a partly filled last page is copied. Raise ValueError if
        `target` exists, or `source` is too short.
        """
        if target in self._tables or length > self.length(source):
            raise ValueError(f"cannot fork {length} tokens of sequence {source} into {target}")
        pages = self._tables[source].pages[: -(-length // self._page_tokens)]
        first = self._tables[source].first
        for page in pages[first:]:
            self.slots.share(page)
        self._tables[target] = PageTable(pages, length, first)
        self._unshare_last_page(self._tables[target])

    def cut(self, sequence: int, length: int) -> None:
        """Shorten a sequence to `length` tokens, and release the pages beyond that."""
        table = self._tables[sequence]
        if length > table.length:
            raise ValueError(f"cannot cut sequence {sequence} of {table.length} tokens to {length}")
        kept = -(-length // self._page_tokens)
        for page in reversed(table.pages[max(kept, table.first) :]):
            self.slots.release(page)
        del table.pages[kept:]
        table.length = length
        self._unshare_last_page(table)

    def first_in_window(self, length: int, window: int) -> int:
        """Return the index of the first page in the `window` of the token after `length` others."""
        return max(0, length + 1 - window) // self._page_tokens

    def keep_window(self, sequence: int, window: int) -> None:
        """Release the pages that lie wholly before the `window` of a sequence's next token."""
        table = self._tables[sequence]
        while table.first < self.first_in_window(table.length, window):
            self.slots.release(table.pages[table.first])
            table.first += 1

    def page_counts(self) -> Iterator[int]:
        """Yield the number of pages that each sequence's tokens fill."""
        return (len(table.pages) for table in self._tables.values())

    def drop(self, sequence: int) -> None:
        """Delete a sequence, if it exists, and release its pages."""
        if sequence in self._tables:
            self.cut(sequence, 0)
            del self._tables[sequence]

    def audit(self) -> None:
        """Raise AssertionError if the owner counts, free list and page tables disagree.

        Each page is checked, since totals can be right while owners are wrong.
        """
        tables = self._tables.values()
        self.slots.audit(page for table in tables for page in table.pages[table.first :])
        if any(map(self._shares_last_page, tables)):
            raise AssertionError("a sequence shares the page that it appends to")

    def _shares_last_page(self, table: PageTable) -> bool:
        """Return whether a sequence's last page is shared, though it is not full."""
        return table.length % self._page_tokens > 0 and self.slots.is_shared(table.pages[-1])

    def _unshare_last_page(self, table: PageTable) -> None:
        """Replace a sequence's last page with a private copy, if it is shared and not full."""
        if self._shares_last_page(table):
            shared, table.pages[-1] = table.pages[-1], self.slots.allocate()
            self._copy_page(shared, table.pages[-1])
            self.slots.release(shared)
