"""C++ identifiers for names that come from users' kernels."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager

from gemmsmith.compiler.cuda.scalars import SCALARS

_LONGEST = 48

_RESERVED = frozenset(
    re.findall(
        r"\w+",
        """
        alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
        class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit
        continue decltype default delete do double dynamic_cast else enum explicit export extern false float
        for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or
        or_eq private protected public register reinterpret_cast requires restrict return short signed
        sizeof static static_assert static_cast struct switch template this thread_local throw true try
        typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
        blockDim blockIdx gridDim threadIdx warpSize linux unix TensorMap shared_memory List Entry entries
        """,
    )
) | {scalar.name for scalar in SCALARS.values()}

# What NVRTC's built-in header might define as a macro.
_MACRO = re.compile(r"[A-Z][A-Z0-9_]{3,}|cuda\w*|CUDA\w*")


def identifier(name: str) -> str:
    """`name` with only ASCII letters, digits and single inner underscores."""
    word = "_".join(re.findall(r"[A-Za-z0-9]+", name[:_LONGEST]))
    return word if word[:1].isalpha() and not _MACRO.fullmatch(word) else f"v{word}"


def symbol(kernel_name: str) -> str:
    """The kernel's name in its cubin."""
    return f"{identifier(kernel_name)}_kernel"


class Identifiers:
    """The C++ identifiers in scope, and what each stands for. A new one hides none of them."""

    def __init__(self) -> None:
        self._identifiers: ChainMap[object, str] = ChainMap()
        # For each identifier in scope, the last number that was appended to it to make another.
        self._taken: ChainMap[str, int] = ChainMap()

    def fresh(self, name: str) -> str:
        stem = word = identifier(name)
        number = self._taken.get(stem, 0)
        while word in self._taken or word in _RESERVED:
            number += 1
            word = f"{stem}_{number}"
        self._taken[stem] = number
        self._taken.setdefault(word, 0)
        return word

    def declare(self, thing: object, name: str) -> str:
        word = self._identifiers[thing] = self.fresh(name)
        return word

    def find(self, thing: object) -> str | None:
        return self._identifiers.get(thing)

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._identifiers, self._taken = self._identifiers.new_child(), self._taken.new_child()
        yield
        self._identifiers, self._taken = self._identifiers.parents, self._taken.parents
